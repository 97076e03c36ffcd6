// The GEMM of quantized weights on DP4A, dense or by expert, for every card. Weights become signed bytes on their way
// into shared memory, once for all the rows of a tile. That costs so little that one kernel serves many formats.
//
// FOLDED_SUB_BLOCKS: sub-blocks that are accumulated as integers before they are scaled, 1 or 2.
#include "ops/matmul/dp4a_params.cuh"
#include "ops/matmul/gemm/simt_tile.cuh"

constexpr int K_TILE_SUB_BLOCKS = DOT_K / SUB_BLOCK;
// A 16-byte vector is half a sub-block.
constexpr int K_TILE_VECTORS = 2 * K_TILE_SUB_BLOCKS;
constexpr int STAGES = 2;
static_assert(TILE_N * K_TILE_SUB_BLOCKS == DOT_THREADS, "each thread fetches one sub-block of weights per K tile");

// In the last three arrays, a format with one scale for each sub-block uses only the even entries.
struct Stage {
    SharedTile<TILE_M, DOT_K> quants;
    SharedTile<TILE_N, DOT_K> weights;
    float row_scales[K_TILE_SUB_BLOCKS][TILE_M];
    float column_scales[K_TILE_VECTORS][TILE_N];
    float row_sums[K_TILE_VECTORS][TILE_M];
    float column_offsets[K_TILE_VECTORS][TILE_N];
};

// Multiplies a stage, and scales the integer accumulators after every `Vectors` vectors.
template <int Vectors>
GYRE_INLINE void accumulate(float (&acc)[ROWS][COLUMNS], Stage& stage) {
#pragma unroll 1
    for (int first = 0; first < K_TILE_VECTORS; first += Vectors) {
        int sums[ROWS][COLUMNS];
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; ++i) sums[i / COLUMNS][i % COLUMNS] = FLOAT_ORIGIN;
#pragma unroll
        for (int vector = 0; vector < Vectors; ++vector) dot_vector(sums, stage.quants, stage.weights, first + vector);

        float row_scales[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) row_scales[r] = stage.row_scales[first / 2][dot_row(r)];
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            const float column_scale = stage.column_scales[first][dot_column(c)];
#pragma unroll
            for (int r = 0; r < ROWS; ++r) acc[r][c] = fmaf(from_origin(sums[r][c]), row_scales[r] * column_scale, acc[r][c]);
        }
    }
}

GYRE_INLINE void add_offsets(float (&acc)[ROWS][COLUMNS], const Stage& stage, int vectors) {
#pragma unroll 1
    for (int first = 0; first < K_TILE_VECTORS; first += vectors) {
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; ++i) {
            float& total = acc[i / COLUMNS][i % COLUMNS];
            total = fmaf(stage.row_sums[first][dot_row(i / COLUMNS)], stage.column_offsets[first][dot_column(i % COLUMNS)], total);
        }
    }
}

GYRE_KERNEL(DOT_THREADS, 1) gyre_gemm_dp4a(const Dp4aParams p) {
    __shared__ Stage stages[STAGES];
    begin_kernel();
    const CtaTile cta(p.matmul);
    if (cta.rows.count == 0) return;
    const Matrix matrix(p.matmul, cta.rows.expert);
    const bool is_signed = p.has(SIGNED_QUANTS), has_half_scales = p.has(HAS_HALF_SCALES), has_offsets = p.has(HAS_OFFSETS);
    const auto first_sub_block = [&](int r) { return input_row(p.matmul, cta.row(p.matmul, r)) * p.sub_blocks; };

    TileLoader<TILE_M, DOT_K, DOT_THREADS, true> quants(0, p.sub_blocks * SUB_BLOCK, [&](int r) { return p.quants + i64(first_sub_block(r)) * SUB_BLOCK; });
    const int own_line = threadIdx.x / K_TILE_SUB_BLOCKS, own_sub_block = threadIdx.x % K_TILE_SUB_BLOCKS;
    const WeightRow own_weights(p, matrix, cta.column(p.matmul, own_line));
    const SubBlockTerms* const own_terms = p.terms + first_sub_block(own_line % TILE_M);
    int sub_block;
    StoredSubBlock stored{};
    SubBlockTerms terms;

    float acc[ROWS][COLUMNS] = {};
    run_pipeline<STAGES>(
        matrix.exists ? divide_up(p.sub_blocks, K_TILE_SUB_BLOCKS) : 0,
        [&](int k_tile, int stage) {
            // A sub-block past the end of K meets activations of zero.
            sub_block = k_tile * K_TILE_SUB_BLOCKS + own_sub_block;
            quants.fetch(stages[stage].quants);
            own_weights.load<false>(stored, p, min(sub_block, p.sub_blocks - 1));
            terms = own_terms[min(sub_block, p.sub_blocks - 1)];
        },
        [&](int index) {
            Stage& stage = stages[index];
            const SubBlock weights = p.decode(stored, min(sub_block, p.sub_blocks - 1));
            quants.deposit(stage.quants);
            if (own_line < TILE_M) stage.row_scales[own_sub_block][own_line] = terms.scale;
#pragma unroll
            for (int which = 0; which < 2; ++which) {
                const int vector = 2 * own_sub_block + which;
                const auto word = [&](int i) { return weights.signed_quants(4 * which + i, !is_signed); };
                stage.weights.at(own_line, vector) = make_uint4(word(0), word(1), word(2), word(3));
                if (which == 1 && !has_half_scales) continue;
                stage.column_scales[vector][own_line] = weights.scales[which];
                if (!has_offsets) continue;
                stage.column_offsets[vector][own_line] = weights.offsets[which];
                const int quant_sum = sub_block >= p.sub_blocks ? 0 : has_half_scales ? terms.half_sum(which) : terms.sum();
                if (own_line < TILE_M) stage.row_sums[vector][own_line] = terms.scale * float(quant_sum);
            }
        },
        [](int) {},
        [&](int stage) {
            if (has_half_scales) accumulate<1>(acc, stages[stage]);
            if (!has_half_scales) accumulate<2 * FOLDED_SUB_BLOCKS>(acc, stages[stage]);
            if (has_offsets) add_offsets(acc, stages[stage], has_half_scales ? 1 : 2);
        });
    cta.store(p.matmul, acc, [&](int column) { return p.bias_of(matrix, column); });
}
