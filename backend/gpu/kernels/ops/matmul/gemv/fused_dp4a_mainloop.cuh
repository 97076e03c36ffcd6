// The mainloops of `gemv_fused_dp4a`: a lane's share of a pair of rows of weights, times one K tile of activations. Each
// comes with the form in which it wants those activations.
#pragma once
#include "formats/floats.cuh"
#include "ops/matmul/dp4a_params.cuh"
#include "ops/matmul/gemv/fused_dp4a_params.cuh"

#if FLOAT16_WEIGHTS

// The activations stay F32. Each eight are split between the two halves of their row, so that adjacent lanes read
// adjacent vectors.
GYRE_INLINE void store_acts(const FusedDp4aParams& p, int row, const Vector& values, u32 vector, bool exists) {
    uint4* const to = reinterpret_cast<uint4*>(p.shared_acts(row) + vector % 2 * (p.act_pitch / 2)) + vector / 4 * 4 + vector / 2 % 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float(&four)[4] = values.halves[half];
        if (exists) to[2 * half] = make_uint4(__float_as_uint(four[0]), __float_as_uint(four[1]), __float_as_uint(four[2]), __float_as_uint(four[3]));
    }
}

template <int Format>
struct Float16Weights {
    static GYRE_INLINE void multiply(float (&acc)[ROWS][PAIR], const FusedDp4aParams& p, const u8* const (&rows)[PAIR], KTile k_tile, u32 lane) {
        constexpr int IN_FLIGHT = 4;
        const u32 vectors = k_tile.count * ACT_BLOCK_VECTORS;
#pragma unroll 1
        for (u32 start = lane; start < vectors; start += IN_FLIGHT * p.pair_lanes()) {
            uint4 stored[IN_FLIGHT][PAIR];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT * PAIR; ++i) {
                const u32 vector = k_tile.first * ACT_BLOCK_VECTORS + min(start + i / PAIR * p.pair_lanes(), vectors - 1);
                stored[i / PAIR][i % PAIR] = load_once(rows[i % PAIR] + vector * u32(sizeof(uint4)));
            }
            pin_order();
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) {
                const u32 vector = start + i * p.pair_lanes();
#pragma unroll
                for (int r = 0; r < ROWS; ++r) {
                    if (!p.has_row(r)) continue;
                    const auto acts = [&](int half) { return reinterpret_cast<const uint4*>(p.shared_acts(r) + half * (p.act_pitch / 2))[min(vector, vectors - 1)]; };
                    const uint4 low = acts(0), high = acts(1);
#pragma unroll
                    for (int c = 0; c < PAIR; ++c) {
                        const uint4& pairs = stored[i][c];
                        const float total = dot16(high, widen_vec4(Format, make_uint4(pairs.z, pairs.w, 0, 0)), dot16(low, widen_vec4(Format, pairs), acc[r][c]));
                        acc[r][c] = vector < vectors ? total : acc[r][c];
                        pin_register(acc[r][c]);
                    }
                }
            }
        }
    }
};

#else

// The whole warp must call.
GYRE_INLINE void store_acts(const FusedDp4aParams& p, int row, const Vector& values, u32 vector, bool exists) {
    values.store(p.shared_acts(row) + vector / ACT_BLOCK_VECTORS * ACT_BLOCK_BYTES, vector, exists, false, false, 1.0f);
}

// A lane takes the two sub-blocks of an activation block, which in most formats share loads. Activation blocks are an odd
// number of vectors long, so adjacent lanes read different banks.
template <class Format>
struct BlockWeights {
    static GYRE_INLINE void multiply(float (&acc)[ROWS][PAIR], const FusedDp4aParams& p, const u8* const (&rows)[PAIR], KTile k_tile, u32 lane) {
        // Counting by fours shows the compiler that a lane keeps its place within a block of 256.
#pragma unroll 1
        for (u32 four = lane / 4; 4 * four + lane % 4 < k_tile.count; four += p.pair_lanes() / 4) {
            const u32 first_sub_block = 8 * (k_tile.first / 4 + four), place = lane % 4 * 2;
            StoredSubBlock stored[2][PAIR];
#pragma unroll
            for (int i = 0; i < 2 * PAIR; ++i) load_row_sub_block<Format>(stored[i % 2][i / 2], rows[i / 2], first_sub_block | place | i % 2);
            pin_order();
#pragma unroll
            for (int second = 0; second < 2; ++second) {
                SubBlock weights[PAIR];
#pragma unroll
                for (int c = 0; c < PAIR; ++c) Format::decode(weights[c], stored[second][c], (place | second) % Format::SUB_BLOCKS);
#pragma unroll
                for (int r = 0; r < ROWS; ++r) {
                    if (!p.has_row(r)) continue;
                    const u8* const act_block = p.shared_acts(r) + (4 * four + lane % 4) * ACT_BLOCK_BYTES;
                    const uint4* const source = reinterpret_cast<const uint4*>(act_block) + 2 * second;
                    const uint4 quants[2] = {source[0], source[1]};
                    const SubBlockTerms terms = reinterpret_cast<const SubBlockTerms*>(act_block + ACT_VALUE_BYTES)[second];
#pragma unroll
                    for (int c = 0; c < PAIR; ++c) {
                        acc[r][c] = add_sub_block<Format::FEATURES>(acc[r][c], weights[c], quants, terms);
                        pin_register(acc[r][c]);
                    }
                }
            }
        }
    }
};

#endif
