// Rounds an F32 mask to F16 for the matrix cores, and marks the rows whose softmax that would change. A block takes a row.
#include "ops/attention/problem.cuh"

constexpr int THREADS = 128;
// No score lifts a key from so far below an ordinary one, so it may be hidden outright.
constexpr float VANISHING = -16777216.0f;
// An entry may move by as much as the rounding of the queries moves a score.
constexpr float TOLERANCE = 1.0f / 1024.0f;
// Beside a larger entry, an F32 score loses bits in a way that the matrix cores do not repeat.
constexpr float ORDINARY = 1024.0f;

struct AttentionMaskF16Params {
    const u8* mask;
    i64 strides[3];
    u16* narrowed;
    u8* marks;
    int width;
    u32 rows;
    u32 planes;
};

GYRE_KERNEL(THREADS, 8) gyre_attention_mask_f16(const AttentionMaskF16Params p) {
    __shared__ float tops[THREADS / WARP];
    const u32 row = blockIdx.x % p.rows, plane = blockIdx.x / p.rows % p.planes, volume = blockIdx.x / p.rows / p.planes;
    const float* const entries = reinterpret_cast<const float*>(p.mask + row * p.strides[0] + plane * p.strides[1] + volume * p.strides[2]);
    u16* const narrowed = p.narrowed + i64(blockIdx.x) * p.width;
    begin_kernel();
    float top = minus_infinity();
#pragma unroll 4
    for (int key = threadIdx.x; key < p.width; key += THREADS) {
        const float entry = entries[key];
        const u16 half = float_to_half(entry);
        narrowed[key] = half;
        const bool is_kept = entry <= VANISHING || fabsf(half_to_float(half) - entry) <= TOLERANCE;
        top = fmaxf(top, is_kept ? entry : -minus_infinity());
    }
    top = lane_max(top);
    if (threadIdx.x % WARP == 0) tops[threadIdx.x / WARP] = top;
    __syncthreads();
    if (threadIdx.x > 0) return;
#pragma unroll
    for (int warp = 1; warp < THREADS / WARP; ++warp) top = fmaxf(top, tops[warp]);
    p.marks[blockIdx.x] = top != minus_infinity() && fabsf(top) > ORDINARY;
}
