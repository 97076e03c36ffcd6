// A small square F32 matrix times a few tokens' heads, such as the Hadamard rotations around a quantized KV cache. It is
// bound by latency. A CTA computes COLUMNS results of ROWS rows, and with PDL has its first weights in registers before
// the previous kernel ends.
#include "formats/floats.cuh"

struct GemvSquareParams {
    const u8* weights;
    i64 weight_stride;
    const u8* activations;
    i64 activation_stride;
    float* results;
    int rows;
    // A multiple of COLUMNS.
    int width;
    // Whether the weights may be read before the previous kernel ends.
    int is_hazard_free;
};

// LANES neighbouring lanes share a column of the results.
constexpr int ROWS = 4, COLUMNS = 32, LANES = 8;
constexpr int VECTORS_IN_FLIGHT = 4;

GYRE_INLINE void load_vectors(uint4 (&vectors)[VECTORS_IN_FLIGHT], const u8* row, int start, int width) {
#pragma unroll
    for (int i = 0; i < VECTORS_IN_FLIGHT; ++i) {
        const int vector = start + i * LANES + threadIdx.x % LANES;
        vectors[i] = 4 * vector < width ? reinterpret_cast<const uint4*>(row)[vector] : make_uint4(0, 0, 0, 0);
    }
}

GYRE_KERNEL(COLUMNS * LANES, 2) gyre_gemv_square(const GemvSquareParams p) {
    const int lane = threadIdx.x % LANES, column = blockIdx.y * COLUMNS + threadIdx.x / LANES, first_row = blockIdx.x * ROWS;
    const u8* const weight_row = p.weights + column * p.weight_stride;
    uint4 weights[VECTORS_IN_FLIGHT];
    if (!p.is_hazard_free) pdl_wait();
    pdl_launch_dependents();
    load_vectors(weights, weight_row, 0, p.width);
    pdl_wait();
    float sums[ROWS] = {};
#pragma unroll 1
    for (int start = 0; 4 * start < p.width; start += VECTORS_IN_FLIGHT * LANES) {
        if (start > 0) load_vectors(weights, weight_row, start, p.width);
        uint4 values[ROWS][VECTORS_IN_FLIGHT];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) load_vectors(values[r], p.activations + min(first_row + r, p.rows - 1) * p.activation_stride, start, p.width);
#pragma unroll
        for (int i = 0; i < ROWS * VECTORS_IN_FLIGHT; ++i) sums[i % ROWS] = dot16(values[i % ROWS][i / ROWS], weights[i / ROWS], sums[i % ROWS]);
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const float sum = lane_sum(sums[r], LANES);
        if (lane == r && first_row + r < p.rows) p.results[i64(first_row + r) * p.width + column] = sum;
    }
}
