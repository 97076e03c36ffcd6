// Norms a few rows of activations and makes the cells that `gemv_mma` multiplies. `blockIdx.y` is the row.
#include "ops/matmul/prologue/activation_block.cuh"

struct GemvPrologueParams {
    const u8* activations;
    i64 row_stride;
    // Null without a norm.
    const float* norm_weights;
    u8* cells;
    int depth;
    int is_bfloat;
    float epsilon;
    // As in `ops/matmul/gemv/schedule.cuh`. A chunk has 1 << chunk_shift cells.
    int cell_pitch;
    int chunk_shift;
};

constexpr int THREADS = 512;

GYRE_KERNEL(THREADS, 2) gyre_gemv_prologue(const GemvPrologueParams p) {
    __shared__ float warp_squares[THREADS / WARP];
    // Releasing first lets the product load its weights meanwhile.
    pdl_launch_dependents();
    const u32 pieces = p.depth / PIECE, piece = blockIdx.x * THREADS + threadIdx.x, source = min(piece, pieces - 1);
    const float* const row = reinterpret_cast<const float*>(p.activations + blockIdx.y * p.row_stride);
    if (p.norm_weights && blockIdx.y + threadIdx.x == 0) prefetch(p.norm_weights + PIECE * piece, 4 * PIECE * min(pieces - piece, u32(THREADS)));
    pdl_wait();
    Piece values;
    values.load(row, source);
    float factor = 1.0f;
    if (p.norm_weights) {
        Piece other;
        other.load(p.norm_weights, source);
        values.multiply(other);
        float squares = 0.0f;
#pragma unroll 2
        for (u32 each = threadIdx.x; each < pieces; each += THREADS) {
            other.load(row, each);
            squares = other.add_squares(squares);
        }
        squares = lane_sum(squares);
        if (threadIdx.x % WARP == 0) warp_squares[threadIdx.x / WARP] = squares;
        __syncthreads();
        factor = norm_factor(lane_sum(warp_squares[threadIdx.x % (THREADS / WARP)], THREADS / WARP), p.depth, p.epsilon);
    }
    const u32 cell = piece / CELL_PIECES, chunk = cell >> p.chunk_shift;
    u8* const chunk_row = p.cells + (chunk * gridDim.y + blockIdx.y) * p.cell_pitch;
    values.store<true>(chunk_row + (cell - (chunk << p.chunk_shift)) * CELL_BYTES, piece, piece < pieces, p.is_bfloat, factor);
}
