// The strided indexer: maps a linear index to a byte offset in a strided tensor, without division instructions.
#pragma once
#include "arch/primitives.cuh"

// Divides any number below 2^63 by a constant, by multiplying by its reciprocal.
struct Divisor {
    u64 multiplier;
    i64 shift;

    GYRE_INLINE i64 quotient(i64 number) const { return i64(__umul64hi((unsigned long long)number << 1, multiplier) >> int(shift)); }

    // Replaces `number` by its quotient and returns the remainder. `base` is the constant.
    GYRE_INLINE int take_digit(i64& number, int base) const {
        const u32 low = u32(number);
        number = quotient(number);
        return int(low - u32(number) * u32(base));
    }
};

constexpr int MAX_CARRIES = 8;

// An axis's size, and the bytes to add each time that it wraps.
struct Carry {
    Divisor size;
    i64 jump;
};

struct Indexer {
    // Bytes between neighbours along the first axis.
    i64 stride;
    i64 carry_count;
    // For each axis but the last.
    Carry carries[MAX_CARRIES];

    GYRE_INLINE i64 offset(i64 number) const {
        i64 bytes = number * stride;
#if GYRE_HIP
        // Unrolled, every carry would be held in scalar registers, which then spill.
#pragma unroll 1
#else
#pragma unroll
#endif
        for (int axis = 0; axis < MAX_CARRIES; ++axis) {
            if (axis >= int(carry_count)) break;
            number = carries[axis].size.quotient(number);
            bytes += number * carries[axis].jump;
        }
        return bytes;
    }
};
