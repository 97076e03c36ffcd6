// The F32 GEMM for a small N and a large K, such as an expert router's. The outputs are too few to fill a card with a
// lane for each, so K is split over the lanes of a warp, and over several warps for each tile.
//
// TILES_DOWN, TILES_ACROSS: a CTA's tiles, which share their operands in the L1 cache.
#include "ops/matmul/float_params.cuh"

// A warp's tile is square.
constexpr int SIDE = 8;
constexpr int WARPS = 16, TILES = TILES_DOWN * TILES_ACROSS, SPLITS = WARPS / TILES;

// Sums the first `2 * Count` accumulators over the lanes that differ in one bit. Each lane is left with half of them.
template <int Count>
GYRE_INLINE void fold(float (&acc)[SIDE * SIDE]) {
    const bool is_upper = threadIdx.x & Count / 2;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
        const float lower = acc[i], upper = acc[i + Count];
        acc[i] = (is_upper ? upper : lower) + shuffle_xor(is_upper ? lower : upper, Count / 2);
    }
    if constexpr (Count > 2) fold<Count / 2>(acc);
}

GYRE_KERNEL(WARPS * WARP, 1) gyre_gemm_skinny(const FloatMatmulParams p) {
    __shared__ float2 partials[WARPS * WARP];
    const Matmul& matmul = p.matmul;
    const int lane = threadIdx.x % WARP, tile = threadIdx.x / WARP % TILES, split = threadIdx.x / WARP / TILES;
    const int first_row = (blockIdx.x * TILES_DOWN + tile / TILES_ACROSS) * SIDE;
    const int first_column = (blockIdx.y * TILES_ACROSS + tile % TILES_ACROSS) * SIDE;
    // Both operands are one matrix, of fewer than 2^32 bytes.
    const u8* const activations = p.activations.row(0);
    const auto row_offset = [&](int r) { return min(first_row + r, matmul.m - 1) * u32(p.activations.strides[0]); };
    const auto column_offset = [&](int c) { return min(first_column + c, matmul.n - 1) * u32(matmul.strides[0]); };
    if (blockIdx.x == 0 && split == 0 && tile < TILES_ACROSS && lane < SIDE) prefetch(matmul.weights + column_offset(lane), 4 * matmul.k);
    pdl_wait();
    // These CTAs fill their SMs, so those of a large next kernel would all crowd onto the few that are idle.
    if (SPLITS > 2) pdl_launch_dependents();

    float acc[SIDE * SIDE] = {};
#pragma unroll 1
    for (u32 vector = split * WARP + lane; vector < matmul.k / 4; vector += SPLITS * WARP) {
        uint4 weights[SIDE];
#pragma unroll
        for (int c = 0; c < SIDE; ++c) weights[c] = load_vec4(FORMAT_F32, matmul.weights + (column_offset(c) + 16 * vector), 0);
#pragma unroll
        for (int r = 0; r < SIDE; ++r) {
            const uint4 values = load_vec4(FORMAT_F32, activations + (row_offset(r) + 16 * vector), 0);
#pragma unroll
            for (int c = 0; c < SIDE; ++c) acc[r * SIDE + c] = dot16(values, weights[c], acc[r * SIDE + c]);
        }
    }
    // This leaves lane l with outputs 2l and 2l + 1.
    fold<WARP>(acc);
    partials[threadIdx.x] = make_float2(acc[0], acc[1]);
    __syncthreads();
    const int row = first_row + 2 * lane / SIDE, column = first_column + 2 * lane % SIDE;
    if (split > 0 || row >= matmul.m) return;
#pragma unroll
    for (int other = 1; other < SPLITS; ++other) {
        const float2 partial = partials[other * TILES * WARP + threadIdx.x];
        acc[0] += partial.x, acc[1] += partial.y;
    }
    if (column < matmul.n) result_at(matmul, row, column) = acc[0];
    if (column + 1 < matmul.n) result_at(matmul, row, column + 1) = acc[1];
}
