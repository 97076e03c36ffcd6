// Scalar loads, stores and conversions for the types of activations and KV caches.
#pragma once
#include "arch/primitives.cuh"

// As `gyre_ops::elementwise::Element` numbers them.
namespace element {
enum : u32 { F32, F16, BF16, I32, I64, U16, U8, F8_E4M3, F8_E5M2, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL };

// The value of a 16-bit item. `U16` is data that is only moved, which a float holds exactly.
GYRE_INLINE float upcast(u32 type, u16 bits) {
    return type == F16 ? half_to_float(bits) : type == BF16 ? __uint_as_float(u32(bits) << 16) : float(bits);
}

GYRE_INLINE u16 downcast(u32 type, float value) {
    return type == F16 ? float_to_half(value) : type == BF16 ? float_to_bfloat(value) : u16(int(value));
}

GYRE_INLINE bool is_fp8(u32 type) { return type == F8_E4M3 || type == F8_E5M2; }

// An E5M2 is the upper byte of an F16. An E4M3 shifted into an F16's bit fields is 256 times too small, and has one
// NaN.
GYRE_INLINE float upcast_fp8(u32 type, u8 bits) {
    if (type == F8_E5M2) return half_to_float(u16(bits << 8));
    const u32 magnitude = bits & 0x7f;
    return 256.0f * half_to_float(u16((bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7)));
}

// To E4M3, as `gyre_ops::formats::E4m3` rounds and saturates. From 2^14 on, an F32 counts in the steps of a subnormal.
GYRE_INLINE u8 downcast_fp8(float value) {
    const float magnitude = fminf(fabsf(value), 448.0f);
    const u32 bits = __float_as_uint(magnitude), normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    const u32 sign = __float_as_uint(value) >> 31 << 7;
    return value != value ? 0x7f : u8(sign | (magnitude < 1.0f / 64.0f ? __float_as_uint(magnitude + 16384.0f) : normal));
}

// For every scalar type except FP8.
GYRE_INLINE float load(u32 type, const u8* item) {
    if (type == F32) return *reinterpret_cast<const float*>(item);
    if (type == I32) return float(*reinterpret_cast<const int*>(item));
    return type == U8 ? float(*item) : upcast(type, *reinterpret_cast<const u16*>(item));
}

GYRE_INLINE void store(u32 type, u8* item, float value) {
    if (type == F32) {
        *reinterpret_cast<float*>(item) = value;
    } else if (type == I32) {
        const bool fits = fabsf(value) < 2147483648.0f;
        *reinterpret_cast<int*>(item) = fits ? int(value) : value > 0.0f ? 2147483647 : value < 0.0f ? -2147483647 - 1 : 0;
    } else if (type == U8) {
        *item = u8(int(value));
    } else if (type == F8_E4M3) {
        *item = downcast_fp8(value);
    } else {
        *reinterpret_cast<u16*>(item) = downcast(type, value);
    }
}

// A block holds its scale, then its offset and fifth bits if the format has them, then its quants.
GYRE_INLINE bool has_offset(u32 type) { return type == Q4_1 || type == Q5_1; }
GYRE_INLINE bool has_fifth_bits(u32 type) { return type == Q5_0 || type == Q5_1; }
GYRE_INLINE int quants_offset(u32 type) { return 2 + 2 * has_offset(type) + 4 * has_fifth_bits(type); }

// The IQ4_NL codebook, a byte per entry.
GYRE_INLINE int iq4_level(int quant) { return i8((quant < 8 ? 0xf6eaddcfbfad9881ull : 0x7159453526190d01ull) >> quant % 8 * 8); }

// Value `at` of a block.
GYRE_INLINE float load_from_block(u32 type, const u8* block, int at) {
    const u16* const header = reinterpret_cast<const u16*>(block);
    const u8* const quants = block + quants_offset(type);
    const float scale = half_to_float(header[0]);
    if (type == Q8_0) return scale * float(i8(quants[at]));
    int quant = quants[at % 16] >> at / 16 * 4 & 15;
    if (has_fifth_bits(type)) quant |= (quants[at / 8 - 4] >> at % 8 & 1) << 4;
    if (has_offset(type)) return scale * float(quant) + half_to_float(header[1]);
    return scale * float(type == IQ4_NL ? iq4_level(quant) : quant - (type == Q5_0 ? 16 : 8));
}
}  // namespace element
