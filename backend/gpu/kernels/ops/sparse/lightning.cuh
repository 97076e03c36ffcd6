// What the kernels of the lightning indexer share.
//
// A warp keeps a tile of keys in registers, and scores it for a group of tokens. Four neighbouring lanes, a quad, each
// hold a part of 32 values of the same rows. Keys and queries are parted alike, so the order within a row is free.
#pragma once
#include "formats/dispatch.cuh"
#include "formats/floats.cuh"

constexpr int THREADS = 128;
constexpr int QUAD = 4;
constexpr int PART = SUB_BLOCK;
constexpr int PART_VECTORS = PART / 4;

struct LightningTensor {
    const u8* data;
    // In bytes: for the heads of the queries; for the keys, or the tokens of any other; and for the sequences.
    i64 strides[3];
    RowFormat values;

    GYRE_INLINE const u8* row(int index, int sequence) const { return data + index * strides[1] + sequence * strides[2]; }
};

struct LightningProblem {
    LightningTensor queries, keys, weights, mask;
    float* results;
    // Values from one sequence's results to the next.
    i64 result_stride;
    int width, heads, key_count, tokens, sequences, mask_sequences;
    int key_tiles, groups, group_tokens;

    // Where vector `i` of this lane's part is in its row. A part is one block of a block format. Those of floats take
    // turns of eight values, so that a quad's loads are contiguous.
    GYRE_INLINE int vector(int i) const {
        const int part = threadIdx.x % QUAD;
        return keys.values.has_blocks() ? PART_VECTORS * part + i : (i / 2 * QUAD + part) * 2 + i % 2;
    }

    // This lane's part of a row of floats. The values past its end are zero.
    GYRE_INLINE void load_floats(float (&part)[PART], const RowFormat& values, const u8* row) const {
        uint4 bits[PART_VECTORS];
        if (values.format == FORMAT_F32 && values.has_vec4 && width % 4 == 0) {
#pragma unroll
            for (int i = 0; i < PART_VECTORS; ++i) bits[i] = 4 * vector(i) < width ? load_vec4(FORMAT_F32, row, vector(i)) : make_uint4(0, 0, 0, 0);
        } else {
#pragma unroll
            for (int i = 0; i < PART_VECTORS; ++i) bits[i] = widen_vec4(values.format, values.vec4(row, vector(i), width));
        }
#pragma unroll
        for (int i = 0; i < PART_VECTORS; ++i) {
            part[4 * i] = __uint_as_float(bits[i].x), part[4 * i + 1] = __uint_as_float(bits[i].y);
            part[4 * i + 2] = __uint_as_float(bits[i].z), part[4 * i + 3] = __uint_as_float(bits[i].w);
        }
    }

    GYRE_INLINE void load_query(float (&part)[PART], int head, int token, int sequence) const {
        load_floats(part, {FORMAT_F32, queries.values.has_vec4}, queries.row(token, sequence) + head * queries.strides[0]);
    }

    // This lane's part of a key in blocks. Decoding comes apart, so that the loads of several keys are in flight together.
    GYRE_INLINE void load_key_block(StoredSubBlock& stored, const u8* row) const {
        if (threadIdx.x % QUAD * PART >= width) return;
#define GYRE_CASE(Format) \
    case FORMAT_##Format: return load_row_sub_block<Format>(stored, row, threadIdx.x % QUAD);
        switch (keys.values.format) { GYRE_CACHE_FORMATS(GYRE_CASE) }
#undef GYRE_CASE
    }

    // A block of zeros gives zeros.
    GYRE_INLINE void decode_key_block(float (&part)[PART], const StoredSubBlock& stored) const {
        SubBlock decoded{};
#define GYRE_CASE(Format) \
    case FORMAT_##Format: Format::decode(decoded, stored, 0); break;
        switch (keys.values.format) { GYRE_CACHE_FORMATS(GYRE_CASE) }
#undef GYRE_CASE
#pragma unroll
        for (int i = 0; i < PART; ++i) part[i] = decoded.value(decoded.quants[i / 4], i % 4, false);
    }
};

// A warp's share. Each lane ends up with the scores of `LaneKeys` neighbouring keys.
template <int LaneKeys>
struct LightningTask {
    int lane_key, first_token, end_token, sequence;

    GYRE_INLINE explicit LightningTask(const LightningProblem& p) {
        const u32 warp = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP, group = warp / p.key_tiles;
        lane_key = (warp % p.key_tiles * WARP + threadIdx.x % WARP) * LaneKeys;
        first_token = group % p.groups * p.group_tokens, end_token = min(first_token + p.group_tokens, p.tokens);
        sequence = group / p.groups;
    }

    // The row of the quad's key `i`. Keys past the end repeat the last.
    GYRE_INLINE const u8* key_row(const LightningProblem& p, int i) const {
        return p.keys.row(min(lane_key - int(threadIdx.x % QUAD) * LaneKeys + i, p.key_count - 1), sequence);
    }

    // `score(token, sums)` adds this lane's terms for each key of its quad. It is called for the tokens that see a key
    // of the warp, in order.
    template <class Score>
    GYRE_INLINE void run(const LightningProblem& p, Score score) const {
        constexpr u16 HIDDEN = 0xfc00;
        const u8* const masks = p.mask.row(0, sequence % p.mask_sequences);
        u16 next[LaneKeys];
        const auto fetch_mask = [&](int token) {
            const u16* const row = reinterpret_cast<const u16*>(masks + min(token, end_token - 1) * p.mask.strides[1]);
#pragma unroll
            for (int i = 0; i < LaneKeys; ++i) next[i] = lane_key + i < p.key_count ? row[lane_key + i] : HIDDEN;
        };
        fetch_mask(first_token);
#pragma unroll 1
        for (int token = first_token; token < end_token; ++token) {
            u16 mask[LaneKeys];
            u32 sees_any = 0;
#pragma unroll
            for (int i = 0; i < LaneKeys; ++i) mask[i] = next[i], sees_any |= mask[i] != HIDDEN;
            fetch_mask(token + 1);
            float sums[QUAD * LaneKeys] = {};
            if (warp_max(sees_any)) score(token, sums);
            float* const results = p.results + sequence * p.result_stride + i64(token) * p.key_count + lane_key;
#pragma unroll
            for (int i = 0; i < LaneKeys; ++i) {
                const float sum = total(sums, i);
                if (lane_key + i < p.key_count) results[i] = half_to_float(mask[i]) + (mask[i] == HIDDEN ? 0.0f : sum);
            }
        }
    }

    // The sum over the quad of the terms for this lane's key `i`.
    static GYRE_INLINE float total(const float (&terms)[QUAD * LaneKeys], int i) {
        const auto exchange = [](float lower, float upper, int bit) {
            const bool is_upper = threadIdx.x & bit;
            return (is_upper ? upper : lower) + shuffle_xor(is_upper ? lower : upper, bit);
        };
        const float even = exchange(terms[i], terms[2 * LaneKeys + i], 2);
        const float odd = exchange(terms[LaneKeys + i], terms[3 * LaneKeys + i], 2);
        return exchange(even, odd, 1);
    }
};

// Eight heads of one token's queries in F16, as the B fragments of an MMA atom.
constexpr int PACKED_HEADS = WARP / QUAD;

struct PackedHeads {
    uint4 fragments[PART / 8][WARP];
    float weights[PACKED_HEADS];
};
