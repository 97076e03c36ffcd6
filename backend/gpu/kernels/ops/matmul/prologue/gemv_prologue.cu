// Normalizes a few rows of activations and packs them as the blocks that `gemv_mma` multiplies. `blockIdx.y` is the
// row.
#include "ops/matmul/prologue/activation_block.cuh"

struct GemvPrologueParams {
    const u8* activations;
    i64 row_stride;
    // Null without a norm.
    const float* norm_weights;
    u8* act_blocks;
    int k;
    int is_bfloat;
    int has_scaled_terms;
    float epsilon;
    // As in `GemvMmaParams`. A K tile has 1 << k_tile_shift activation blocks.
    int act_pitch;
    int k_tile_shift;
};

constexpr int THREADS = 512;

GYRE_KERNEL(THREADS, 2) gyre_gemv_prologue(const GemvPrologueParams p) {
    // Launching the GEMV first lets it load its weights meanwhile.
    pdl_launch_dependents();
    const u32 vectors = p.k / VECTOR, vector = blockIdx.x * THREADS + threadIdx.x, source = min(vector, vectors - 1);
    const float* const row = reinterpret_cast<const float*>(p.activations + blockIdx.y * p.row_stride);
    if (p.norm_weights && blockIdx.y + threadIdx.x == 0) prefetch(p.norm_weights + VECTOR * vector, 4 * VECTOR * min(vectors - vector, u32(THREADS)));
    pdl_wait();
    Vector values;
    values.load(row, source);
    float factor = 1.0f;
    if (p.norm_weights) {
        Vector other;
        other.load(p.norm_weights, source);
        values.multiply(other);
        float squares = 0.0f;
#pragma unroll 2
        for (u32 each = threadIdx.x; each < vectors; each += THREADS) {
            other.load(row, each);
            squares = other.add_squares(squares);
        }
        factor = norm_factor(cta_reduce<Sum>(squares), p.k, p.epsilon);
    }
    const u32 act_block = vector / ACT_BLOCK_VECTORS, k_tile = act_block >> p.k_tile_shift;
    u8* const k_tile_row = p.act_blocks + (k_tile * gridDim.y + blockIdx.y) * p.act_pitch;
    values.store(k_tile_row + (act_block - (k_tile << p.k_tile_shift)) * ACT_BLOCK_BYTES, vector, vector < vectors, p.is_bfloat, p.has_scaled_terms, factor);
}
