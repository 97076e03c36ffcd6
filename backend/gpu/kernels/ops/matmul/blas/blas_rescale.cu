// Multiplies each row of results by the factor that `blas_prologue` took out of it, which is nearly always 1.
#include "arch/primitives.cuh"

struct BlasRescaleParams {
    float* results;
    const float* factors;
    i64 columns;
};

constexpr int THREADS = 256;

GYRE_KERNEL(THREADS, 4) gyre_blas_rescale(const BlasRescaleParams p) {
    begin_kernel();
    const float factor = p.factors[blockIdx.x];
    if (factor == 1.0f) return;
    for (int column = threadIdx.x; column < p.columns; column += THREADS) p.results[blockIdx.x * p.columns + column] *= factor;
}
