// The order of floats as unsigned keys, which is that of `gyre_ops::sort_key`.
#pragma once
#include "arch/primitives.cuh"

// `flip` is all ones for descending order, and zero for ascending.
GYRE_INLINE u32 sort_key(float value, u32 flip) {
    const u32 bits = value == 0.0f ? 0 : __float_as_uint(value);
    return (bits >> 31 ? ~bits : bits | 0x80000000u) ^ flip;
}
