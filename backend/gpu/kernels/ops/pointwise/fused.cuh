// What the generated kernels of `gyre_ops::Formula` are made of.
//
// LANES threads share a row of WIDTH points, and each holds RUNS runs of RUN points. Sixteen lanes lay their runs
// out as a span of `rotation.cuh`. The generator defines those four, THREADS and OUTER_AXES first.
#pragma once
#include "tile/activations.cuh"
#include "formats/elements.cuh"
#include "formats/convrot.cuh"
#include "tile/indexer.cuh"

constexpr int MAX_AXES = 9, MAX_STREAMS = 24, MAX_CONSTANTS = 24;

// A walk over an operand. The strides are in bytes, by the axes after a row's and then by those within it.
struct PointwiseOperand {
    u8* data;
    i64 strides[MAX_AXES];
};

struct PointwiseParams {
    Divisor divisors[MAX_AXES];
    u32 sizes[MAX_AXES];
    u32 rows;
    // Packed rows go on to this many, which are zeros.
    u32 padded_rows;
    i8* quants;
    float* scales;
    float constants[MAX_CONSTANTS];
    PointwiseOperand streams[MAX_STREAMS];
};

using Values = float[RUNS][RUN];
#define FOR_EACH_RUN _Pragma("unroll") for (int run = 0; run < RUNS; ++run)
#define FOR_EACH_POINT _Pragma("unroll") for (int i = 0; i < RUN; ++i)

template <class T>
struct alignas(4 * sizeof(T)) Four {
    T at[4];
};

struct Row {
    static constexpr int SPAN_THREADS = LANES < SPAN_LANES ? LANES : SPAN_LANES;

    u32 number;
    u32 lane;
    // A thread past the last row stays for the shuffles. It reads the last row, and stores nothing.
    bool is_real;
    u32 coordinates[OUTER_AXES];

    GYRE_INLINE explicit Row(const PointwiseParams& p)
        : number(blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES), lane(threadIdx.x % LANES), is_real(number < p.rows) {
        u32 rest = is_real ? number : p.rows - 1;
#pragma unroll
        for (int axis = 0; axis + 1 < OUTER_AXES; ++axis) {
            const u32 above = u32(p.divisors[axis].quotient(rest));
            coordinates[axis] = rest - above * p.sizes[axis];
            rest = above;
        }
        coordinates[OUTER_AXES - 1] = rest;
    }

    GYRE_INLINE u8* start(const PointwiseOperand& stream) const {
        u8* at = stream.data;
#pragma unroll
        for (int axis = 0; axis < OUTER_AXES; ++axis) at += coordinates[axis] * stream.strides[axis];
        return at;
    }

    GYRE_INLINE u32 span_start(int span) const { return (lane / SPAN_THREADS + span * (LANES / SPAN_THREADS)) * 16 * SPAN_THREADS; }
    GYRE_INLINE u32 in_span(int run) const { return (run % 4 * SPAN_THREADS + lane % SPAN_THREADS) * RUN; }

    GYRE_INLINE bool holds(int run) const {
        return LANES * RUNS * RUN == WIDTH || span_start(run / 4) + (WIDTH % SPAN ? in_span(run) : 0) < WIDTH;
    }

    // A run past the row's end reads one within it. In a row of whole spans, a span's runs keep their distances,
    // and need one address between them.
    GYRE_INLINE u32 point(int run) const {
        if (WIDTH % SPAN == 0) return (holds(run) ? span_start(run / 4) : 0) + in_span(run);
        return holds(run) ? span_start(run / 4) + in_span(run) : 0;
    }

    // Gives each thread of the row the sum or the largest of their values, in a fixed order. Each use has a
    // `Number` of its own, so that one barrier is enough.
    template <bool Largest, int Number>
    GYRE_INLINE float combine(float value) const {
        constexpr int NEAR = LANES < WARP ? LANES : WARP;
        value = Largest ? lane_max(value, NEAR) : lane_sum(value, NEAR);
        if constexpr (LANES > WARP) {
            __shared__ float of_warp[THREADS / WARP];
            if (lane % WARP == 0) of_warp[lane / WARP] = value;
            __syncthreads();
            value = lane % WARP < LANES / WARP ? of_warp[lane % WARP] : 0.0f;
            value = Largest ? lane_max(value) : lane_sum(value);
        }
        return value;
    }

    template <bool Squared, int Number>
    GYRE_INLINE float mean(const Values& x) const {
        float total = 0.0f;
        FOR_EACH_RUN {
            if (holds(run)) FOR_EACH_POINT total = Squared ? fmaf(x[run][i], x[run][i], total) : total + x[run][i];
        }
        return combine<false, Number>(total) / float(WIDTH);
    }

    template <int Group>
    GYRE_INLINE void pack(const PointwiseParams& p, const Values& x, float normalizer) const {
        constexpr int SPANS = (RUNS + 3) / 4;
        Span spans[SPANS];
        float largest = 0.0f;
        FOR_EACH_RUN FOR_EACH_POINT spans[run / 4][run % 4][i] = is_real && holds(run) ? x[run][i] : 0.0f;
#pragma unroll
        for (int span = 0; span < SPANS; ++span) {
            rotate(spans[span], Group, normalizer);
            largest = largest_in(spans[span], largest);
        }
        const Quantizer quantizer(combine<true, -1>(largest));
        if (lane == 0 && is_real) p.scales[number] = quantizer.scale;
#pragma unroll
        for (int span = 0; span < SPANS; ++span) {
            store_quants<true>(spans[span], quantizer, p.quants + i64(number) * WIDTH, span_start(span), number < p.padded_rows ? WIDTH : 0);
        }
    }
};
