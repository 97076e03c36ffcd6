// Single values of the types that activations and caches are stored in.
#pragma once
#include "common/primitives.cuh"

// As `gyre_ops::sweep::Element` numbers them.
namespace element {
enum : u32 { F32, F16, BF16, I32, I64, U16, U8, Q8_0, Q4_0 };

// The value of a 16-bit item. `U16` is data that is only moved, which a float holds exactly.
GYRE_INLINE float widen(u32 type, u16 bits) {
    return type == F16 ? half_to_float(bits) : type == BF16 ? __uint_as_float(u32(bits) << 16) : float(bits);
}

GYRE_INLINE u16 narrow(u32 type, float value) {
    return type == F16 ? float_to_half(value) : type == BF16 ? float_to_bfloat(value) : u16(int(value));
}

// For the scalar types.
GYRE_INLINE float load(u32 type, const u8* item) {
    if (type == F32) return *reinterpret_cast<const float*>(item);
    if (type == I32) return float(*reinterpret_cast<const int*>(item));
    return type == U8 ? float(*item) : widen(type, *reinterpret_cast<const u16*>(item));
}

GYRE_INLINE void store(u32 type, u8* item, float value) {
    if (type == F32) {
        *reinterpret_cast<float*>(item) = value;
    } else if (type == I32) {
        const bool fits = fabsf(value) < 2147483648.0f;
        *reinterpret_cast<int*>(item) = fits ? int(value) : value > 0.0f ? 2147483647 : value < 0.0f ? -2147483647 - 1 : 0;
    } else if (type == U8) {
        *item = u8(int(value));
    } else {
        *reinterpret_cast<u16*>(item) = narrow(type, value);
    }
}

// Value `at` of a Q8_0 or Q4_0 block.
GYRE_INLINE float load_from_block(u32 type, const u8* block, int at) {
    const int code = type == Q8_0 ? i8(block[2 + at]) : (block[2 + at % 16] >> at / 16 * 4 & 15) - 8;
    return half_to_float(*reinterpret_cast<const u16*>(block)) * float(code);
}
}  // namespace element
