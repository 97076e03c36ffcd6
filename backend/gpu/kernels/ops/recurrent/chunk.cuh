// The chunked form of the delta rule and of Mamba-2, and what `chunk_solve_mma` hands to `chunk_scan_mma`.
//
// Let Q, K and V hold a chunk's tokens as rows, S be the state before it, and D[i, j] be the product of the decays
// of the tokens after j, up to i. Row i of E is D[i, -1], and row j of F is D[last, j]. Then:
//
//     U  = T (V - (E K) S)        T = (I + L)^-1 diag(β), where L is the strictly lower part of diag(β) (K K' ∘ D)
//     O  = (E Q) S + P U          P is the lower part of Q K' ∘ D
//     S <- D[last, -1] S + (F K)' U
//
// Mamba-2 has U = V, with its Δ in P and F. Decays are only ever multiplied, never divided, so nothing overflows.
//
// An F32 operand is split into a BF16 value and a BF16 remainder. Three MMAs then give 16 bits of the product, over
// the whole range of F32.
#pragma once
#include "arch/mma.cuh"
#include "ops/recurrent/problem.cuh"

using Atom = Mma<Float16<true>>;
// Narrower keys are padded with zeros.
constexpr int CHUNK = 16, KEY_WIDTH = 128, KEY_VECTORS = KEY_WIDTH / 8;
static_assert(Atom::M == CHUNK && Atom::K == CHUNK && Atom::N * Atom::B_ATOMS == CHUNK, "a chunk is one step of the atom");
static_assert(Atom::ADJACENT_COLUMNS % 2 == 0, "accumulators are packed in pairs");

enum Part { HIGH, LOW };

// A row of vectors for each token, swizzled so that eight rows cover all the banks.
template <int Vectors>
struct ChunkTile {
    uint4 vectors[CHUNK * Vectors];

    GYRE_INLINE uint4* at(int token, int vector) { return vectors + token * Vectors + (vector ^ token % 8); }
};

// AMD's atoms would transpose value by value, so the solve does that once for all of the scan's warps.
constexpr bool STORES_TRANSPOSE = GYRE_HIP;

// Of a key head. With CHANNEL_DECAY it is of a head, and holds E Q, E K and F K in place of Q and K.
enum { QUERIES, KEYS, UPDATE_KEYS = CHANNEL_DECAY || STORES_TRANSPOSE ? 2 : KEYS };
struct KeyTiles {
    ChunkTile<KEY_VECTORS> parts[UPDATE_KEYS + 1][2];

    // With STORES_TRANSPOSE, a vector of the update's keys holds eight tokens of one channel.
    GYRE_INLINE uint4* transposed(int part, int channel, int vector) { return parts[UPDATE_KEYS][part].vectors + vector * KEY_WIDTH + channel; }
};

struct HeadTile {
    // Each row has both parts of T, and then of P.
    ChunkTile<8> matrices;
    // E and then F. With CHANNEL_DECAY, the whole chunk's decay of each channel.
    float decays[CHANNEL_DECAY ? KEY_WIDTH : 2 * CHUNK];

    static constexpr int SOLVE = 0, SCORES = 4;
};

// A sequence's chunks follow each other, for each of `groups` heads or key heads.
GYRE_INLINE i64 tile_index(const RecurrenceParams& p, int groups, int group, int sequence, int chunk) {
    return (i64(sequence) * groups + group) * divide_up(p.end_token - p.first_token, CHUNK) + chunk;
}

GYRE_INLINE void split_pair(float even, float odd, u32& high, u32& low) {
#if GYRE_HIP
    // No instruction converts to BF16, so each part gets half a unit in its last place and is truncated. The remainder gets
    // that in floating point, which keeps every NaN.
    const auto rounded = [](float value) { return (__float_as_uint(value) + 0x8000) & 0xffff0000u; };
    const auto remainder = [&](float value) {
        const float rest = value - __uint_as_float(rounded(value));
        return __float_as_uint(fmaf(__uint_as_float(__float_as_uint(rest) & 0xff800000u), 0x1p-8f, rest));
    };
    high = __byte_perm(rounded(even), rounded(odd), 0x7632);
    low = __byte_perm(remainder(even), remainder(odd), 0x7632);
#else
    high = pack_pair<true>(even, odd);
    low = pack_pair<true>(even - __uint_as_float(high << 16), odd - __uint_as_float(high & 0xffff0000u));
#endif
}

// A lane's accumulators of a square tile, and the two parts of such a tile as an operand.
constexpr int SQUARE_ACCS = Atom::B_ATOMS * Atom::ACCS;
using SplitOperand = u32[2][Atom::A_WORDS];

// The small terms go into `low`, which may be `high`.
GYRE_INLINE void multiply_split(float* high, float* low, const SplitOperand& a, const SplitOperand& b) {
#pragma unroll
    for (int term = 0; term < 3; ++term) {
#pragma unroll
        for (int atom = 0; atom < Atom::B_ATOMS; ++atom) {
            Atom::multiply((term == 1 ? high : low) + atom * Atom::ACCS, a[term == 0], b[term == 2] + atom * Atom::B_WORDS);
        }
    }
}
