// The decode GEMV on tensor cores: a fused linear layer of GGUF or 16-bit weights, for up to 16 rows. It is bound by
// reading the weights. They stream through shared memory, and with PDL start to before the previous kernel ends, so
// that the memory stays busy from one layer to the next.
//
// ROWS: the largest M. For 1, each CTA normalizes and quantizes the row itself. Otherwise `gemv_prologue` has. FORMATS is empty for
// 16-bit weights. READS_FRAGMENTS: which mainloop it has.
#include "formats/floats.cuh"
#include "ops/matmul/gemv/weight_pipeline.cuh"
#if READS_FRAGMENTS
#include "ops/matmul/gemv/fragment_mma.cuh"
#else
#include "ops/matmul/gemv/sub_block_mma.cuh"
#endif

// Shared memory holds the pipeline's state, each warp's sum of squares, each warp's partials for each CTA tile of a
// round, the activation blocks and the pipeline's stages.
GYRE_INLINE float* warp_squares() { return reinterpret_cast<float*>(dynamic_shared() + PIPELINE_STATE_BYTES); }
GYRE_INLINE int tile_values(const GemvMmaParams& p) { return 16 * (ROWS == 1 ? 1 : p.rows); }
GYRE_INLINE float* warp_partials(const GemvMmaParams& p, int round_tile, int warp) { return warp_squares() + WARP + (round_tile * WARPS + warp) * tile_values(p); }
GYRE_INLINE u8* shared_acts(const GemvMmaParams& p) { return dynamic_shared() + p.acts_offset; }

// The norm's factor is left to the epilogue, since the quants do not depend on it. A thread has `Vectors` in flight,
// and calls `after_loads()` once its first are.
template <int Vectors, bool HasNorm, class AfterLoads>
GYRE_INLINE void quantize_row(const GemvMmaParams& p, const float* row, AfterLoads after_loads) {
    const u32 vectors = p.act_blocks * ACT_BLOCK_VECTORS, lane = threadIdx.x % WARP;
    float squares = 0.0f;
#pragma unroll 1
    for (u32 start = threadIdx.x; start - lane < vectors || !GYRE_TMA && start == threadIdx.x; start += Vectors * CONSUMER_THREADS) {
        Vector values[Vectors], factors[Vectors];
#pragma unroll
        for (int i = 0; i < Vectors; ++i) {
            const u32 vector = start + i * CONSUMER_THREADS;
            values[i] = factors[i] = {};
            if (vector < vectors) values[i].load(row, vector);
            if (vector < vectors && HasNorm) factors[i].load(p.norm_weights, vector);
        }
        if (start == threadIdx.x) after_loads();
#pragma unroll
        for (int i = 0; i < Vectors; ++i) {
            const u32 vector = start + i * CONSUMER_THREADS;
            if (HasNorm) squares = values[i].add_squares(squares), values[i].multiply(factors[i]);
            values[i].store(shared_acts(p) + vector / ACT_BLOCK_VECTORS * ACT_BLOCK_BYTES, vector, vector < vectors, p.matrices[0].format == FORMAT_BF16, false, 1.0f);
        }
    }
    if (HasNorm) squares = lane_sum(squares);
    if (HasNorm && lane == 0) warp_squares()[threadIdx.x / WARP] = squares;
}

template <class AfterLoads>
GYRE_INLINE void quantize_row(const GemvMmaParams& p, const float* row, AfterLoads after_loads) {
    // Rows of 4096 values take one turn, and longer ones as few as the registers allow.
    constexpr int SHORT = 2, LONG = 7;
    if (p.norm_weights) {
        quantize_row<SHORT, true>(p, row, after_loads);
    } else if (p.act_blocks * ACT_BLOCK_VECTORS <= SHORT * CONSUMER_THREADS) {
        quantize_row<SHORT, false>(p, row, after_loads);
    } else {
        quantize_row<LONG, false>(p, row, after_loads);
    }
}

// How many results a thread may have to finish after a round.
constexpr int THREAD_RESULTS = ROWS > 8 ? 2 : 1;

class Result {
    static constexpr u32 NONE = ~0u;
    u32 index = NONE;
    // The first warp's partial.
    const float* acc;
    // The bias, and the residual or the second matrix's bias. The round's MMAs hide their latency.
    const float *bias_source = nullptr, *addend_source = nullptr;
    float bias = 0.0f, addend = 0.0f;

    // Over the warps that share the tile.
    static GYRE_INLINE float total(const GemvMmaParams& p, const float* acc) {
        float sum = *acc;
#pragma unroll
        for (int warp = 1; warp < WARPS; ++warp) sum += warp < WARPS >> p.tile_shift ? acc[warp * tile_values(p)] : 0.0f;
        return sum;
    }

public:
    // Makes this the round's result `number`, if it has so many.
    GYRE_INLINE void choose(const GemvMmaParams& p, int round_start, u32 number) {
        const u32 place = number & (p.cta_columns() - 1), line = number >> (p.tile_shift + (p.has_glu ? 3 : 4));
        const u32 row = ROWS == 1 ? 0 : line % p.rows, round_tile = ROWS == 1 ? line : line / p.rows;
        const int cta_tile = round_start + round_tile * gridDim.x;
        if (round_tile >= p.round_tiles || cta_tile >= p.cta_tiles) return;
        const GemvMatrix& weights = p.weights_of(cta_tile);
        const int column = p.first_column(weights, cta_tile) + place;
        if (column >= weights.columns) return;
        const u32 tile = (place & (p.half_rows() - 1)) / HALF_TILE;
        acc = warp_partials(p, round_tile, tile * (WARPS >> p.tile_shift)) + 16 * row + (place >= p.half_rows() ? HALF_TILE : 0) + place % HALF_TILE;
        index = weights.first_result + (blockIdx.z * gridDim.y + blockIdx.y + row) * weights.columns + column;
        if (weights.biases[0]) bias_source = weights.biases[0] + column;
        if (weights.biases[1]) addend_source = weights.biases[1] + column;
        if (p.residual) addend_source = reinterpret_cast<const float*>(p.residual + row * p.residual_stride) + column;
    }

    // Experts have one matrix of results, and no residual.
    GYRE_INLINE void load_terms(const GemvMmaParams& p, u32 expert) {
        if (expert >= p.experts) return;
        if (bias_source) bias = bias_source[i64(expert) * p.matrices[0].columns];
        if (addend_source) addend = addend_source[i64(expert) * p.matrices[0].columns];
    }

    GYRE_INLINE void finish(const GemvMmaParams& p, bool exists) const {
        if (index == NONE) return;
        float factor = 1.0f;
        if (ROWS == 1 && p.norm_weights) {
            float squares = warp_squares()[0];
#pragma unroll
            for (int warp = 1; warp < WARPS; ++warp) squares += warp_squares()[warp];
            factor = norm_factor(squares, p.act_blocks * ACT_BLOCK, p.epsilon);
        }
        float value = fmaf(total(p, acc), factor, bias);
        if (p.has_glu) {
            float up = fmaf(total(p, acc + HALF_TILE), factor, addend);
            if (p.clamp.is_on) value = p.clamp.gate(value), up = p.clamp.up(up);
            value = p.glu.of(value) * up;
        } else {
            value += addend;
        }
        p.results[index] = exists ? value : 0.0f;
    }
};

// How far a warp has come.
struct Progress {
    WeightPipeline pipeline;
    int cta_tile;
    // Where that CTA tile's partials go.
    float* acc;
};

// Multiplies this CTA's tiles of `weights`, up to `end_cta_tile`.
template <class Format>
GYRE_INLINE void multiply_cta_tiles(const GemvMmaParams& p, const GemvMatrix& weights, int end_cta_tile, Progress& progress) {
    const u32 warp = threadIdx.x / WARP, warps = WARPS >> p.tile_shift;
    const u32 upper = ((warp << p.tile_shift) / WARPS * HALF_TILE + Atom::first_row(threadIdx.x % WARP)) * weights.pitch;
    WarpOperands at{nullptr, {upper, upper + p.half_rows() * weights.pitch}, nullptr, 0, warp & (warps - 1)};
    WarpMma acc;
#pragma unroll 1
    do {
        at.act_blocks = shared_acts(p), at.act_blocks_left = p.act_blocks;
        u32 lead = 0;
#pragma unroll 1
        do {
            at.stage = progress.pipeline.acquire(p);
            if (ROWS > 1 && p.acts_in_stage) at.act_blocks = at.stage + p.acts_offset;
            // A K tile is a multiple of 16 bytes unless the activations come in the stage, and then it is a multiple of
            // 8.
            if (ROWS > 1) at.stage += lead, lead = lead + weights.k_tile_bytes & 8;
            acc.add<Format>(p, at);
            progress.pipeline.release(p);
            at.act_blocks += p.k_tile_act_bytes(), at.act_blocks_left -= p.k_tile_act_blocks;
        } while (int(at.act_blocks_left) > 0);
        acc.flush(p, progress.acc);
        progress.acc += WARPS * tile_values(p), progress.cta_tile += gridDim.x;
    } while (progress.cta_tile < end_cta_tile);
}

GYRE_INLINE void multiply_round(const GemvMmaParams& p, Progress& progress) {
    const int round_end = min(p.cta_tiles, progress.cta_tile + p.round_tiles * int(gridDim.x));
    progress.acc = warp_partials(p, 0, threadIdx.x / WARP);
#pragma unroll 1
    while (progress.cta_tile < round_end) {
        const GemvMatrix& weights = p.weights_of(progress.cta_tile);
        const int end_cta_tile = min(round_end, weights.end_cta_tile);
#if FLOAT16_WEIGHTS
        if (weights.format == FORMAT_F16) multiply_cta_tiles<Float16<false>>(p, weights, end_cta_tile, progress);
        else if (weights.format == FORMAT_F8_E4M3) multiply_cta_tiles<F8_E4M3>(p, weights, end_cta_tile, progress);
        else if (weights.format == FORMAT_F8_E5M2) multiply_cta_tiles<F8_E5M2>(p, weights, end_cta_tile, progress);
        else multiply_cta_tiles<Float16<true>>(p, weights, end_cta_tile, progress);
#else
#define GYRE_CASE(Format) \
    case FORMAT_##Format: multiply_cta_tiles<Format>(p, weights, end_cta_tile, progress); break;
        switch (known_format(weights.format)) { GYRE_BLOCK_FORMATS(GYRE_CASE) }
#undef GYRE_CASE
#endif
    }
}

GYRE_KERNEL(THREADS, 1) gyre_gemv_mma(const __grid_constant__ GemvMmaParams p) {
    Progress progress;
    if (!progress.pipeline.start(p)) return;
    if (ROWS > 1) progress.pipeline.fill(p);
    if (p.is_hazard_free) pdl_launch_dependents();
    if (ROWS == 1 && p.norm_weights && threadIdx.x == 0 && blockIdx.y + blockIdx.z == 0) {
#pragma unroll 1
        for (int act_block = 4 * blockIdx.x; act_block < p.act_blocks; act_block += 4 * gridDim.x) prefetch(p.norm_weights + act_block * ACT_BLOCK, 4 * ACT_BLOCK * min(p.act_blocks - act_block, 4));
    }
    const u32 input = p.expert_ids.ids ? blockIdx.z * p.expert_ids.inputs + blockIdx.y % p.expert_ids.inputs : 0;
    const u8* const activations = p.activations + input * p.activation_stride;
    progress.cta_tile = blockIdx.x;
#pragma unroll 1
    do {
        Result results[THREAD_RESULTS];
#pragma unroll
        for (int i = 0; i < THREAD_RESULTS; ++i) results[i].choose(p, progress.cta_tile, threadIdx.x + i * CONSUMER_THREADS);
        // As late as it can be. After the first round it does nothing.
        begin_kernel();
        const u32 expert = ROWS == 1 ? p.expert() : 0;
        if (ROWS == 1 && progress.cta_tile == blockIdx.x) quantize_row(p, reinterpret_cast<const float*>(activations), [&] { progress.pipeline.fill(p); });
#pragma unroll
        for (Result& result : results) result.load_terms(p, expert);
        // One row's activation blocks are ready, and the last round's partials have been read.
        sync_consumers();
        multiply_round(p, progress);
        sync_consumers();
#pragma unroll
        for (const Result& result : results) result.finish(p, expert < p.experts);
    } while (progress.cta_tile < p.cta_tiles);
}
