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
