// Downcasts an F32 mask to F16 for the tensor-core kernels, and marks the rows whose softmax that would change. A CTA
// takes one row.
#include "ops/attention/problem.cuh"

constexpr int THREADS = 128;
// No score can offset a mask value this low, so it may be treated as minus infinity.
constexpr float VANISHING = -16777216.0f;
// A mask value may change by as much as rounding the queries changes a score.
constexpr float TOLERANCE = 1.0f / 1024.0f;
// Added to a larger mask value, an F32 score loses bits in a way that the tensor-core kernels do not reproduce.
constexpr float MAX_MAGNITUDE = 1024.0f;

struct AttentionMaskF16Params {
    const u8* mask;
    i64 strides[3];
    u16* f16_mask;
    u8* marks;
    int width;
    u32 rows;
    u32 planes;
};

GYRE_KERNEL(THREADS, 8) gyre_attention_mask_f16(const AttentionMaskF16Params p) {
    __shared__ float maxima[THREADS / WARP];
    const u32 row = blockIdx.x % p.rows, plane = blockIdx.x / p.rows % p.planes, volume = blockIdx.x / p.rows / p.planes;
    const float* const mask_values = reinterpret_cast<const float*>(p.mask + row * p.strides[0] + plane * p.strides[1] + volume * p.strides[2]);
    u16* const f16_mask = p.f16_mask + i64(blockIdx.x) * p.width;
    begin_kernel();
    float maximum = minus_infinity();
#pragma unroll 4
    for (int key = threadIdx.x; key < p.width; key += THREADS) {
        const float mask_value = mask_values[key];
        const u16 half = float_to_half(mask_value);
        f16_mask[key] = half;
        const bool is_accurate = mask_value <= VANISHING || fabsf(half_to_float(half) - mask_value) <= TOLERANCE;
        maximum = fmaxf(maximum, is_accurate ? mask_value : -minus_infinity());
    }
    maximum = lane_max(maximum);
    if (threadIdx.x % WARP == 0) maxima[threadIdx.x / WARP] = maximum;
    __syncthreads();
    if (threadIdx.x > 0) return;
#pragma unroll
    for (int warp = 1; warp < THREADS / WARP; ++warp) maximum = fmaxf(maximum, maxima[warp]);
    p.marks[blockIdx.x] = maximum != minus_infinity() && fabsf(maximum) > MAX_MAGNITUDE;
}
