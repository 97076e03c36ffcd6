// The layouts of a KV tile in AMD's shared memory, which suit their readers and spread them over the banks.
#pragma once
#include "ops/attention/mma/tiling.cuh"

#if GYRE_MMA

// A lane's fragment of V is loaded in pieces of this many words.
constexpr int PIECE_WORDS = Mma<Float16<false>>::B_WORDS < 4 ? Mma<Float16<false>>::B_WORDS : 4;

// Whether the lanes take the halves of an atom's rows of B in turn.
GYRE_INLINE bool alternates_rows() { return Mma<Float16<false>>::b_row(1) != 1; }

// Rows of B are stored in the order of the lanes that load them.
GYRE_INLINE u32 place_in_atom(u32 row) { return alternates_rows() ? row / 16 * 16 + row % 8 * 2 + row / 8 % 2 : row; }

// V transposed. A piece has one column of adjacent keys. With two spare pieces for every 16, the lanes that deposit the same
// column of eight vectors have different banks.
template <int Width>
struct alignas(16) ValueTile {
    static constexpr int PITCH = PIECE_WORDS == 4 ? Width / 8 * 9 + 2 : Width / 8 * 9 | 8;
    u32 words[WARP_KEYS / 2 / PIECE_WORDS][PITCH * PIECE_WORDS];

    // In words. The offsets of two columns that share no bit add up.
    static GYRE_INLINE u32 column_offset(u32 column) {
        return (column / 16 * 18 + (alternates_rows() ? place_in_atom(column % 16) : column % 16 + column / 8 % 2)) * PIECE_WORDS;
    }

    GYRE_INLINE u32* word(u32 pair, u32 column) { return words[pair / PIECE_WORDS] + column_offset(column) + pair % PIECE_WORDS; }
};

#else

GYRE_INLINE u32 place_in_atom(u32 row) { return row; }

// A row for each pair of keys. Eight lanes read a vector each of eight rows, and with two spare vectors they cover the banks.
template <int Width>
struct alignas(16) ValueTile {
    u32 words[WARP_KEYS / 2][Width + 8];

    static GYRE_INLINE u32 column_offset(u32 column) { return column; }
    GYRE_INLINE u32* word(u32 pair, u32 column) { return words[pair] + column; }
};

#endif

// The odd pitch spreads rows over the banks.
struct KeyTile {
    uint4 rows[WARP_KEYS][KEY_HEAD / 8 + 1];

    GYRE_INLINE uint4* row(u32 key) { return rows[place_in_atom(key)]; }
};
