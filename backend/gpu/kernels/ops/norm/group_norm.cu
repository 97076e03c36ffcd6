// Group norm. A CTA holds one part of a group in registers, so a few huge groups still fill the card. May run in place.
//
// A group of one part takes one launch. A larger one takes three, which compute each part's moments, merge them in a
// fixed order, and normalize each part.
#include "arch/primitives.cuh"

enum : u32 { SINGLE_PASS, PART_MOMENTS, MERGE, NORMALIZE };
constexpr int THREADS = 256;
constexpr int THREAD_VALUES = 32;
constexpr int PART = THREADS * THREAD_VALUES;

struct Moments {
    float mean;
    // The sum of squared deviations from the mean.
    float squares;
};

struct GroupNormParams {
    const float* x;
    float* results;
    // One for each part of each group. The merge writes the group's moments over its first part's.
    Moments* moments;
    i64 group_values, image_values;
    // Groups in an image, and parts in a group. The last group may have empty parts.
    u32 groups, parts;
    u32 phase;
    float epsilon;
};

GYRE_INLINE float block_sum(float value, float* partials) {
    value = lane_sum(value);
    if (threadIdx.x % WARP == 0) partials[threadIdx.x / WARP] = value;
    __syncthreads();
    return lane_sum(partials[threadIdx.x % (THREADS / WARP)], THREADS / WARP);
}

GYRE_INLINE int part_values(i64 values, u32 part) { return int(max(0ll, min(i64(PART), values - i64(part) * PART))); }

GYRE_KERNEL(THREADS, 4) gyre_group_norm(const GroupNormParams p) {
    __shared__ float partials[2][THREADS / WARP];
    begin_kernel();
    const u32 group = p.phase == MERGE ? blockIdx.x : blockIdx.x / p.parts, part = blockIdx.x % p.parts;
    const i64 start = group % p.groups * p.group_values, values = min(p.group_values, p.image_values - start);
    Moments* const moments = p.moments + i64(group) * p.parts;
    float sum = 0.0f, squares = 0.0f;
    if (p.phase == MERGE) {
        for (u32 i = threadIdx.x; i < p.parts; i += THREADS) sum = fmaf(float(part_values(values, i)), moments[i].mean, sum);
        const float mean = block_sum(sum, partials[0]) / float(values);
        for (u32 i = threadIdx.x; i < p.parts; i += THREADS) {
            const float deviation = moments[i].mean - mean;
            squares += fmaf(float(part_values(values, i)) * deviation, deviation, moments[i].squares);
        }
        squares = block_sum(squares, partials[1]);
        if (threadIdx.x == 0) moments[0] = {mean, squares};
        return;
    }

    const i64 first = group / p.groups * p.image_values + start + i64(part) * PART + threadIdx.x;
    const int count = part_values(values, part), left = count - int(threadIdx.x);
    float x[THREAD_VALUES];
#pragma unroll
    for (int i = 0; i < THREAD_VALUES; ++i) x[i] = i * THREADS < left ? p.x[first + i * THREADS] : 0.0f;
    Moments local;
    if (p.phase == NORMALIZE) {
        local = moments[0];
    } else {
#pragma unroll
        for (int i = 0; i < THREAD_VALUES; ++i) sum += x[i];
        local.mean = block_sum(sum, partials[0]) / float(max(count, 1));
#pragma unroll
        for (int i = 0; i < THREAD_VALUES; ++i) {
            const float deviation = i * THREADS < left ? x[i] - local.mean : 0.0f;
            squares = fmaf(deviation, deviation, squares);
        }
        local.squares = block_sum(squares, partials[1]);
    }
    if (p.phase == PART_MOMENTS) {
        if (threadIdx.x == 0) moments[part] = local;
        return;
    }
    const float factor = 1.0f / sqrtf(local.squares / float(values) + p.epsilon);
#pragma unroll
    for (int i = 0; i < THREAD_VALUES; ++i) {
        if (i * THREADS < left) p.results[first + i * THREADS] = (x[i] - local.mean) * factor;
    }
}
