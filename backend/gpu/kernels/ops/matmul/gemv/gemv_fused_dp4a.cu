// The decode GEMV without tensor cores: a fused linear layer of GGUF weights on DP4A, or of 16-bit weights on FMA, in one
// launch. It is bound by reading the weights, which go straight to registers. Every CTA normalizes and quantizes the
// activations again, so CTAs are few and large.
//
// ROWS: the largest M. FLOAT16_WEIGHTS: 1 for F16 and BF16, and FORMATS is then empty.
#define GYRE_SHUFFLES_BY_DPP
#include "ops/matmul/gemv/fused_dp4a_mainloop.cuh"

GYRE_INLINE float* warp_squares(int row) { return reinterpret_cast<float*>(dynamic_shared()) + row * WARPS; }
// A sum for each row of activations and each row of the pair.
GYRE_INLINE float* partial_sums(u32 partial) { return warp_squares(ROWS) + partial * (ROWS * PAIR); }

// The outputs that this CTA computes.
struct Outputs {
    FusedDp4aMatrix matrix;
    u32 expert;
    u32 first;
    u32 count;

    GYRE_INLINE explicit Outputs(const FusedDp4aParams& p)
        : matrix(p.matrices[(blockIdx.x >= p.matrices[1].first_cta) + (blockIdx.x >= p.matrices[2].first_cta)]),
          expert(p.expert_ids.ids ? p.expert_ids.expert(blockIdx.y) : 0),
          first((blockIdx.x - matrix.first_cta) * matrix.cta_columns),
          count(min(matrix.cta_columns, matrix.columns - first)) {}

    GYRE_INLINE u32 partials(const FusedDp4aParams& p) const { return (p.has_glu ? count : (count + 1) / PAIR) << p.partial_shift; }

    // Row `which` of the pair that `partial` belongs to. One past the end stands for the last.
    GYRE_INLINE const u8* weights(const FusedDp4aParams& p, u32 partial, int which) const {
        const u32 pair = partial >> p.partial_shift, column = first + min(p.has_glu ? pair : PAIR * pair + which, count - 1);
        return in_global(matrix.data[which]) + expert * matrix.expert_stride + column * matrix.row_stride;
    }

    // About where `thread` starts on a K tile. A lane loads an activation block's weights at a time, or half of those if they have 16 bits.
    GYRE_INLINE const u8* first_weights(const FusedDp4aParams& p, KTile k_tile, u32 thread, int which) const {
        const u32 offset = k_tile.first * matrix.block_bytes + p.pair_lane(thread) * (matrix.block_bytes >> FLOAT16_WEIGHTS);
        return weights(p, thread / PARTIAL_LANES, which) + min(offset, p.act_blocks * matrix.block_bytes - 1);
    }

    GYRE_INLINE float& result(const FusedDp4aParams& p, u32 row, u32 place) const {
        return p.results[matrix.first_result + i64(blockIdx.y + row) * matrix.columns + first + place];
    }
};

// Puts a K tile of the activations in shared memory, and meanwhile has the weights that each lane needs first brought to
// the cache. The norm's factor is left to the epilogue, since the quants do not depend on it.
GYRE_INLINE void pack_acts(const FusedDp4aParams& p, const Outputs& outputs, KTile k_tile) {
    constexpr int IN_FLIGHT = 4 / ROWS;
    const u32 thread = late_thread(), lane = thread % WARP, vectors = k_tile.count * ACT_BLOCK_VECTORS;
    const u8* const acts = in_global(p.activations) + p.expert_ids.input(blockIdx.y) * p.activation_stride;
    float squares[ROWS] = {};
#pragma unroll 1
    for (u32 start = thread; start - thread < vectors; start += IN_FLIGHT * THREADS) {
        Vector values[IN_FLIGHT][ROWS] = {}, factors[IN_FLIGHT] = {};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            if (start + i * THREADS >= vectors) continue;
            const u32 vector = k_tile.first * ACT_BLOCK_VECTORS + start + i * THREADS;
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                if (p.has_row(r)) values[i][r].load(reinterpret_cast<const float*>(acts + r * p.activation_stride), vector);
            }
            if (p.norm_weights) factors[i].load(p.norm_weights, vector);
        }
        // Loads arrive in order, so these come last.
        Prefetch prefetches[PAIR];
#pragma unroll
        for (int c = 0; c < PAIR; ++c) prefetches[c].start(outputs.first_weights(p, k_tile, late_thread(), c));
#pragma unroll
        for (int i = 0; i < IN_FLIGHT * ROWS; ++i) {
            const u32 vector = start + i / ROWS * THREADS;
            if (vector - lane >= vectors || !p.has_row(i % ROWS)) continue;
            Vector& own = values[i / ROWS][i % ROWS];
            if (p.norm_weights) squares[i % ROWS] = own.add_squares(squares[i % ROWS]), own.multiply(factors[i / ROWS]);
            store_acts(p, i % ROWS, own, vector, vector < vectors);
        }
#pragma unroll
        for (Prefetch& prefetch : prefetches) prefetch.finish();
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        if (!p.norm_weights) continue;
        const float sum = lane_sum(squares[r]);
        float& total = warp_squares(r)[thread / WARP];
        if (lane == 0) total = k_tile.first == 0 ? sum : total + sum;
    }
}

template <class Weights>
GYRE_INLINE void multiply(const FusedDp4aParams& p, const Outputs& outputs, KTile k_tile) {
    const u32 thread = late_thread(), partials = outputs.partials(p), lane = thread % PARTIAL_LANES;
    // A warp stays together for the shuffles, so its second half may compute a spare partial.
#pragma unroll 1
    for (u32 partial = thread / PARTIAL_LANES; (partial & ~1u) < partials; partial += THREADS / PARTIAL_LANES) {
        const u8* const rows[PAIR] = {outputs.weights(p, partial, 0), outputs.weights(p, partial, 1)};
        float acc[ROWS][PAIR] = {};
        Weights::multiply(acc, p, rows, k_tile, p.pair_lane(thread));
        float own = 0.0f;
#pragma unroll
        for (int i = 0; i < ROWS * PAIR; ++i) {
            const float sum = lane_sum(acc[i / PAIR][i % PAIR], PARTIAL_LANES);
            if (lane == i) own = sum;
        }
        if (lane < ROWS * PAIR) partial_sums(partial)[lane] = k_tile.first == 0 ? own : partial_sums(partial)[lane] + own;
    }
}

// One of a CTA's results, if it has so many.
class Result {
    u32 row;
    // Among the CTA's outputs.
    u32 place;
    // The bias, and the residual or the second matrix's bias. They are junk if the layer lacks them.
    float bias, addend;

    GYRE_INLINE bool exists(const FusedDp4aParams& p, const Outputs& outputs) const { return place < outputs.count && p.has_row(row); }

    GYRE_INLINE float total(const FusedDp4aParams& p, u32 pair, u32 which) const {
        float sum = 0.0f;
#pragma unroll 1
        for (u32 partial = pair << p.partial_shift; partial < (pair + 1) << p.partial_shift; ++partial) sum += partial_sums(partial)[row * PAIR + which];
        return sum;
    }

public:
    GYRE_INLINE Result(const FusedDp4aParams& p, const Outputs& outputs, u32 number) : row(number % ROWS), place(number / ROWS) {
        // A load in a branch would be waited for at its end.
        const auto term = [&](const float* terms) {
            const i64 at = i64(outputs.expert) * outputs.matrix.columns + outputs.first + place;
            return *in_global(terms && exists(p, outputs) ? terms + at : reinterpret_cast<const float*>(p.activations));
        };
        bias = term(outputs.matrix.biases[0]);
        // Experts have no residual.
        addend = term(p.residual ? reinterpret_cast<const float*>(p.residual + row * p.residual_stride) : outputs.matrix.biases[1]);
    }

    GYRE_INLINE void finish(const FusedDp4aParams& p, const Outputs& outputs) const {
        if (!exists(p, outputs)) return;
        float factor = 1.0f;
        if (p.norm_weights) {
            float squares = 0.0f;
#pragma unroll
            for (int warp = 0; warp < WARPS; ++warp) squares += warp_squares(row)[warp];
            factor = norm_factor(squares, p.act_blocks * ACT_BLOCK, p.epsilon);
        }
        const float first_term = outputs.matrix.biases[0] ? bias : 0.0f, second_term = p.residual || outputs.matrix.biases[1] ? addend : 0.0f;
        float value = fmaf(total(p, p.has_glu ? place : place / PAIR, p.has_glu ? 0 : place % PAIR), factor, first_term);
        if (p.has_glu) {
            float up = fmaf(total(p, place, 1), factor, second_term);
            if (p.clamp.is_on) value = p.clamp.gate(value), up = p.clamp.up(up);
            value = p.glu.of(value) * up;
        } else {
            value += second_term;
        }
        outputs.result(p, row, place) = value;
    }
};

// With more registers, a pair of RDNA2's compute units would hold only one CTA.
GYRE_KERNEL(THREADS, 1) GYRE_MAX_REGISTERS(128) gyre_gemv_fused_dp4a(const GYRE_IN_PLACE FusedDp4aParams p) {
    begin_kernel();
    const Outputs outputs(p);
    if (outputs.expert >= p.experts) {
        for (u32 place = threadIdx.x; place < outputs.count; place += THREADS) outputs.result(p, 0, place) = 0.0f;
        return;
    }
    // The mainloop hides the latency of a thread's first terms, if it has the registers to spare.
    constexpr bool LOADS_TERMS_EARLY = ROWS == 1;
    const Result first_result(p, outputs, threadIdx.x);
#pragma unroll 1
    for (u32 first = 0; first < p.act_blocks; first += p.k_tile_act_blocks) {
        const KTile k_tile = {first, min(p.k_tile_act_blocks, p.act_blocks - first)};
        pack_acts(p, outputs, k_tile);
        __syncthreads();
#if FLOAT16_WEIGHTS
        if (outputs.matrix.format == FORMAT_F16) multiply<Float16Weights<FORMAT_F16>>(p, outputs, k_tile);
        else multiply<Float16Weights<FORMAT_BF16>>(p, outputs, k_tile);
#else
#define GYRE_CASE(Format) \
    case FORMAT_##Format: multiply<BlockWeights<Format>>(p, outputs, k_tile); break;
        switch (known_format(outputs.matrix.format)) { GYRE_BLOCK_FORMATS(GYRE_CASE) }
#undef GYRE_CASE
#endif
        __syncthreads();
    }
    if (LOADS_TERMS_EARLY) first_result.finish(p, outputs);
#pragma unroll 1
    for (u32 number = late_thread() + LOADS_TERMS_EARLY * THREADS; number < ROWS * outputs.count; number += THREADS) Result(p, outputs, number).finish(p, outputs);
}
