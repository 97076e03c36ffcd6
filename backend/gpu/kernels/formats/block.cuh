// What a GGUF block format is made of. Each format is a struct in a file of its own, with two functions: `load` fetches
// one sub-block of 32 values, counted within the block, and `decode` unpacks what was loaded. The two are separate so
// that a kernel can have many loads in flight. They serve every matmul and `get_rows`.
//
// A format may add faster readers for tensor cores, by specializing the templates at the end.
#pragma once
#include "arch/lookup.cuh"
#include "formats/elements.cuh"

constexpr int SUB_BLOCK = 32;
constexpr int SUB_BLOCK_WORDS = SUB_BLOCK / 4;

// A sub-block as it is stored. The words that a format leaves alone cost no registers.
struct StoredSubBlock {
    u32 head[4];
    u32 low[SUB_BLOCK_WORDS + 1];
    u32 high[SUB_BLOCK_WORDS + 1];
    // How far past a multiple of four bytes the block starts.
    u32 misalignment;

    // For blocks that are not aligned to words. It loads the words that cover the bytes from `skipped` words after
    // `from`, and so up to three bytes on either side of a tensor. Allocations are whole words.
    template <int Words>
    GYRE_INLINE void cover(u32* words, const u8* from, u32 skipped = 0) {
        misalignment = u32(reinterpret_cast<unsigned long long>(from)) % 4;
#pragma unroll
        for (int i = 0; i < Words; ++i) words[i] = reinterpret_cast<const u32*>(from - misalignment)[skipped + u64(i)];
    }

    // The four bytes from `byte` of what `cover` loaded. `byte % 4 + misalignment` is at most 4.
    GYRE_INLINE u32 covered(const u32* words, int byte) const {
#if GYRE_HIP
        return amdgcn::select_bytes(words[byte / 4], words[byte / 4 + 1], 0x03020100u + 0x01010101u * (byte % 4) + __byte_perm(misalignment, 0, 0));
#else
        return pick_bytes(words[byte / 4], words[byte / 4 + 1], 0x3210 + 0x1111 * (byte % 4 + misalignment));
#endif
    }
};

// Bit j of `bits` becomes bit `place` of byte j.
GYRE_INLINE u32 bits_to_bytes(u32 bits, int place = 0) { return (bits & 15) * (0x00204081u << place) & 0x01010101u << place; }

// Value i is `scales[i / 16] * (quant i - zero_point) + offsets[i / 16]`, and each quant is a byte.
struct SubBlock {
    u32 quants[SUB_BLOCK_WORDS];
    int zero_point = 0;
    // A caller that wants unsigned quants sets this to 0x80808080 before decoding. A format whose signed quants come from
    // a table then flips those bits there, where it is free.
    u32 flips = 0;
    // Their `element` if they are FP8, which no integer kernel takes.
    u32 fp8_type = 0;
    float scales[2];
    // Adding -0 changes no bit.
    float offsets[2] = {-0.0f, -0.0f};

    GYRE_INLINE uint4 half(int which) const { return make_uint4(quants[4 * which], quants[4 * which + 1], quants[4 * which + 2], quants[4 * which + 3]); }
    // The value of a byte of `four` quants, which lie in the half `which`.
    GYRE_INLINE float value(u32 four, int byte, bool which) const {
        if (fp8_type) return element::upcast_fp8(fp8_type, u8(four >> 8 * byte));
        return (which ? scales[1] : scales[0]) * float(i8(four >> 8 * byte) - zero_point) + (which ? offsets[1] : offsets[0]);
    }
    // A word of quants, less the zero point. Setting each byte's top bit first keeps a borrow from crossing bytes.
    GYRE_INLINE u32 signed_quants(int word, bool has_zero_point) const {
        const u32 tops = has_zero_point ? 0x80808080u : 0;
        return (quants[word] + (tops - zero_point * 0x01010101u)) ^ tops;
    }
    GYRE_INLINE void set_scale(float scale) { scales[0] = scales[1] = scale; }
    GYRE_INLINE void set_offset(float offset) { offsets[0] = offsets[1] = offset; }

    // Word `i` of 16 bytes, of which byte j has quant j low and quant j + 16 high.
    GYRE_INLINE void set_nibbles(int i, u32 word) {
        quants[i] = word & 0x0f0f0f0fu;
        quants[i + 4] = word >> 4 & 0x0f0f0f0fu;
    }

    // The same, where a nibble picks one of the 16 bytes of `table`, and the high ones come `Apart` words later.
    template <int Apart = 4>
    GYRE_INLINE void look_up_nibbles(int i, u32 word, const uint4& signed_table) {
        const uint4 table = make_uint4(per_lane(signed_table.x ^ flips), signed_table.y ^ flips, per_lane(signed_table.z ^ flips), signed_table.w ^ flips);
#if GYRE_HIP
        // Its selectors are bytes, so the low nibbles and the high ones come out apart.
        const auto look_up = [&](u32 nibbles) {
            const u32 places = nibbles & 0x07070707u, sides = mask_and_merge(nibbles >> 1, 0x04040404u, 0x03020100u);
            return amdgcn::select_bytes(amdgcn::select_bytes(table.x, table.y, places), amdgcn::select_bytes(table.z, table.w, places), sides);
        };
        quants[i] = look_up(word);
        quants[i + Apart] = look_up(word >> 4);
#else
        const u32 places = word & 0x77777777u, sides = mask_and_merge(word >> 1, 0x44444444u, 0x32103210u);
        const auto look_up = [&](int shift) {
            return pick_bytes(pick_bytes(table.x, table.y, places >> shift), pick_bytes(table.z, table.w, places >> shift), sides >> shift);
        };
        const u32 first = look_up(0), second = look_up(16);
        quants[i] = __byte_perm(first, second, 0x6420);
        quants[i + Apart] = __byte_perm(first, second, 0x7531);
#endif
    }

    // Bit j of `bits` is the fifth bit of quant j.
    GYRE_INLINE void add_fifth_bits(u32 bits) {
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) quants[i] |= bits_to_bytes(bits >> 4 * i, 4);
    }
};

// What a format's sub-blocks have. Signed quants have no zero point. With half scales, each 16 values have their own
// scale and offset. Quants from a table are signed, and their decoder applies `flips`.
enum : u32 { SIGNED_QUANTS = 1, HAS_OFFSETS = 2, HAS_HALF_SCALES = 4, APPLIES_FLIPS = 8, TABLE_QUANTS = SIGNED_QUANTS | APPLIES_FLIPS };

// No quant, less its zero point, exceeds `QuantBound` in magnitude, which is a power of two.
template <int Bytes, int SubBlocks, u32 Features, int QuantBound = 128>
struct Block {
    static constexpr int BYTES = Bytes, SUB_BLOCKS = SubBlocks, QUANT_BOUND = QuantBound;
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
GYRE_INLINE u32 byte_of(u32 word, int byte) { return __byte_perm(word, 0, 0x4440 + byte); }
// `width` bits from `shift` of each byte.
GYRE_INLINE u32 byte_fields(u32 word, int shift, int width) { return word >> shift & ((1u << width) - 1) * 0x01010101u; }

constexpr GYRE_INLINE u32 four_bytes(int a, int b, int c, int d) { return u32(u8(a)) | u32(u8(b)) << 8 | u32(u8(c)) << 16 | u32(u8(d)) << 24; }

// Here `sub_block` counts within the row. Every word is set: where formats set different ones, AMD's compiler merges their
// stores into one with a varying address, which moves the sub-block out of registers.
template <class Format>
GYRE_INLINE void load_row_sub_block(StoredSubBlock& stored, const u8* row, u32 sub_block) {
    StoredSubBlock loaded{};
    Format::load(loaded, row + sub_block / Format::SUB_BLOCKS * Format::BYTES, sub_block % Format::SUB_BLOCKS);
    stored = loaded;
}

// The F16 number 1024 has this high byte, and a quant in its low byte is added to it.
constexpr u32 QUANT_ORIGIN = 0x64006400;

// `super_scale` times byte `byte` of `bytes` less `zero`, with no conversion: 2^15 takes the byte as its last whole bits. It is exact
// for a super-block scale that was an F16, and a `zero` of 0, 32 or 128.
GYRE_INLINE float times_byte(float super_scale, u32 bytes, int byte, float zero = 0.0f) {
    const float raised = __uint_as_float(__byte_perm(bytes, per_lane(0x47000000u), 0x7604 + 16 * byte));
    return fmaf(raised, super_scale, -(32768.0f + zero) * super_scale);
}

// A lane's two sub-blocks of a warp K tile in shared memory, which four lanes share. This serves any format.
template <class Format>
struct SubBlockPair {
    static constexpr u32 FEATURES = Format::FEATURES;
    // From the first sub-block to the second.
    static constexpr int STEP = 1;

    // Counted from the start of a K tile. One that has eight warp K tiles may share out their sub-blocks in any way.
    static GYRE_INLINE u32 first_sub_block(u32 warp_k, u32 lane, bool /*has_eight*/) { return 8 * warp_k + 2 * lane; }

    // The row starts `row` bytes into `stage`, which is aligned.
    static GYRE_INLINE void read(SubBlock (&sub_blocks)[2], const u8* stage, u32 row, u32 first) {
#pragma unroll
        for (int second = 0; second < 2; ++second) {
            // Written so, the compiler sees that both lie in one block if it has several, and shares their loads.
            const u32 sub_block = Format::SUB_BLOCKS == 1 ? 0 : first % Format::SUB_BLOCKS / 2 * 2 + second;
            StoredSubBlock stored{};
            if constexpr (Format::SUB_BLOCKS == 1 && Format::BYTES % 2 == 0) {
                // A pair of these blocks is whole words, so the misalignment is known.
                stored.misalignment = second * Format::BYTES % 4;
                load_words<(Format::BYTES + 3) / 4>(stored.low, stage + (row + first * Format::BYTES) + second * Format::BYTES / 4 * 4);
            } else {
                Format::load(stored, stage + row + (Format::SUB_BLOCKS == 1 ? first + second : first / Format::SUB_BLOCKS) * Format::BYTES, sub_block);
            }
            Format::decode(sub_blocks[second], stored, sub_block);
        }
    }
};

// Of the eight sub-blocks of a warp K tile, this many are read at a time.
constexpr int BATCH_SUB_BLOCKS = 4;

// Of one row, word t of each half of a sub-block, where t counts the four lanes that share the row. A value is
// `scales[half] * quant + offset`, and each quant is a signed byte. No scale has more than 18 bits.
struct SubBlockFragment {
    u32 quants[2];
    float scales[2];
    float offset;
};

// Word t from byte `byte` of `words`, which is even.
GYRE_INLINE u32 word_after(const u32* words, int byte, u32 t) {
    const u32* const first = words + t + byte / 4;
    return byte % 4 == 0 ? first[0] : __byte_perm(first[0], first[1], 0x5432);
}

// For M > 1, where this takes fewer MMAs than a pair, but needs a reader for each format. The warp K tile starts
// `at` bytes into `stage`, which is aligned. Half scales are multiplied by `factor`, a power of two.
template <class Format>
GYRE_INLINE void read_fragments(SubBlockFragment (&sub_blocks)[BATCH_SUB_BLOCKS], const u8* stage, u32 at, int batch, u32 t, float factor = 1.0f);

template <class Format>
constexpr bool HAS_FRAGMENT_READER = false;

// The words of a block that starts at any even byte of a stage.
class UnalignedWords {
    u32 misalignment;
    const u32* words;

public:
    GYRE_INLINE UnalignedWords(const u8* stage, u32 at) : misalignment(at % 4), words(reinterpret_cast<const u32*>(stage + (at - misalignment))) {}

    // So many words `later` than the one at `byte`.
    GYRE_INLINE u32 at(int byte, u32 later) const { return __funnelshift_r((words + later)[byte / 4], (words + later)[byte / 4 + 1], 8 * misalignment); }
};

// A sub-block's offset, as a factor that its row has throughout the warp K tile, times an F16 number. The word has
// that number twice.
struct FactoredOffset {
    float factor;
    u32 pair;
};

// For the formats with one offset in each sub-block. The arguments are those of `read_fragments`, and it reads sub-block
// `t` of the batch. Q4_1 and Q5_1 have the offset in the second half of a block's first word.
template <class Format>
GYRE_INLINE FactoredOffset read_offset(const u8* stage, u32 at, int batch, u32 t) {
    return {1.0f, __byte_perm(*reinterpret_cast<const u32*>(stage + at + (BATCH_SUB_BLOCKS * batch + t) * Format::BYTES), 0, 0x3232)};
}
