// The GGUF block formats. Each says how to load a run of 32 values, and how to decode what was loaded. The two are
// apart so that a kernel can have many loads in flight.
#pragma once
#include "arch/primitives.cuh"

constexpr int SUB_BLOCK = 32;
constexpr int SUB_BLOCK_WORDS = SUB_BLOCK / 4;

// A run as it is stored. The words that a format leaves alone cost no registers.
struct StoredSubBlock {
    u32 head[4];
    u32 low[SUB_BLOCK_WORDS + 1];
    u32 high[SUB_BLOCK_WORDS + 1];
    // How far past a multiple of four bytes the block starts.
    u32 misalignment;

    // For blocks that are not aligned to words. It loads the words that cover the bytes at `from`, and so up to
    // three bytes on either side of a tensor. Allocations are whole words.
    template <int Words>
    GYRE_INLINE void cover(u32* words, const u8* from) {
        misalignment = u32(reinterpret_cast<unsigned long long>(from)) % 4;
#pragma unroll
        for (int i = 0; i < Words; ++i) words[i] = reinterpret_cast<const u32*>(from - misalignment)[i];
    }

    // The four bytes from `byte` of what `cover` loaded. `byte % 4 + misalignment` is at most 4.
    GYRE_INLINE u32 covered(const u32* words, int byte) const {
        return __byte_perm(words[byte / 4], words[byte / 4 + 1], 0x3210 + 0x1111 * (byte % 4 + misalignment));
    }
};

// Value i is `scales[i / 16] * (code i - zero_point) + offsets[i / 16]`, and each code is a byte.
struct SubBlock {
    u32 quants[SUB_BLOCK_WORDS];
    int zero_point = 0;
    float scales[2];
    // Adding -0 changes no bit.
    float offsets[2] = {-0.0f, -0.0f};

    GYRE_INLINE uint4 half(int which) const { return make_uint4(quants[4 * which], quants[4 * which + 1], quants[4 * which + 2], quants[4 * which + 3]); }
    // The value of a byte of `four` quants, which lie in the half `which`.
    GYRE_INLINE float value(u32 four, int byte, bool which) const {
        return (which ? scales[1] : scales[0]) * float(i8(four >> 8 * byte) - zero_point) + (which ? offsets[1] : offsets[0]);
    }
    GYRE_INLINE void set_scale(float scale) { scales[0] = scales[1] = scale; }
    GYRE_INLINE void set_offset(float offset) { offsets[0] = offsets[1] = offset; }

    // Word `i` of 16 bytes, of which byte j has code j low and code j + 16 high.
    GYRE_INLINE void set_nibbles(int i, u32 word) {
        quants[i] = word & 0x0f0f0f0fu;
        quants[i + 4] = word >> 4 & 0x0f0f0f0fu;
    }

    // The same, where a nibble picks one of the 16 bytes of `table`.
    GYRE_INLINE void look_up_nibbles(int i, u32 word, const uint4& table) {
        const auto look_up = [&](u32 four) {
            const u32 lower = __byte_perm(table.x, table.y, four & 0x7777), upper = __byte_perm(table.z, table.w, four & 0x7777);
            return __byte_perm(lower, upper, 0x3210 | (four & 0x8888) >> 1);
        };
        const u32 first = look_up(word), second = look_up(word >> 16);
        quants[i] = __byte_perm(first, second, 0x6420);
        quants[i + 4] = __byte_perm(first, second, 0x7531);
    }

    // Bit j of `bits` is the fifth bit of code j.
    GYRE_INLINE void add_fifth_bits(u32 bits) {
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) quants[i] |= (bits >> 4 * i & 15) * 0x02040810u & 0x10101010u;
    }
};

// What a format's runs have. Signed quants have no zero point. Without halves, both share their scale and offset.
enum : u32 { SIGNED_QUANTS = 1, HAS_OFFSETS = 2, HAS_HALF_SCALES = 4 };

template <int Bytes, int Runs, u32 Features>
struct Block {
    static constexpr int BYTES = Bytes, SUB_BLOCKS = Runs;
    static constexpr u32 FEATURES = Features;
};

template <int Words>
GYRE_INLINE void load_words(u32* words, const u8* from) {
#pragma unroll
    for (int i = 0; i < Words; ++i) words[i] = reinterpret_cast<const u32*>(from)[i];
}

GYRE_INLINE void set_words(u32* words, const uint4& from) { words[0] = from.x, words[1] = from.y, words[2] = from.z, words[3] = from.w; }

// From a multiple of 16 bytes.
template <int Words>
GYRE_INLINE void load_wide(u32* words, const u8* from) {
#pragma unroll
    for (int i = 0; i < Words; i += 4) set_words(words + i, reinterpret_cast<const uint4*>(from)[i / 4]);
}

GYRE_INLINE u32 load_pair(const u8* from) { return *reinterpret_cast<const u16*>(from); }
GYRE_INLINE float low_half(u32 word) { return half_to_float(u16(word)); }
GYRE_INLINE float high_half(u32 word) { return half_to_float(u16(word >> 16)); }
// `width` bits from `shift` of each byte.
GYRE_INLINE u32 byte_fields(u32 word, int shift, int width) { return word >> shift & ((1u << width) - 1) * 0x01010101u; }

// In each format, `run` counts within the block.

// An F16 scale and 32 bytes.
struct Q8_0 : Block<34, 1, SIGNED_QUANTS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int) { s.cover<9>(s.low, block); }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(low_half(s.covered(s.low, 0)));
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) out.quants[i] = s.covered(s.low, 2 + 4 * i);
    }
};

// An F16 scale and the nibbles.
struct Q4_0 : Block<18, 1, 0> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int) { s.cover<5>(s.low, block); }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(low_half(s.covered(s.low, 0)));
        out.zero_point = 8;
#pragma unroll
        for (int i = 0; i < 4; ++i) out.set_nibbles(i, s.covered(s.low, 2 + 4 * i));
    }
};

// An F16 scale and offset, and the nibbles.
struct Q4_1 : Block<20, 1, HAS_OFFSETS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int) { load_words<5>(s.low, block); }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(low_half(s.low[0]));
        out.set_offset(high_half(s.low[0]));
#pragma unroll
        for (int i = 0; i < 4; ++i) out.set_nibbles(i, s.low[1 + i]);
    }
};

// An F16 scale, the fifth bits and the nibbles.
struct Q5_0 : Block<22, 1, 0> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int) { s.cover<6>(s.low, block); }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(low_half(s.covered(s.low, 0)));
        out.zero_point = 16;
#pragma unroll
        for (int i = 0; i < 4; ++i) out.set_nibbles(i, s.covered(s.low, 6 + 4 * i));
        out.add_fifth_bits(s.covered(s.low, 2));
    }
};

// An F16 scale and offset, the fifth bits and the nibbles.
struct Q5_1 : Block<24, 1, HAS_OFFSETS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int) { load_words<6>(s.low, block); }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(low_half(s.low[0]));
        out.set_offset(high_half(s.low[0]));
#pragma unroll
        for (int i = 0; i < 4; ++i) out.set_nibbles(i, s.low[2 + i]);
        out.add_fifth_bits(s.low[1]);
    }
};

// For each half run a byte with a 4-bit scale and minimum; two planes of 32 bytes, each with four runs of 2-bit
// quants; and the F16 units of the scales and the minimums.
struct Q2_K : Block<84, 8, HAS_OFFSETS | HAS_HALF_SCALES> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int run) {
        load_words<SUB_BLOCK_WORDS>(s.low, block + 16 + run / 4 * 32);
        load_words<1>(s.head, block + 80);
        s.head[1] = load_pair(block + 2 * run);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int run) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            out.scales[h] = low_half(s.head[0]) * float(s.head[1] >> 8 * h & 15);
            out.offsets[h] = -(high_half(s.head[0]) * float(s.head[1] >> (8 * h + 4) & 15));
        }
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) out.quants[i] = byte_fields(s.low[i], run % 4 * 2, 2);
    }
};

// A plane with the third bits of all runs; two planes of low bits; the low four and the high two bits of each half
// run's scale; and their F16 unit.
struct Q3_K : Block<110, 8, HAS_HALF_SCALES> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int run) {
        s.cover<9>(s.high, block);
        s.cover<9>(s.low, block + 32 + run / 4 * 32);
        s.head[0] = load_pair(block + 108);
        s.head[1] = load_pair(block + 96 + run % 4 * 2);
        s.head[2] = load_pair(block + 104 + run % 2 * 2);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int run) {
        const u32 scales = byte_fields(s.head[1], run / 4 * 4, 4) | byte_fields(s.head[2], run / 2 * 2, 2) << 4;
#pragma unroll
        for (int h = 0; h < 2; ++h) out.scales[h] = low_half(s.head[0]) * float(int(u8(scales >> 8 * h)) - 32);
        out.zero_point = 4;
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) {
            out.quants[i] = byte_fields(s.covered(s.low, 4 * i), run % 4 * 2, 2) | byte_fields(s.covered(s.high, 4 * i), run, 1) << 2;
        }
    }
};

// The F16 units of the scales and the minimums; 12 bytes with six bits of both for each run; and four planes, each
// with two runs of nibbles.
struct Q4_K : Block<144, 8, HAS_OFFSETS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int run) {
        load_wide<4>(s.head, block);
        load_wide<SUB_BLOCK_WORDS>(s.low, block + 16 + run / 2 * 32);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int run) {
        // The last four runs have their low bits in the third word, and their high bits above the first four's.
        const auto six_bits = [&](u32 word, int nibble) {
            const u32 first = word >> run % 4 * 8, last = s.head[3] >> (run % 4 * 8 + 4 * nibble);
            return float(run < 4 ? first & 63 : (last & 15) | (first >> 2 & 48));
        };
        out.set_scale(low_half(s.head[0]) * six_bits(s.head[1], 0));
        out.set_offset(-(high_half(s.head[0]) * six_bits(s.head[2], 1)));
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) out.quants[i] = byte_fields(s.low[i], run % 2 * 4, 4);
    }
};

// Q4_K with a plane of fifth bits before the nibbles.
struct Q5_K : Block<176, 8, HAS_OFFSETS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int run) {
        load_wide<4>(s.head, block);
        load_wide<SUB_BLOCK_WORDS>(s.high, block + 16);
        load_wide<SUB_BLOCK_WORDS>(s.low, block + 48 + run / 2 * 32);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int run) {
        Q4_K::decode(out, s, run);
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) out.quants[i] |= byte_fields(s.high[i], run, 1) << 4;
    }
};

// Four planes of nibbles, where runs 0 and 2 share one, as do 1 and 3; two planes of high bits; a signed scale for
// each half run; and their F16 unit.
struct Q6_K : Block<210, 8, HAS_HALF_SCALES> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int run) {
        s.cover<9>(s.low, block + run / 4 * 64 + run % 2 * 32);
        s.cover<9>(s.high, block + 128 + run / 4 * 32);
        s.head[0] = load_pair(block + 208);
        s.head[1] = load_pair(block + 192 + 2 * run);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int run) {
#pragma unroll
        for (int h = 0; h < 2; ++h) out.scales[h] = low_half(s.head[0]) * float(i8(s.head[1] >> 8 * h));
        out.zero_point = 32;
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) {
            out.quants[i] = byte_fields(s.covered(s.low, 4 * i), (run & 2) * 2, 4) | byte_fields(s.covered(s.high, 4 * i), run % 4 * 2, 2) << 4;
        }
    }
};

constexpr GYRE_INLINE u32 four_bytes(int a, int b, int c, int d) { return u32(u8(a)) | u32(u8(b)) << 8 | u32(u8(c)) << 16 | u32(u8(d)) << 24; }

GYRE_INLINE uint4 iq4_levels() {
    return make_uint4(four_bytes(-127, -104, -83, -65), four_bytes(-49, -35, -22, -10), four_bytes(1, 13, 25, 38), four_bytes(53, 69, 89, 113));
}

// An F16 scale, and nibbles that pick a level.
struct IQ4_NL : Block<18, 1, SIGNED_QUANTS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int) { s.cover<5>(s.low, block); }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(low_half(s.covered(s.low, 0)));
#pragma unroll
        for (int i = 0; i < 4; ++i) out.look_up_nibbles(i, s.covered(s.low, 2 + 4 * i), iq4_levels());
    }
};

// An F16 unit; the high two and the low four bits of each run's scale; and each run's nibbles as in IQ4_NL.
struct IQ4_XS : Block<136, 8, SIGNED_QUANTS> {
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int run) {
        load_words<2>(s.head, block);
        load_words<4>(s.low, block + 8 + 16 * run);
    }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int run) {
        const int scale = (s.head[1] >> 4 * run & 15) | (s.head[0] >> (16 + 2 * run) & 3) << 4;
        out.set_scale(low_half(s.head[0]) * float(scale - 32));
#pragma unroll
        for (int i = 0; i < 4; ++i) out.look_up_nibbles(i, s.low[i], iq4_levels());
    }
};

// An exponent, and nibbles that are 4-bit floats. Doubling those makes them integers, so the scale is halved.
struct MXFP4 : Block<17, 1, SIGNED_QUANTS> {
    static GYRE_INLINE u32 exponent(const StoredSubBlock& s) { return u8(s.covered(s.low, 0)); }
    static GYRE_INLINE float scale_of(u32 exponent) { return __uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23); }
    static GYRE_INLINE void load(StoredSubBlock& s, const u8* block, int) { s.cover<5>(s.low, block); }
    static GYRE_INLINE void decode(SubBlock& out, const StoredSubBlock& s, int) {
        out.set_scale(scale_of(exponent(s)));
        const uint4 doubled = make_uint4(four_bytes(0, 1, 2, 3), four_bytes(4, 6, 8, 12), four_bytes(0, -1, -2, -3), four_bytes(-4, -6, -8, -12));
#pragma unroll
        for (int i = 0; i < 4; ++i) out.look_up_nibbles(i, s.covered(s.low, 1 + 4 * i), doubled);
    }
};

// Numbered as in `plan/formats.rs`. Where `format` is a constant, the switches below cost nothing.
#define GYRE_BLOCK_FORMATS(CASE)                                                                          \
    CASE(1, Q8_0) CASE(2, Q4_0) CASE(3, Q4_1) CASE(4, Q5_0) CASE(5, Q5_1) CASE(6, Q2_K) CASE(7, Q3_K) \
    CASE(8, Q4_K) CASE(9, Q5_K) CASE(10, Q6_K) CASE(11, IQ4_NL) CASE(12, IQ4_XS) CASE(13, MXFP4)

constexpr GYRE_INLINE u32 block_features(int format) {
#define GYRE_CASE(number, Format) format == number ? Format::FEATURES:
    return GYRE_BLOCK_FORMATS(GYRE_CASE) 0;
#undef GYRE_CASE
}

// Here `run` counts within the row. Every word is set: where formats set different ones, AMD's compiler merges their
// stores into one with a varying address, which moves the run out of registers.
template <class Format>
GYRE_INLINE void load_row_sub_block(StoredSubBlock& stored, const u8* row, u32 run) {
    StoredSubBlock loaded{};
    Format::load(loaded, row + run / Format::SUB_BLOCKS * Format::BYTES, run % Format::SUB_BLOCKS);
    stored = loaded;
}

GYRE_INLINE void load_sub_block(StoredSubBlock& stored, int format, const u8* row, u32 run) {
#define GYRE_CASE(number, Format) \
    case number: return load_row_sub_block<Format>(stored, row, run);
    switch (format) { GYRE_BLOCK_FORMATS(GYRE_CASE) }
#undef GYRE_CASE
}

GYRE_INLINE void decode_sub_block(SubBlock& decoded, int format, const StoredSubBlock& stored, u32 run) {
#define GYRE_CASE(number, Format) \
    case number: return Format::decode(decoded, stored, run % Format::SUB_BLOCKS);
    switch (format) { GYRE_BLOCK_FORMATS(GYRE_CASE) }
#undef GYRE_CASE
}
