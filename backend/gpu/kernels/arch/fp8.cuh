// E4M3 as the operand of an F16 MMA.
#pragma once
#include "arch/primitives.cuh"

// The two low bytes as a pair of F16 values, which is exact.
GYRE_INLINE u32 widen_e4m3_pair(u32 bytes) {
#if defined(__CUDACC_VER_MAJOR__) && GYRE_SM >= 90
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(bytes)));
    return pair;
#else
    // In an F16's bit fields a value is 256 times too small. Only those of a NaN carry into the exponent's top bit.
    const u32 tops = __byte_perm(bytes, 0, 0x1404), fields = tops >> 1 & 0x3f803f80u;
    return fma_f16x2(fields | (fields + 0x00800080u & 0x40004000u) | (tops & 0x80008000u), 0x5c005c00u, 0x80008000u);
#endif
}
