// What the activation prologues share: the RMS norm of a row, and its scaling into the range of F16.
#pragma once
#include "formats/int8.cuh"
#include "tile/reduce.cuh"

GYRE_INLINE float exp2_of(int exponent) { return __int_as_float((127 + exponent) << 23); }

// Dividing by 2 to this power brings `largest` just under 2^15.
GYRE_INLINE int f16_shift(float largest) { return int(__float_as_uint(largest) >> 23 & 255) - (127 + 14); }

GYRE_INLINE float add_squares(const float (&values)[4], float squares) {
#pragma unroll
    for (int i = 0; i < 4; ++i) squares = fmaf(values[i], values[i], squares);
    return squares;
}

GYRE_INLINE void multiply_by(float (&values)[4], const float (&factors)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] *= factors[i];
}

// What an RMS norm multiplies a row by.
GYRE_INLINE float norm_factor(float squares, int count, float epsilon) { return rsqrtf(fmaf(squares, fast_reciprocal(float(count)), epsilon)); }

// Of a thread's part of a row, and after `reduce` of the whole row.
struct RowStats {
    // After the norm's weights.
    float largest = 0.0f;
    // Before them.
    float squares = 0.0f;

    GYRE_INLINE void apply_norm_weights(float (&values)[4], const float (&weights)[4]) {
        squares = add_squares(values, squares);
        multiply_by(values, weights);
    }

    GYRE_INLINE void measure(const float (&values)[4]) { largest = largest_magnitude(values, largest); }

    // The whole CTA must call it, once. It is a barrier.
    GYRE_INLINE void reduce() {
        __shared__ CtaReduction<MaxMagnitude> all_largest;
        __shared__ CtaReduction<Sum> all_squares;
        all_largest.put(largest), all_squares.put(squares);
        __syncthreads();
        largest = all_largest.get(), squares = all_squares.get();
    }

    // What the norm divides a row of `k` values by.
    GYRE_INLINE float rms(int k, float epsilon) const { return sqrtf(squares / float(k) + epsilon); }
};
