// KV tiles on AMD, which has neither `cp.async` nor a transposing load. A tile is prefetched into registers while the one
// before is multiplied, and then deposited in shared memory as 16-bit floats. There a word of V has one column of two keys.
#pragma once
#include "ops/attention/cache_rows.cuh"
#include "ops/attention/mma/amd_tiles.cuh"

static_assert(STAGES == 1, "the registers are the other stage");

// A group's tiles.
struct Pipeline {
    KeyTile keys;
    ValueTile<SHARES_KV ? KEY_HEAD : VALUE_HEAD> values;

    GYRE_INLINE KeyTile& key_tile(const AttentionParams&, u32) { return keys; }
    GYRE_INLINE auto& value_tile(const AttentionParams&, u32) { return values; }
};

// A thread's part of a tile of the keys or of the values, or of one that is both.
template <int Width, bool IsKeys, bool IsValues>
class Prefetched {
    // An item of 16-bit floats is the same vector of two adjacent keys. One of a quantized cache is a block.
    static constexpr u32 PAIRS = WARP_KEYS / 2, PAIR_ITEMS = PAIRS * Width / 8, BLOCK_ITEMS = WARP_KEYS * Width / SUB_BLOCK;
    static constexpr int PAIR_ROUNDS = (PAIR_ITEMS + GROUP - 1) / GROUP, BLOCK_ROUNDS = ANY_TYPES ? (BLOCK_ITEMS + GROUP - 1) / GROUP : 0;
    static_assert(GROUP % WARP_KEYS == 0, "a thread's blocks are of its own key");

    // What lies past a row's end is never loaded, and stays zero. Every format decodes that as zeros.
    u32 held[2 * PAIR_ROUNDS > 3 * BLOCK_ROUNDS ? 2 * PAIR_ROUNDS : 3 * BLOCK_ROUNDS][4] = {};

    static GYRE_INLINE uint4 vector_at(const u32* words) { return make_uint4(words[0], words[1], words[2], words[3]); }

    // For a negative row it is row 0, which the kernel must mask.
    static GYRE_INLINE const u8* row_at(const AttentionTensor& cache, const u8* head, int row) { return in_global(head) + u64(u32(max(row, 0))) * u32(cache.strides[0]); }

    // A thread's item in the first round. If some threads are idle, the values go to other warps than the keys. There are registers
    // for the addresses that follow from it only if a thread has one item of F16.
    static GYRE_INLINE u32 first_item() { return ((ANY_TYPES || PAIR_ROUNDS > 1 ? late_thread() : threadIdx.x) + (IsKeys ? 0 : GROUP_WARPS / 2 * LANES)) % GROUP; }
    // Eight lanes load 128 adjacent bytes.
    static GYRE_INLINE u32 pair_of(u32 first, int round) { return first / 8 % PAIRS + round * GROUP / 8 % PAIRS; }
    static GYRE_INLINE u32 vector_of(u32 first, int round) { return first % 8 + 8 * (first / 8 / PAIRS + round * GROUP / 8 / PAIRS); }

    // Three loads cover a block of any format, which is 5 to 9 words: its first four, four from this word on, and its last.
    static constexpr GYRE_INLINE u32 middle_word(u32 words) { return words < 8 ? words - 4 : 4; }

    GYRE_INLINE void fetch_blocks(const AttentionTensor& cache, const u8* row) {
        const u32 blocks = cache.width / SUB_BLOCK, bytes = cache.row_bytes / blocks, words = (bytes + 3) / 4, first_block = first_item() / WARP_KEYS;
#pragma unroll
        for (int round = 0; round < BLOCK_ROUNDS; ++round) {
            const u32 block = first_block + round * GROUP / WARP_KEYS;
            if (block >= blocks) continue;
            const u8* const from = row + block * bytes - misalignment_of(row + block * bytes) % 4;
            load_words<4>(held[3 * round], from);
            load_words<4>(held[3 * round + 1], from + 4 * middle_word(words));
            load_words<1>(held[3 * round + 2], from + 4 * (words - 1));
        }
    }

    template <class Format>
    GYRE_INLINE void deposit_blocks(const u8* row, Pipeline& tiles) const {
        constexpr u32 WORDS = (Format::BYTES + 3) / 4;
        static_assert(WORDS >= 5 && WORDS <= 9 && Format::BYTES % 2 == 0, "a block starts at an even byte of its words");
        const u32 thread = first_item(), key = thread % WARP_KEYS;
#pragma unroll
        for (int round = 0; round < BLOCK_ROUNDS; ++round) {
            if ((round + 1) * GROUP > BLOCK_ITEMS && wave_uniform(thread / LANES) * LANES + round * GROUP >= BLOCK_ITEMS) break;
            const u32 block = thread / WARP_KEYS + round * GROUP / WARP_KEYS;
            StoredSubBlock stored{};
            set_words(stored.low + middle_word(WORDS), vector_at(held[3 * round + 1]));
            set_words(stored.low, vector_at(held[3 * round]));
            stored.low[WORDS - 1] = held[3 * round + 2][0];
            stored.misalignment = Format::BYTES % 4 == 0 ? 0 : misalignment_of(row + block * Format::BYTES) % 4;
            u32 pairs[SUB_BLOCK / 2];
            dequantize_block<Format>(pairs, stored);
            const bool has_block = BLOCK_ITEMS % LANES == 0 || block < Width / SUB_BLOCK;
#pragma unroll
            for (int v = 0; IsKeys && has_block && v < 4; ++v) tiles.keys.row(key)[4 * block + v] = vector_at(pairs + 4 * v);
            if constexpr (IsValues) {
                // The lane of an even key takes the even columns of both.
#pragma unroll
                for (u32& word : pairs) word = __byte_perm(word, amdgcn::swap_lanes<1>(word), key % 2 ? 0x3276 : 0x5410);
                u32* const first = tiles.values.word(key / 2, SUB_BLOCK * block + key % 2);
#pragma unroll
                for (int i = 0; has_block && i < SUB_BLOCK / 2; ++i) first[tiles.values.column_offset(2 * i)] = pairs[i];
            }
        }
    }

    GYRE_INLINE void fetch_floats(const AttentionTensor& cache, const u8* head, int own_row) {
        // After these rounds, a thread is back at its first keys.
        constexpr int KEY_ROUNDS = (8 * PAIRS + GROUP - 1) / GROUP;
        const u32 item = first_item();
        const uint4* rows[KEY_ROUNDS][2];
#pragma unroll
        for (int i = 0; i < 2 * KEY_ROUNDS; ++i) rows[i / 2][i % 2] = reinterpret_cast<const uint4*>(row_at(cache, head, shuffle(own_row, 2 * pair_of(item, i / 2) + i % 2)));
#pragma unroll
        for (int round = 0; round < PAIR_ROUNDS; ++round) {
            if (vector_of(item, round) >= u32(cache.width) / 8) continue;
#pragma unroll
            for (int i = 0; i < 2; ++i) set_words(held[2 * round + i], rows[round % KEY_ROUNDS][i][vector_of(item, round)]);
        }
    }

    GYRE_INLINE void deposit_floats(Pipeline& tiles) const {
        const u32 item = first_item();
#pragma unroll
        for (int round = 0; round < PAIR_ROUNDS; ++round) {
            if ((round + 1) * GROUP > PAIR_ITEMS && item + round * GROUP >= PAIR_ITEMS) break;
            const u32 pair = pair_of(item, round), vector = vector_of(item, round);
            const u32 *const even = held[2 * round], *const odd = held[2 * round + 1];
            if constexpr (IsKeys) tiles.keys.row(2 * pair)[vector] = vector_at(even), tiles.keys.row(2 * pair + 1)[vector] = vector_at(odd);
            if constexpr (IsValues) {
                u32* const first = tiles.values.word(pair, 8 * vector);
#pragma unroll
                for (int c = 0; c < 8; ++c) first[tiles.values.column_offset(c)] = __byte_perm(even[c / 2], odd[c / 2], c % 2 ? 0x7632 : 0x5410);
            }
        }
    }

public:
    // `own_row` is the cache row of key `lane % WARP_KEYS`, or negative.
    GYRE_INLINE void fetch(const AttentionTensor& cache, const u8* head, int own_row) {
        const bool has_blocks = ANY_TYPES && is_quantized(cache);
        if (has_blocks) fetch_blocks(cache, row_at(cache, head, own_row));
        GYRE_ELSE(has_blocks) fetch_floats(cache, head, own_row);
    }

    GYRE_INLINE void deposit(const AttentionTensor& cache, const u8* head, int own_row, Pipeline& tiles) const {
        if (!ANY_TYPES || !is_quantized(cache)) return deposit_floats(tiles);
#define GYRE_CASE(Format) \
    case FORMAT_##Format: return deposit_blocks<Format>(row_at(cache, head, own_row), tiles);
        switch (cache.values.format) { GYRE_CACHE_FORMATS(GYRE_CASE) GYRE_CASE(F8_E4M3) }
#undef GYRE_CASE
    }
};

// The way of one KV head into a pipeline, with the members of NVIDIA's.
struct KvSource {
    const u8* keys;
    const u8* values;
    Prefetched<KEY_HEAD, true, SHARES_KV> next_keys;
    Prefetched<VALUE_HEAD, false, true> next_values;

    // After the last tile it loads row 0, which costs less than a branch.
    GYRE_INLINE void fetch(const AttentionParams& p, Pipeline&, const KvTile& kv_tile, u32) {
        next_keys.fetch(p.keys, keys, kv_tile.own_row);
        if (!SHARES_KV) next_values.fetch(p.values, values, kv_tile.own_row);
    }

    GYRE_INLINE void prepare(const AttentionParams& p, Pipeline& pipeline, const KvTile& kv_tile, u32) const {
        next_keys.deposit(p.keys, keys, kv_tile.own_row, pipeline);
        if (!SHARES_KV) next_values.deposit(p.values, values, kv_tile.own_row, pipeline);
        sync_group();
    }
};
