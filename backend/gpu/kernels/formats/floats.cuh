// Reading rows of F32, F16, BF16 or FP8 values, however they are aligned.
//
// Only weights are ever E5M2, so the readers take it only with `AreWeights`, and other kernels do not pay for the test.
#pragma once
#include "formats/elements.cuh"
#include "formats/ids.cuh"

template <bool AreWeights>
GYRE_INLINE bool is_fp8_format(int format) { return format == FORMAT_F8_E4M3 || AreWeights && format == FORMAT_F8_E5M2; }

template <bool AreWeights = false>
GYRE_INLINE float widen_bits(int format, u32 bits) {
    if (format == FORMAT_F8_E4M3) return element::upcast_fp8(element::F8_E4M3, u8(bits));
    if (is_fp8_format<AreWeights>(format)) return element::upcast_fp8(element::F8_E5M2, u8(bits));
    return format == FORMAT_F16 ? half_to_float(u16(bits)) : __uint_as_float(format == FORMAT_BF16 ? bits << 16 : bits);
}

// Four values as they are stored: in all four words for F32, in the first for FP8, and else in the first two.
template <bool AreWeights = false>
GYRE_INLINE uint4 load_vec4(int format, const u8* row, u32 vector) {
    if (format == FORMAT_F32) return reinterpret_cast<const uint4*>(row)[vector];
    if (is_fp8_format<AreWeights>(format)) return make_uint4(reinterpret_cast<const u32*>(row)[vector], 0, 0, 0);
    const uint2 pairs = reinterpret_cast<const uint2*>(row)[vector];
    return make_uint4(pairs.x, pairs.y, 0, 0);
}

// The bits of the same values as F32.
template <bool AreWeights = false>
GYRE_INLINE uint4 widen_vec4(int format, const uint4& stored) {
    if (format == FORMAT_F32) return stored;
    const auto widen = [&](u32 bits) { return __float_as_uint(widen_bits<AreWeights>(format, bits)); };
    if (is_fp8_format<AreWeights>(format)) return make_uint4(widen(stored.x), widen(stored.x >> 8), widen(stored.x >> 16), widen(stored.x >> 24));
    return make_uint4(widen(stored.x), widen(stored.x >> 16), widen(stored.y), widen(stored.y >> 16));
}

// How the values of a row lie.
struct RowFormat {
    int format;
    // Whether `load_vec4` can read every row.
    int has_vec4;

    template <bool AreWeights = false>
    GYRE_INLINE bool has_blocks() const { return format > FORMAT_BF16 && !is_fp8_format<AreWeights>(format); }

    template <bool AreWeights>
    GYRE_INLINE u32 bits(const u8* row, int at) const {
        if (is_fp8_format<AreWeights>(format)) return row[at];
        return format == FORMAT_F32 ? reinterpret_cast<const u32*>(row)[at] : reinterpret_cast<const u16*>(row)[at];
    }

    template <bool AreWeights = false>
    GYRE_INLINE float value(const u8* row, int at) const { return widen_bits<AreWeights>(format, bits<AreWeights>(row, at)); }

    // As `load_vec4`, for any row. The values from `width` on are zero.
    template <bool AreWeights = false>
    GYRE_INLINE uint4 vec4(const u8* row, int vector, int width) const {
        if (has_vec4 && 4 * vector + 4 <= width) return load_vec4<AreWeights>(format, row, vector);
        const auto single = [&](int i) { return 4 * vector + i < width ? bits<AreWeights>(row, 4 * vector + i) : 0; };
        const uint4 singles = make_uint4(single(0), single(1), single(2), single(3));
        if (is_fp8_format<AreWeights>(format)) return make_uint4(singles.x | singles.y << 8 | singles.z << 16 | singles.w << 24, 0, 0, 0);
        return format == FORMAT_F32 ? singles : make_uint4(singles.x | singles.y << 16, singles.z | singles.w << 16, 0, 0);
    }
};

// A tensor's rows, counted over all its outer axes from `first`.
struct FlatRows {
    const u8* data;
    RowFormat values;
    i64 strides[3];
    u32 first;
    // Rows in a plane, and planes in a volume.
    u32 rows;
    u32 planes;

    GYRE_INLINE const u8* row(u32 index) const {
        const u32 flat = first + index;
        if (flat < rows) return data + flat * strides[0];
        const u32 plane = flat / rows;
        return data + flat % rows * strides[0] + plane % planes * strides[1] + plane / planes * strides[2];
    }
};

// Adds the products of four pairs of F32 values to `sum`, as the other `dot16` does for 16 pairs of bytes.
GYRE_INLINE float dot16(const uint4& a, const uint4& b, float sum) {
    const auto add = [](u32 x, u32 y, float to) { return fmaf(__uint_as_float(x), __uint_as_float(y), to); };
    return add(a.w, b.w, add(a.z, b.z, add(a.y, b.y, add(a.x, b.x, sum))));
}
