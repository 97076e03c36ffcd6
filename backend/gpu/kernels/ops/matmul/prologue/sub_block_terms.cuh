// What describes a sub-block of 32 quantized activations, beside its quants.
#pragma once
#include "arch/primitives.cuh"

struct alignas(8) SubBlockTerms {
    float scale;
    // The sum of all quants in the upper 16 bits, and of the first half's in the lower.
    int sums;

    GYRE_INLINE int sum() const { return sums >> 16; }
    GYRE_INLINE int half_sum(int which) const { return which ? sum() - short(sums) : short(sums); }
};
