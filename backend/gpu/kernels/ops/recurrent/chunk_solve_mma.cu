// The part of a chunked recurrence that needs no state, and so runs for all chunks at once. It normalizes and splits
// the queries and keys, and makes each head's T, P and decays (see chunk.cuh).
//
// A CTA takes one chunk of one key head, with up to CHUNK of the heads that read it. With CHANNEL_DECAY it takes one
// head. A thread first holds eight channels of one token, and then one column of one head's matrices.
#include "ops/recurrent/chunk.cuh"

constexpr int THREADS = CHUNK * KEY_VECTORS;
static_assert(KEY_VECTORS == CHUNK, "a thread's second index is both a vector of channels and a token");

struct Channels {
    float values[8];

    static GYRE_INLINE Channels of(float4 a, float4 b) { return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}}; }

    GYRE_INLINE float dot(const Channels& other) const {
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < 8; ++i) sum = fmaf(values[i], other.values[i], sum);
        return sum;
    }

    template <class Factor>
    GYRE_INLINE void scale(Factor factor) {
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] *= factor(i);
    }

    GYRE_INLINE void store_split(ChunkTile<KEY_VECTORS> (&parts)[2], int token, int vector) const {
        u32 high[4], low[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) split_pair(values[2 * i], values[2 * i + 1], high[i], low[i]);
        *parts[HIGH].at(token, vector) = make_uint4(high[0], high[1], high[2], high[3]);
        *parts[LOW].at(token, vector) = make_uint4(low[0], low[1], low[2], low[3]);
    }
};

// Stores the update's `keys`, which are in shared memory.
GYRE_INLINE void store_transposed(KeyTiles& tiles, ChunkTile<KEY_VECTORS> (&keys)[2]) {
    const int channel = threadIdx.x % KEY_WIDTH, vector = threadIdx.x / KEY_WIDTH;
#pragma unroll
    for (int part = HIGH; part <= LOW; ++part) {
        const auto value = [&](int i) { return u32(reinterpret_cast<const u16*>(keys[part].at(8 * vector + i, channel / 8))[channel % 8]); };
        const auto pair = [&](int i) { return value(i) | value(i + 1) << 16; };
        *tiles.transposed(part, channel, vector) = make_uint4(pair(0), pair(2), pair(4), pair(6));
    }
}

// Q K' and K K', indexed as QUERIES and KEYS. Only their lower parts are used.
using Grams = float[2][CHUNK][CHUNK];

// With one decay for all channels, the products leave it out. They are then plain matmuls, which all heads share.
GYRE_INLINE void multiply_keys(Grams& grams, KeyTiles* tiles, const Channels& query, const Channels& key, int token, int vector) {
    __shared__ __align__(16) ChunkTile<KEY_VECTORS> shared[KEYS + 1][2];
    query.store_split(shared[QUERIES], token, vector);
    key.store_split(shared[KEYS], token, vector);
    if (tiles) query.store_split(tiles->parts[QUERIES], token, vector), key.store_split(tiles->parts[KEYS], token, vector);
    __syncthreads();
    if (STORES_TRANSPOSE && tiles) store_transposed(*tiles, shared[KEYS]);
    const int side = threadIdx.x / Atom::LANES, lane = threadIdx.x % Atom::LANES;
    if (side > (RULE == MAMBA ? QUERIES : KEYS)) return;
    float high[SQUARE_ACCS] = {}, low[SQUARE_ACCS] = {};
#pragma unroll
    for (int step = 0; step < KEY_VECTORS; step += Atom::K_VECTORS) {
        SplitOperand a, b;
#pragma unroll
        for (int part = HIGH; part <= LOW; ++part) {
            Atom::load_a(a[part], lane, [&](int row, int at) { return shared[side][part].at(row, step + at); });
            Atom::load_b(b[part], lane, [&](int row, int at) { return shared[KEYS][part].at(row, step + at); });
        }
        multiply_split(high, low, a, b);
    }
#pragma unroll
    for (int i = 0; i < SQUARE_ACCS; ++i) {
        const int row = Atom::first_row(lane) + Atom::row_offset(Atom::row_of(i));
        grams[side][row][Atom::first_column(lane) + Atom::column_offset(Atom::column_of(i))] = high[i] + low[i];
    }
}

// With a decay for each channel, a thread carries its key through the later tokens, and multiplies it by each of theirs.
GYRE_INLINE void multiply_decayed_keys(Grams& grams, KeyTiles& tiles, HeadTile& head, Channels query, Channels key, const Channels& decay,
                                       int token, int vector) {
    __shared__ __align__(16) float4 rows[3][CHUNK][2][KEY_VECTORS];
    const auto put = [&](int which, const float (&it)[8]) {
        rows[which][token][0][vector] = make_float4(it[0], it[1], it[2], it[3]);
        rows[which][token][1][vector] = make_float4(it[4], it[5], it[6], it[7]);
    };
    const auto get = [&](int which, int row) { return Channels::of(rows[which][row][0][vector], rows[which][row][1][vector]); };
    put(QUERIES, query.values), put(KEYS, key.values), put(2, decay.values);
    __syncthreads();
    Channels carried = key, from_start = decay;
#pragma unroll 4
    for (int row = 0; row < CHUNK; ++row) {
        const Channels row_decay = get(2, row);
        if (row < token) from_start.scale([&](int i) { return row_decay.values[i]; });
        if (row > token) carried.scale([&](int i) { return row_decay.values[i]; });
        constexpr int WARP_TOKENS = Atom::LANES / KEY_VECTORS;
        if (row < token / WARP_TOKENS * WARP_TOKENS) continue;
        // Half of the lanes sum each product.
        const float products[2] = {carried.dot(get(QUERIES, row)), carried.dot(get(KEYS, row))};
        const bool side = vector >= KEY_VECTORS / 2;
        const float sum = lane_sum((side ? products[1] : products[0]) + shuffle_xor(side ? products[0] : products[1], KEY_VECTORS / 2), KEY_VECTORS / 2);
        if (vector % (KEY_VECTORS / 2) == 0) grams[side][row][token] = sum;
    }
    query.scale([&](int i) { return from_start.values[i]; });
    key.scale([&](int i) { return from_start.values[i]; });
    query.store_split(tiles.parts[QUERIES], token, vector);
    key.store_split(tiles.parts[KEYS], token, vector);
    if constexpr (STORES_TRANSPOSE) {
        __shared__ __align__(16) ChunkTile<KEY_VECTORS> update_keys[2];
        carried.store_split(update_keys, token, vector);
        __syncthreads();
        store_transposed(tiles, update_keys);
    } else {
        carried.store_split(tiles.parts[UPDATE_KEYS], token, vector);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        if (token == CHUNK - 1) head.decays[8 * vector + i] = from_start.values[i];
    }
}

// Makes one column of T by forward substitution, and the same column of P.
GYRE_INLINE void solve_column(HeadTile& tile, const Grams& grams, const Gates (&gates)[CHUNK], int column) {
    const auto store = [&](int matrix, int row, float value) {
        u32 parts[2];
        split_pair(value, 0.0f, parts[HIGH], parts[LOW]);
#pragma unroll
        for (int part = HIGH; part <= LOW; ++part) reinterpret_cast<u16*>(tile.matrices.at(row, matrix + 2 * part + column / 8))[column % 8] = u16(parts[part]);
    };
    // The column's earlier rows, each with its decay up to the current one.
    float solved[CHUNK], from_start = 1.0f, to_end = RULE == MAMBA ? gates[column].beta : 1.0f;
#pragma unroll
    for (int row = 0; row < CHUNK; ++row) {
        const float decay = CHANNEL_DECAY ? 1.0f : gates[row].decay;
        from_start *= row <= column ? decay : 1.0f;
        to_end *= row > column ? decay : 1.0f;
        store(HeadTile::SCORES, row, row >= column ? grams[QUERIES][row][column] * to_end : 0.0f);
        if constexpr (RULE == GATED_DELTA) {
            float sum = row == column;
#pragma unroll
            for (int earlier = 0; earlier < row; ++earlier) sum = fmaf(-grams[KEYS][row][earlier], solved[earlier] *= decay, sum);
            store(HeadTile::SOLVE, row, solved[row] = gates[row].beta * sum);
        }
    }
    if constexpr (!CHANNEL_DECAY) tile.decays[column] = from_start, tile.decays[CHUNK + column] = to_end;
}

// The grid is the chunks, by the key heads and their batches of heads, by the sequences.
GYRE_KERNEL(THREADS, 2) gyre_chunk_solve_mma(const RecurrenceParams p) {
    __shared__ __align__(16) Grams grams;
    __shared__ __align__(16) Gates gates[CHUNK][CHUNK];
    begin_kernel();
    const int outer = threadIdx.x / CHUNK, inner = threadIdx.x % CHUNK, chunk = blockIdx.x, sequence = blockIdx.z;
    const int groups = CHANNEL_DECAY ? p.heads : p.key_heads, group = blockIdx.y % groups, member = blockIdx.y / groups * CHUNK + outer;
    const int head = CHANNEL_DECAY ? group : (group + member / p.head_group * p.key_heads) * p.head_group + member % p.head_group;
    const bool has_head = member < p.heads / groups;
    const int first = p.first_token + chunk * CHUNK;

    // A token past the end has no key, no decay and no update.
    const auto load = [&](const TokenRows& rows, int row_head, int row_sequence) {
        if (first + outer >= p.end_token || 8 * inner >= p.key_width) return Channels{};
        const float4* vectors = reinterpret_cast<const float4*>(rows.at(row_head, first + outer, row_sequence)) + 2 * inner;
        return Channels::of(vectors[0], vectors[1]);
    };
    const int key_head = CHANNEL_DECAY ? p.key_head(head) : group;
    Channels query = load(p.queries, key_head, sequence / p.sequence_group), key = load(p.keys, key_head, sequence / p.sequence_group);
    gates[outer][inner] = {1.0f, 0.0f};
    if (has_head && first + inner < p.end_token) {
        const float beta = RULE == GATED_DELTA ? *p.beta.at(head, first + inner, sequence) : 0.0f;
        gates[outer][inner] = HeadGates(p, head)(*p.gate.at(head, first + inner, sequence), beta);
    }
    float query_factor = p.output_scale, key_factor = 1.0f;
    if (p.has_norm) {
        query_factor *= p.norm_factor(lane_sum(query.dot(query), KEY_VECTORS));
        key_factor = p.norm_factor(lane_sum(key.dot(key), KEY_VECTORS));
    }
    if (first + outer < p.end_token) query.scale([&](int) { return query_factor; }), key.scale([&](int) { return key_factor; });

    KeyTiles* key_tiles = reinterpret_cast<KeyTiles*>(p.key_tiles) + tile_index(p, groups, group, sequence, chunk);
    HeadTile* head_tile = reinterpret_cast<HeadTile*>(p.head_tiles) + tile_index(p, p.heads, head, sequence, chunk);
    if constexpr (CHANNEL_DECAY) {
        Channels decay = load(p.gate, head, sequence);
#pragma unroll
        for (int i = 0; i < 8; ++i) decay.values[i] = expf(decay.values[i]);
        multiply_decayed_keys(grams, *key_tiles, *head_tile, query, key, decay, outer, inner);
    } else {
        multiply_keys(grams, blockIdx.y < groups ? key_tiles : nullptr, query, key, outer, inner);
    }
    __syncthreads();
    if (has_head) solve_column(*head_tile, grams, gates[outer], inner);
}
