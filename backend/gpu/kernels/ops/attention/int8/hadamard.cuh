// The rotation of a row of HEAD numbers in INT8 attention, by neighbouring lanes. It is a Hadamard transform, not
// normalized, after fixed changes of sign. Those keep a row of equal numbers from becoming a spike.
#pragma once
#include "arch/mma.cuh"

struct HadamardRow {
    // As many as share a row of accumulators, which can then be rotated back where they are.
    static constexpr int LANES = Accumulators16x8::ROW_LANES, OWN = HEAD / LANES;
    float v[OWN];

    // The column of the lane's number `i` before the rotation. It has eight adjacent ones at a time.
    static GYRE_INLINE int column(int i) { return (i / 8 * LANES + threadIdx.x % LANES) * 8 + i % 8; }

    GYRE_INLINE void rotate() { change_signs(), transform(); }
    // The inverse, times HEAD.
    GYRE_INLINE void rotate_back() { transform(), change_signs(); }

private:
    GYRE_INLINE void change_signs() {
        const u32 signs = 0x9e3779b9u * (2 * (threadIdx.x % LANES) + 1);
#pragma unroll
        for (int i = 0; i < OWN; ++i) v[i] = __uint_as_float(__float_as_uint(v[i]) ^ (signs << i & 0x80000000u));
    }

    GYRE_INLINE void transform() {
#pragma unroll
        for (int stride = 1; stride < OWN; stride *= 2) {
#pragma unroll
            for (int i = 0; i < OWN; ++i) {
                if (i & stride) continue;
                const float low = v[i], high = v[i + stride];
                v[i] = low + high, v[i + stride] = low - high;
            }
        }
#pragma unroll
        for (int mask = 1; mask < LANES; mask *= 2) {
            const float sign = threadIdx.x & mask ? -1.0f : 1.0f;
#pragma unroll
            for (int i = 0; i < OWN; ++i) v[i] = fmaf(v[i], sign, shuffle_xor(v[i], mask));
        }
    }
};
