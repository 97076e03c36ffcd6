// Loading and decoding by a format's ID.
//
// FORMATS: a bit for the ID of each format that the kernel takes. With one, the switches here cost nothing.
#pragma once
#include "formats/block.cuh"
// These two are generated from the table in `gyre_ops::formats`.
#include "formats/ids.cuh"
#include "formats/table.cuh"

// Not a function, since HIP lets no device function initialize a constant outside a kernel.
template <u64 Bits>
constexpr int LOWEST_BIT = Bits & 1 ? 0 : 1 + LOWEST_BIT<Bits / 2>;
template <>
constexpr int LOWEST_BIT<0> = 0;

constexpr bool MIXES_FORMATS = (FORMATS & (FORMATS - 1)) != 0;
// The kernel's format, if it has just one.
constexpr int ONLY_FORMAT = MIXES_FORMATS ? 0 : LOWEST_BIT<FORMATS>;

// The format that an argument names, as a constant where that is possible.
GYRE_INLINE int known_format(int format) { return MIXES_FORMATS ? format : ONLY_FORMAT; }

constexpr GYRE_INLINE u32 block_features(int format) {
#define GYRE_CASE(Format) format == FORMAT_##Format ? Format::FEATURES:
    return GYRE_BLOCK_FORMATS(GYRE_CASE) 0;
#undef GYRE_CASE
}

GYRE_INLINE void load_sub_block(StoredSubBlock& stored, int format, const u8* row, u32 sub_block) {
#define GYRE_CASE(Format) \
    case FORMAT_##Format: return load_row_sub_block<Format>(stored, row, sub_block);
    switch (known_format(format)) { GYRE_BLOCK_FORMATS(GYRE_CASE) }
#undef GYRE_CASE
}

GYRE_INLINE void decode_sub_block(SubBlock& decoded, int format, const StoredSubBlock& stored, u32 sub_block) {
#define GYRE_CASE(Format) \
    case FORMAT_##Format: return Format::decode(decoded, stored, sub_block % Format::SUB_BLOCKS);
    switch (known_format(format)) { GYRE_BLOCK_FORMATS(GYRE_CASE) }
#undef GYRE_CASE
}
