// The decode GEMV of a small F32 matrix, such as an expert router's, which is bound by latency. A CTA computes one
// result, and with PDL has its weights in registers before the previous kernel ends.
#include "formats/int8.cuh"

struct GemvSmallParams {
    const u8* weights;
    i64 weight_stride;
    const u8* activations;
    i64 activation_stride;
    // These three may be null.
    const float* norm_weights;
    const float* bias;
    const u8* residual;
    i64 residual_stride;
    float* results;
    // Loads of four values in a row.
    int vectors;
    // Whether the weights may be read before the previous kernel ends.
    int is_hazard_free;
    float epsilon;
};

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
constexpr int VECTORS_IN_FLIGHT = 2;

GYRE_INLINE void load_vectors(float (&values)[VECTORS_IN_FLIGHT][4], const void* row, int start, int vectors) {
#pragma unroll
    for (int i = 0; i < VECTORS_IN_FLIGHT; ++i) {
        const int vector = start + i * THREADS;
        unpack_floats(values[i], vector < vectors ? static_cast<const uint4*>(row)[vector] : make_uint4(0, 0, 0, 0));
    }
}

GYRE_KERNEL(THREADS, 4) gyre_gemv_small(const GemvSmallParams p) {
    __shared__ float warp_sums[2][WARPS];
    const int column = blockIdx.x, row = blockIdx.y;
    const u8* const weight_row = p.weights + column * p.weight_stride;
    if (p.norm_weights && column + row + threadIdx.x == 0) prefetch(p.norm_weights, 16 * p.vectors);
    float weights[VECTORS_IN_FLIGHT][4];
    if (!p.is_hazard_free) pdl_wait();
    pdl_launch_dependents();
    load_vectors(weights, weight_row, threadIdx.x, p.vectors);
    pdl_wait();
    const float bias = p.bias ? p.bias[column] : 0.0f;
    const float addend = p.residual && threadIdx.x == 0 ? reinterpret_cast<const float*>(p.residual + row * p.residual_stride)[column] : 0.0f;
    float sum = 0.0f, squares = 0.0f;
#pragma unroll 1
    for (int start = threadIdx.x; start < p.vectors; start += VECTORS_IN_FLIGHT * THREADS) {
        float values[VECTORS_IN_FLIGHT][4], factors[VECTORS_IN_FLIGHT][4] = {};
        if (start >= THREADS) load_vectors(weights, weight_row, start, p.vectors);
        load_vectors(values, p.activations + row * p.activation_stride, start, p.vectors);
        if (p.norm_weights) load_vectors(factors, p.norm_weights, start, p.vectors);
#pragma unroll
        for (int i = 0; i < 4 * VECTORS_IN_FLIGHT; ++i) {
            const float value = values[i / 4][i % 4];
            squares = fmaf(value, value, squares);
            sum = fmaf(p.norm_weights ? value * factors[i / 4][i % 4] : value, weights[i / 4][i % 4], sum);
        }
    }
    sum = lane_sum(sum), squares = lane_sum(squares);
    if (threadIdx.x % WARP == 0) warp_sums[0][threadIdx.x / WARP] = sum, warp_sums[1][threadIdx.x / WARP] = squares;
    __syncthreads();
    if (threadIdx.x != 0) return;
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) sum += warp_sums[0][warp], squares += warp_sums[1][warp];
    const float factor = p.norm_weights ? 1.0f / sqrtf(squares / float(4 * p.vectors) + p.epsilon) : 1.0f;
    p.results[i64(row) * gridDim.x + column] = fmaf(sum, factor, bias) + addend;
}
