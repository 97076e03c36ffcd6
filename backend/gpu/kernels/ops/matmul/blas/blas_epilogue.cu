// The epilogue of a fused layer whose GEMMs ran in the BLAS. It restores the factor that `blas_prologue` took out of
// each row, adds the biases, and applies the GLU or adds the residual. `blockIdx.y` is the matrix.
#include "tile/glu.cuh"

struct BlasOutput {
    // The GEMM's output, which may be `results` itself.
    const float* acc;
    // May be null.
    const float* bias;
    float* results;
    i64 columns;
};

struct BlasEpilogueParams {
    BlasOutput parts[3];
    // Both may be null.
    const float* factors;
    const float* residual;
    i64 residual_stride;
    Glu glu;
    int has_glu;
    // Blocks for each row.
    u32 row_blocks;
};

constexpr int THREADS = 256;
constexpr int VALUES = 8;

GYRE_KERNEL(THREADS, 4) gyre_blas_epilogue(const BlasEpilogueParams p) {
    begin_kernel();
    const BlasOutput part = blockIdx.y == 0 ? p.parts[0] : blockIdx.y == 1 ? p.parts[1] : p.parts[2];
    const i64 row = blockIdx.x / p.row_blocks;
    const int first = blockIdx.x % p.row_blocks * (THREADS * VALUES) + threadIdx.x;
    const float factor = p.factors ? p.factors[row] : 1.0f;
    if (factor == 1.0f && !part.bias && !p.residual && !p.has_glu) return;

    const auto load = [&](float (&values)[VALUES], const float* from, i64 start) {
#pragma unroll
        for (int i = 0; i < VALUES; ++i) values[i] = from && first + i * THREADS < part.columns ? from[start + first + i * THREADS] : 0.0f;
    };
    float acc[VALUES], biases[VALUES], others[VALUES], other_biases[VALUES];
    load(acc, part.acc, row * part.columns);
    load(biases, part.bias, 0);
    load(others, p.has_glu ? p.parts[1].acc : p.residual, row * (p.has_glu ? part.columns : p.residual_stride));
    load(other_biases, p.has_glu ? p.parts[1].bias : nullptr, 0);
#pragma unroll
    for (int i = 0; i < VALUES; ++i) {
        const float value = fmaf(acc[i], factor, biases[i]);
        const float result = p.has_glu ? p.glu.of(value) * fmaf(others[i], factor, other_biases[i]) : value + others[i];
        if (first + i * THREADS < part.columns) part.results[row * part.columns + first + i * THREADS] = result;
    }
}
