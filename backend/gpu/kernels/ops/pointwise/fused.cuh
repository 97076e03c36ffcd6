// The building blocks of the kernels generated for `gyre_ops::Pointwise`.
//
// LANES threads share a row of WIDTH points, and each holds VECTORS vectors of VECTOR_SIZE points. Sixteen lanes lay
// out their vectors as a span of `formats/convrot.cuh`. The generator defines those four, THREADS and OUTER_AXES before
// it includes this file.
#pragma once
#include "tile/activations.cuh"
#include "formats/elements.cuh"
#include "formats/convrot.cuh"
#include "tile/indexer.cuh"

// One axis more than `gyre_ops::pointwise::MAX_AXES`, because one may be split in two to form vectors.
constexpr int MAX_AXES = 9, MAX_OPERANDS = 24, MAX_CONSTANTS = 24;

// A strided view of a tensor. Strides are in bytes: first of the outer axes, then of the axes within a row.
struct PointwiseOperand {
    u8* data;
    i64 strides[MAX_AXES];
};

struct PointwiseParams {
    Divisor divisors[MAX_AXES];
    u32 sizes[MAX_AXES];
    u32 rows;
    // A packed output is padded with rows of zeros up to this count.
    u32 padded_rows;
    i8* quants;
    float* scales;
    float constants[MAX_CONSTANTS];
    PointwiseOperand operands[MAX_OPERANDS];
};

using Values = float[VECTORS][VECTOR_SIZE];
#define FOR_EACH_VECTOR _Pragma("unroll") for (int vector = 0; vector < VECTORS; ++vector)
#define FOR_EACH_POINT _Pragma("unroll") for (int i = 0; i < VECTOR_SIZE; ++i)

template <class T>
struct alignas(4 * sizeof(T)) Vec4 {
    T at[4];
};

struct Row {
    static constexpr int SPAN_THREADS = LANES < SPAN_LANES ? LANES : SPAN_LANES;
    // With one vector for each thread, the threads' vectors follow each other.
    static constexpr int SPAN_POINTS = (VECTORS == 1 ? 4 : 16) * SPAN_THREADS;

    u32 index;
    u32 lane;
    // A thread past the last row still takes part in the shuffles. It reads the last row and stores nothing.
    bool in_bounds;
    u32 coordinates[OUTER_AXES];

    GYRE_INLINE explicit Row(const PointwiseParams& p)
        : index(blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES), lane(threadIdx.x % LANES), in_bounds(index < p.rows) {
        u32 rest = in_bounds ? index : p.rows - 1;
#pragma unroll
        for (int axis = 0; axis + 1 < OUTER_AXES; ++axis) {
            const u32 above = u32(p.divisors[axis].quotient(rest));
            coordinates[axis] = rest - above * p.sizes[axis];
            rest = above;
        }
        coordinates[OUTER_AXES - 1] = rest;
    }

    GYRE_INLINE u8* start(const PointwiseOperand& operand) const {
        u8* at = operand.data;
#pragma unroll
        for (int axis = 0; axis < OUTER_AXES; ++axis) at += coordinates[axis] * operand.strides[axis];
        return at;
    }

    GYRE_INLINE u32 span_start(int span) const { return (lane / SPAN_THREADS + span * (LANES / SPAN_THREADS)) * SPAN_POINTS; }
    GYRE_INLINE u32 offset_in_span(int vector) const { return (vector % 4 * SPAN_THREADS + lane % SPAN_THREADS) * VECTOR_SIZE; }

    GYRE_INLINE bool has_vector(int vector) const {
        return LANES * VECTORS * VECTOR_SIZE == WIDTH || span_start(vector / 4) + (WIDTH % SPAN ? offset_in_span(vector) : 0) < WIDTH;
    }

    // A vector's first point. A vector past the end of the row reads one within it. In a row of whole spans, the
    // vectors of a span stay at constant offsets, so they share one address register.
    GYRE_INLINE u32 point(int vector) const {
        if (WIDTH % SPAN == 0) return (has_vector(vector) ? span_start(vector / 4) : 0) + offset_in_span(vector);
        return has_vector(vector) ? span_start(vector / 4) + offset_in_span(vector) : 0;
    }

    // The sum or maximum over the row's threads, in a fixed order. Each `CallSite` gets its own shared memory, so one
    // barrier is enough.
    template <bool IsMax, int CallSite>
    GYRE_INLINE float all_reduce(float value) const {
        constexpr int SHUFFLE_LANES = LANES < WARP ? LANES : WARP;
        value = IsMax ? lane_max(value, SHUFFLE_LANES) : lane_sum(value, SHUFFLE_LANES);
        if constexpr (LANES > WARP) {
            __shared__ float warp_partials[THREADS / WARP];
            if (lane % WARP == 0) warp_partials[lane / WARP] = value;
            __syncthreads();
            value = lane % WARP < LANES / WARP ? warp_partials[lane % WARP] : 0.0f;
            value = IsMax ? lane_max(value) : lane_sum(value);
        }
        return value;
    }

    template <bool Squared, int CallSite>
    GYRE_INLINE float mean(const Values& x) const {
        float total = 0.0f;
        FOR_EACH_VECTOR {
            if (has_vector(vector)) FOR_EACH_POINT total = Squared ? fmaf(x[vector][i], x[vector][i], total) : total + x[vector][i];
        }
        return all_reduce<false, CallSite>(total) / float(WIDTH);
    }

    template <int Group>
    GYRE_INLINE void pack(const PointwiseParams& p, const Values& x, float normalizer) const {
        constexpr int SPANS = (VECTORS + 3) / 4;
        Span spans[SPANS];
        float largest = 0.0f;
        FOR_EACH_VECTOR FOR_EACH_POINT spans[vector / 4][vector % 4][i] = in_bounds && has_vector(vector) ? x[vector][i] : 0.0f;
#pragma unroll
        for (int span = 0; span < SPANS; ++span) {
            rotate(spans[span], Group, normalizer);
            largest = largest_in(spans[span], largest);
        }
        const Quantizer quantizer(all_reduce<true, -1>(largest));
        if (lane == 0 && in_bounds) p.scales[index] = quantizer.scale;
#pragma unroll
        for (int span = 0; span < SPANS; ++span) {
            store_quants<true>(spans[span], Group, quantizer, p.quants + i64(index) * WIDTH, span_start(span), index < p.padded_rows ? WIDTH : 0);
        }
    }
};
