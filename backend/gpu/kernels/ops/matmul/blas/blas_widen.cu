// Widens FP8 weights to BF16 for the BLAS, which is exact. A thread takes VECTORS vectors of eight.
#include "formats/floats.cuh"

constexpr int THREADS = 256;
constexpr int VECTORS = 4;

struct BlasWidenParams {
    const uint2* weights;
    uint4* widened;
    int format;
    int vectors;
};

GYRE_KERNEL(THREADS, 4) gyre_blas_widen(const BlasWidenParams p) {
    begin_kernel();
    const int first = blockIdx.x * THREADS * VECTORS + threadIdx.x;
    uint2 stored[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) stored[i] = p.weights[min(first + i * THREADS, p.vectors - 1)];
    const auto widen = [&](u32 byte) { return __float_as_uint(p.format == FORMAT_F8_E4M3 ? widen_bits(FORMAT_F8_E4M3, byte) : widen_bits<true>(FORMAT_F8_E5M2, byte)); };
    const auto pair = [&](u32 bytes) { return __byte_perm(widen(bytes), widen(bytes >> 8), 0x7632); };
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
        const uint2 bytes = stored[i];
        if (first + i * THREADS < p.vectors) p.widened[first + i * THREADS] = make_uint4(pair(bytes.x), pair(bytes.x >> 16), pair(bytes.y), pair(bytes.y >> 16));
    }
}
