// Reductions over a whole CTA, in a fixed order. Every thread gets the result.
#pragma once
#include "arch/primitives.cuh"

// An operation reduces over a warp, and zero must change none of its results.
struct Sum {
    static GYRE_INLINE float over_warp(float value) { return lane_sum(value); }
};

struct MaxMagnitude {
    static GYRE_INLINE float over_warp(float value) { return lane_max(value); }
};

// It lies in shared memory. A barrier must come between `put` and `get`, and can serve several reductions.
template <class Op, class T = float>
struct CtaReduction {
    T of_warp[WARP];

    GYRE_INLINE void put(T value) {
        value = Op::over_warp(value);
        if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    }

    GYRE_INLINE T get() const { return Op::over_warp(threadIdx.x % WARP < blockDim.x / WARP ? of_warp[threadIdx.x % WARP] : T(0)); }
};

// A kernel may call it once for each `Op`.
template <class Op, class T>
GYRE_INLINE T cta_reduce(T value) {
    __shared__ CtaReduction<Op, T> reduction;
    reduction.put(value);
    __syncthreads();
    return reduction.get();
}

// An exclusive scan: returns `total` plus the values of the earlier lanes, and adds those of all lanes to `total`.
template <class T>
GYRE_INLINE T lane_scan(T value, T& total) {
    T before = total;
#pragma unroll
    for (int mask = 1; mask < WARP; mask *= 2) {
        const T other = shuffle_xor(value, mask);
        if (threadIdx.x & mask) before += other;
        value += other;
    }
    total += value;
    return before;
}

// The same over the threads of a CTA. It lies in shared memory, and a barrier must come between two calls.
template <class T>
struct CtaScan {
    T of_warp[WARP];

    GYRE_INLINE T exclusive(T value, T& total) {
        const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
        T own = 0;
        const T before = total, in_warp = lane_scan(value, own);
        if (lane == 0) of_warp[warp] = own;
        __syncthreads();
        const T sum = lane < blockDim.x / WARP ? of_warp[lane] : T(0);
        total += lane_sum(sum);
        return before + lane_sum(lane < warp ? sum : T(0)) + in_warp;
    }
};
