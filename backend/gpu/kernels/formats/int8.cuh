// Symmetric INT8 quantization, bit for bit as `gyre_ops::convrot::quantize` defines it.
#pragma once
#include "arch/primitives.cuh"

GYRE_INLINE void unpack_floats(float (&values)[4], const uint4& bits) {
    values[0] = __uint_as_float(bits.x);
    values[1] = __uint_as_float(bits.y);
    values[2] = __uint_as_float(bits.z);
    values[3] = __uint_as_float(bits.w);
}

GYRE_INLINE float largest_magnitude(const float (&values)[4], float largest) {
#pragma unroll
    for (int i = 0; i < 4; ++i) largest = fmaxf(largest, fabsf(values[i]));
    return largest;
}

struct Quantizer {
    float scale;
    float reciprocal;

    GYRE_INLINE explicit Quantizer(float largest) : scale(largest / 127.0f), reciprocal(1.0f / scale) {
        if (__float_as_uint(reciprocal) == 0x7f800000u) reciprocal = 0.0f;
    }

    // Without the divisions, so that a quant near a tie may differ from the definition's.
    static GYRE_INLINE Quantizer approximate(float largest) {
        const float scale = largest * (1.0f / 127.0f);
        // Below the least normal number, the reciprocal would be infinite.
        return Quantizer(scale, scale < 1.17549435e-38f ? 0.0f : fast_reciprocal(scale));
    }

    GYRE_INLINE Quantizer(float scale, float reciprocal) : scale(scale), reciprocal(reciprocal) {}

    // The quants of four values, the first in the lowest byte.
    GYRE_INLINE u32 quants(const float (&values)[4]) const {
#if GYRE_SM >= 90
        return ptx::pack_bytes<false>(values[0] * reciprocal, values[1] * reciprocal, values[2] * reciprocal, values[3] * reciprocal);
#else
        // Adding 1.5 * 2^23 rounds ties to even and leaves the integer in the low bits. No clamp is needed: a
        // scale with a finite reciprocal has 21 good bits, so no product reaches 127.5.
        u32 bits[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) bits[i] = __float_as_uint(values[i] * reciprocal + 12582912.0f);
        return __byte_perm(__byte_perm(bits[0], bits[1], 0x0040), __byte_perm(bits[2], bits[3], 0x0040), 0x5410);
#endif
    }
};
