// Loading and decoding by a format's number.
#pragma once
#include "formats/q8_0.cuh"
#include "formats/q4_0.cuh"
#include "formats/q4_1.cuh"
#include "formats/q5_0.cuh"
#include "formats/q5_1.cuh"
#include "formats/q2_k.cuh"
#include "formats/q3_k.cuh"
#include "formats/q4_k.cuh"
#include "formats/q5_k.cuh"
#include "formats/q6_k.cuh"
#include "formats/iq4_nl.cuh"
#include "formats/iq4_xs.cuh"
#include "formats/mxfp4.cuh"

// Numbered as in `plan/formats.rs`. Where `format` is a constant, the switches below cost nothing.
#define GYRE_BLOCK_FORMATS(CASE)                                                                          \
    CASE(1, Q8_0) CASE(2, Q4_0) CASE(3, Q4_1) CASE(4, Q5_0) CASE(5, Q5_1) CASE(6, Q2_K) CASE(7, Q3_K) \
    CASE(8, Q4_K) CASE(9, Q5_K) CASE(10, Q6_K) CASE(11, IQ4_NL) CASE(12, IQ4_XS) CASE(13, MXFP4)

constexpr GYRE_INLINE u32 block_features(int format) {
#define GYRE_CASE(number, Format) format == number ? Format::FEATURES:
    return GYRE_BLOCK_FORMATS(GYRE_CASE) 0;
#undef GYRE_CASE
}

GYRE_INLINE void load_sub_block(StoredSubBlock& stored, int format, const u8* row, u32 sub_block) {
#define GYRE_CASE(number, Format) \
    case number: return load_row_sub_block<Format>(stored, row, sub_block);
    switch (format) { GYRE_BLOCK_FORMATS(GYRE_CASE) }
#undef GYRE_CASE
}

GYRE_INLINE void decode_sub_block(SubBlock& decoded, int format, const StoredSubBlock& stored, u32 sub_block) {
#define GYRE_CASE(number, Format) \
    case number: return Format::decode(decoded, stored, sub_block % Format::SUB_BLOCKS);
    switch (format) { GYRE_BLOCK_FORMATS(GYRE_CASE) }
#undef GYRE_CASE
}
