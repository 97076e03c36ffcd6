// A fused INT8 layer for one row of activations, or for each expert of a few tokens. The weights stream through the
// pipeline of `gemv_mma`, while each CTA normalizes, rotates and quantizes the row itself.
//
// With one scale to a row there is so little arithmetic that DP4A keeps up with the memory.
#define ROWS 1
#define FLOAT16_WEIGHTS 0
#include "ops/matmul/gemv/weight_pipeline.cuh"
#include "ops/matmul/int8/problem.cuh"
#include "ops/matmul/prologue/convrot_row.cuh"

struct Int8GemvFusedParams {
    GemvMmaParams gemv;
    // For each of its matrices, or for gate and up.
    const float* scales[3];
    int group;
    float normalizer;
};

constexpr int KEPT_SPANS = 4;
constexpr int TILE_ROWS = 2 * HALF_TILE;
// Half a warp reads a warp K tile of one row.
constexpr int ROW_LANES = WARP / 2;
static_assert(16 * ROW_LANES == WARP_K_ACT_BLOCKS * ACT_BLOCK, "each lane reads one vector");

// Shared memory holds the pipeline's state, each warp's terms of two reductions, each warp's partials for each CTA tile
// of a round, the row's quants and the pipeline's stages.
GYRE_INLINE float* warp_terms() { return reinterpret_cast<float*>(dynamic_shared() + PIPELINE_STATE_BYTES); }
GYRE_INLINE int* warp_partials(int round_tile, int warp) { return reinterpret_cast<int*>(warp_terms() + WARP) + (round_tile * WARPS + warp) * TILE_ROWS; }
GYRE_INLINE i8* shared_quants(const GemvMmaParams& p) { return reinterpret_cast<i8*>(dynamic_shared() + p.acts_offset); }

struct Consumers {
    static GYRE_INLINE int count() { return CONSUMER_THREADS; }

    template <class Op>
    static GYRE_INLINE float reduce(float value) {
        float* const terms = warp_terms() + (IS_SAME<Op, Sum> ? 0 : WARPS);
        value = Op::over_warp(value);
        if (threadIdx.x % WARP == 0) terms[threadIdx.x / WARP] = value;
        sync_consumers();
        value = terms[0];
#pragma unroll
        for (int warp = 1; warp < WARPS; ++warp) value = IS_SAME<Op, Sum> ? value + terms[warp] : fmaxf(value, terms[warp]);
        return value;
    }
};

// Multiplies this warp's part of one CTA tile, and leaves a sum for each row of its MMA tile in `partials`.
GYRE_INLINE void multiply_cta_tile(const GemvMmaParams& p, WeightPipeline& pipeline, int* partials) {
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, pitch = p.matrices[0].pitch, k = p.act_blocks * ACT_BLOCK;
    const u32 first_byte = 16 * ((warp & ((WARPS >> p.tile_shift) - 1)) * ROW_LANES + lane % ROW_LANES);
    const u32 first_row = lane / ROW_LANES * p.half_rows() + (warp << p.tile_shift) / WARPS * HALF_TILE;
    int acc[HALF_TILE] = {};
#pragma unroll 1
    for (u32 start = 0; start < k; start += p.k_tile_act_blocks * ACT_BLOCK) {
        const u8* const weights = pipeline.acquire(p) + (first_row * pitch + first_byte);
        if (start + first_byte < k) {
            const uint4 quants = *reinterpret_cast<const uint4*>(shared_quants(p) + (start + first_byte));
#pragma unroll
            for (int row = 0; row < HALF_TILE; ++row) acc[row] = dot16(quants, *reinterpret_cast<const uint4*>(weights + row * pitch), acc[row]);
        }
        pipeline.release(p);
    }
    // Each step halves the rows that a lane sums.
#pragma unroll
    for (int rows = HALF_TILE / 2; rows > 0; rows /= 2) {
        const bool is_upper = lane & 2 * rows;
#pragma unroll
        for (int row = 0; row < rows; ++row) acc[row] = (is_upper ? acc[rows + row] : acc[row]) + shuffle_xor(is_upper ? acc[row] : acc[rows + row], 2 * rows);
    }
    const int sum = lane_sum(acc[0], 2);
    if (lane % 2 == 0) partials[lane / 2] = sum;
}

// The one result that a thread may have to finish after a round. The round hides the latency of its terms.
class Result {
    // The first warp's partial, or null for no result.
    const int* partial = nullptr;
    u32 index;
    // The second is for up.
    ColumnTerms terms[2];
    float residual = -0.0f;

    // Over the warps that share the tile.
    static GYRE_INLINE int total(const GemvMmaParams& p, const int* partial) {
        int sum = *partial;
#pragma unroll
        for (int warp = 1; warp < WARPS; ++warp) sum += warp < WARPS >> p.tile_shift ? partial[warp * TILE_ROWS] : 0;
        return sum;
    }

public:
    GYRE_INLINE Result(const Int8GemvFusedParams& params, int round_start, u32 expert) {
        const GemvMmaParams& p = params.gemv;
        const u32 place = threadIdx.x & (p.cta_columns() - 1), round_tile = threadIdx.x >> (p.tile_shift + (p.has_glu ? 3 : 4));
        const int cta_tile = round_start + round_tile * gridDim.x;
        if (round_tile >= p.round_tiles || cta_tile >= p.cta_tiles) return;
        const GemvMatrix& weights = p.weights_of(cta_tile);
        const int column = p.first_column(weights, cta_tile) + place;
        if (column >= weights.columns) return;
        const u32 tile = (place & (p.half_rows() - 1)) / HALF_TILE;
        partial = warp_partials(round_tile, tile * (WARPS >> p.tile_shift)) + (place >= p.half_rows() ? HALF_TILE : 0) + place % HALF_TILE;
        index = weights.first_result + (blockIdx.z * gridDim.y + blockIdx.y) * weights.columns + column;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            if (i > p.has_glu) break;
            terms[i] = {params.scales[&weights - p.matrices + i][i64(expert) * weights.columns + column], weights.biases[i] ? weights.biases[i][column] : -0.0f};
        }
        if (p.residual) residual = reinterpret_cast<const float*>(p.residual)[column];
    }

    GYRE_INLINE void finish(const GemvMmaParams& p, float scale, bool exists) const {
        if (!partial) return;
        const float first = dequantize(total(p, partial), scale, terms[0]);
        const float value = p.has_glu ? p.glu.of(first) * dequantize(total(p, partial + HALF_TILE), scale, terms[1]) : first + residual;
        p.results[index] = exists ? value : 0.0f;
    }
};

GYRE_KERNEL(THREADS, 1) gyre_int8_gemv_fused(const __grid_constant__ Int8GemvFusedParams params) {
    const GemvMmaParams& p = params.gemv;
    WeightPipeline pipeline;
    if (!pipeline.start(p)) return;
    pipeline.fill(p);
    if (p.is_hazard_free) pdl_launch_dependents();
    const u32 input = p.expert_ids.ids ? blockIdx.z * p.expert_ids.inputs + blockIdx.y % p.expert_ids.inputs : 0;
    const float* const values = reinterpret_cast<const float*>(p.activations + input * p.activation_stride);
    const ConvrotRow row = {values, p.norm_weights, p.act_blocks * ACT_BLOCK, params.group, params.normalizer, p.epsilon};
    if (row.norm_weights && blockIdx.x + blockIdx.y + blockIdx.z + threadIdx.x == 0) prefetch(row.norm_weights, 4 * row.k);
    begin_kernel();
    const u32 expert = p.expert();
    const bool exists = expert < p.experts;
    const auto store = [&](const Span& span, const Quantizer& quantizer, int start) { store_quants<true>(span, row.group, quantizer, shared_quants(p), start, row.k); };
    const float scale = rotate_and_quantize<KEPT_SPANS, true, false, Consumers>(row, row.k, store, [] {});
#pragma unroll 1
    for (int cta_tile = blockIdx.x; cta_tile < p.cta_tiles;) {
        const Result result(params, cta_tile, exists ? expert : 0);
        // The quants are ready, and the last round's partials have been read.
        sync_consumers();
#pragma unroll 1
        for (int round_tile = 0; round_tile < p.round_tiles && cta_tile < p.cta_tiles; ++round_tile, cta_tile += gridDim.x) {
            multiply_cta_tile(p, pipeline, warp_partials(round_tile, threadIdx.x / WARP));
        }
        sync_consumers();
        result.finish(p, scale, exists);
    }
}
