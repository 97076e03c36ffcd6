// F32 weights with few, long rows, such as an expert router's, times many rows. The results are too few to fill a card
// with a lane for each, so the lanes of a warp share the inputs of a tile, and two warps share the tile.
#include "ops/matmul/float_params.cuh"

// A warp's tile is square.
constexpr int SIDE = 8;
constexpr int WARPS_DOWN = 2, WARPS_ACROSS = 4, SPLITS = 2;
constexpr int TILES = WARPS_DOWN * WARPS_ACROSS;

// Sums the first `2 * Count` totals over the lanes that differ in one bit. Each lane is left with half of them.
template <int Count>
GYRE_INLINE void fold(float (&totals)[SIDE * SIDE]) {
    const bool is_upper = threadIdx.x & Count / 2;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
        const float lower = totals[i], upper = totals[i + Count];
        totals[i] = (is_upper ? upper : lower) + shuffle_xor(is_upper ? lower : upper, Count / 2);
    }
    if constexpr (Count > 2) fold<Count / 2>(totals);
}

GYRE_KERNEL(SPLITS * TILES * WARP, 1) gyre_gemm_skinny(const FloatMatmulParams p) {
    __shared__ float2 second_totals[TILES * WARP];
    const Matmul& product = p.product;
    const int lane = threadIdx.x % WARP, tile = threadIdx.x / WARP % TILES, split = threadIdx.x / WARP / TILES;
    const int first_row = (blockIdx.x * WARPS_DOWN + tile / WARPS_ACROSS) * SIDE;
    const int first_column = (blockIdx.y * WARPS_ACROSS + tile % WARPS_ACROSS) * SIDE;
    // Both operands are one matrix, of fewer than 2^32 bytes.
    const u8* const activations = p.activations.row(0);
    const auto row_offset = [&](int r) { return min(first_row + r, product.rows - 1) * u32(p.activations.strides[0]); };
    const auto column_offset = [&](int c) { return min(first_column + c, product.columns - 1) * u32(product.strides[0]); };
    if (blockIdx.x == 0 && split == 0 && tile < WARPS_ACROSS && lane < SIDE) prefetch(product.weights + column_offset(lane), 4 * product.depth);
    begin_kernel();

    float totals[SIDE * SIDE] = {};
#pragma unroll 1
    for (u32 quad = split * WARP + lane; quad < product.depth / 4; quad += SPLITS * WARP) {
        uint4 weights[SIDE];
#pragma unroll
        for (int c = 0; c < SIDE; ++c) weights[c] = load_vec4(FORMAT_F32, product.weights + (column_offset(c) + 16 * quad), 0);
#pragma unroll
        for (int r = 0; r < SIDE; ++r) {
            const uint4 values = load_vec4(FORMAT_F32, activations + (row_offset(r) + 16 * quad), 0);
#pragma unroll
            for (int c = 0; c < SIDE; ++c) totals[r * SIDE + c] = dot16(values, weights[c], totals[r * SIDE + c]);
        }
    }
    // Lane l now has totals 2l and 2l + 1.
    fold<WARP>(totals);
    if (split == 1) second_totals[tile * WARP + lane] = make_float2(totals[0], totals[1]);
    __syncthreads();
    const int row = first_row + 2 * lane / SIDE, column = first_column + 2 * lane % SIDE;
    if (split == 1 || row >= product.rows) return;
    const float2 others = second_totals[tile * WARP + lane];
    if (column < product.columns) result_at(product, row, column) = totals[0] + others.x;
    if (column + 1 < product.columns) result_at(product, row, column + 1) = totals[1] + others.y;
}
