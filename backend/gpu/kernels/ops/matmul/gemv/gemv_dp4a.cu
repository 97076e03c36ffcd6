// The decode GEMV of quantized weights on DP4A, dense or by expert, for every card. A lane takes a sub-block at a time
// and multiplies the raw quants. It corrects for zero points and offsets with the sum of the activations.
//
// ROWS: rows of activations that share the weights, 1 with experts. COLUMNS: a warp's outputs. SUB_BLOCKS_IN_FLIGHT:
// for each lane and column.
#include "ops/matmul/dp4a_params.cuh"
#include "ops/matmul/gemv_warps.cuh"

// As many as fit the registers with no spill, which is most on Hopper.
constexpr bool IS_HOPPER = GYRE_SM == 90;
constexpr int RESIDENT_BLOCKS = ROWS > 1 ? (IS_HOPPER && !IS_W4A8 ? 4 : 3) : IS_HOPPER && IS_W4A8 && SUB_BLOCKS_IN_FLIGHT == 1 ? 7 : 4;
// Of each column, asked for while the activations are still being quantized. More holds up the quantizer's loads.
constexpr int PREFETCHED_BYTES = 256;

GYRE_KERNEL(GEMV_THREADS, RESIDENT_BLOCKS) gyre_gemv_dp4a(const Dp4aParams p) {
    const WarpTile<ROWS, COLUMNS, GEMV_WARPS> warp_tile;
    if (warp_tile.lane < COLUMNS && !p.matmul.expert_ids.ids && blockIdx.y + blockIdx.z + p.matmul.first_group == 0) {
        // No format takes fewer than 8 bytes for a sub-block.
        prefetch(p.matmul.weights + warp_tile.column(p.matmul, warp_tile.lane) * p.matmul.strides[0], min(8 * p.sub_blocks, PREFETCHED_BYTES));
    }
    u32 first_sub_blocks[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) first_sub_blocks[r] = input_row(p.matmul, warp_tile.first_row + r) * p.sub_blocks;
    // Only an expert's number has to be waited for. Other blocks work out their addresses first.
    if (p.matmul.expert_ids.ids) pdl_wait();
    const Matrix matrix = warp_tile.matrix(p.matmul);
    WeightRow weight_rows[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) weight_rows[c] = WeightRow(p, matrix, warp_tile.column(p.matmul, c));
    begin_kernel();

    float acc[ROWS][COLUMNS] = {};
#pragma unroll 1
    for (int start = warp_tile.lane; start < (matrix.exists ? p.sub_blocks : 0); start += WARP * SUB_BLOCKS_IN_FLIGHT) {
        StoredSubBlock stored[SUB_BLOCKS_IN_FLIGHT][COLUMNS];
#pragma unroll
        for (int n = 0; n < SUB_BLOCKS_IN_FLIGHT; ++n) {
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) weight_rows[c].load<true>(stored[n][c], p, min(start + n * WARP, p.sub_blocks - 1));
        }
#pragma unroll
        for (int n = 0; n < SUB_BLOCKS_IN_FLIGHT; ++n) {
            const u32 sub_block = min(start + n * WARP, p.sub_blocks - 1);
            SubBlock weights[COLUMNS];
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) weights[c] = p.decode(stored[n][c], sub_block);
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
                const uint4* const source = reinterpret_cast<const uint4*>(p.quants) + 2 * (first_sub_blocks[r] + sub_block);
                const uint4 quants[2] = {source[0], source[1]};
                SubBlockTerms terms = p.terms[first_sub_blocks[r] + sub_block];
                if (start + n * WARP >= p.sub_blocks) terms.scale = 0.0f;
#pragma unroll
                for (int c = 0; c < COLUMNS; ++c) acc[r][c] = add_sub_block<block_features(ONLY_FORMAT)>(acc[r][c], weights[c], quants, terms);
            }
        }
    }
    warp_tile.store(p.matmul, acc, [&](int column) { return p.bias_of(matrix, column); });
}
