// Packs a row of F32 activations for the tensor-core GEMMs, through an RMS norm if there is one.
//
// A power of two brings the row's largest magnitude just under 2^15, so that nothing overflows F16 and small values
// keep their bits. It goes into the row's factor, with the norm's.
#pragma once
#include "formats/floats.cuh"
#include "ops/matmul/prologue/packed_rows.cuh"
#include "ops/matmul/prologue/row_stats.cuh"

struct UnpackedRows {
    // Aligned to 16 bytes.
    FlatRows rows;
    // Null without a norm.
    const u8* norm_weights;
    float epsilon;
    int k;
};

constexpr int K_TILE_VECTORS = K_SUBTILES * SUBTILE_VECTORS;

// Two neighbouring threads make vectors 2i and 2i + 1. Each loads the values of two lanes, and they trade halves.
struct VectorValues {
    float values[2][4];

    GYRE_INLINE void load(const u8* row, int k, int first) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int at = first + i * (K_TILE / 4);
            unpack_floats(values[i], at < k ? *reinterpret_cast<const uint4*>(row + 4 * at) : make_uint4(0, 0, 0, 0));
        }
    }

    GYRE_INLINE uint4 downcast(float scale) const {
        const bool is_odd = threadIdx.x % 2;
        u32 kept[2], traded[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const u32 even = ptx::pack_pair<false>(values[i][0] * scale, values[i][2] * scale);
            const u32 odd = ptx::pack_pair<false>(values[i][1] * scale, values[i][3] * scale);
            kept[i] = is_odd ? odd : even;
            traded[i] = shuffle_xor(is_odd ? even : odd, 1);
        }
        return is_odd ? make_uint4(traded[0], traded[1], kept[0], kept[1]) : make_uint4(kept[0], kept[1], traded[0], traded[1]);
    }
};

// The CTA's first `threads` threads call it, and each has `Held` vectors in registers. `uses.reduce(stats)` is a barrier
// among them. After it, the row serves `uses.count()` rows of results, each with a `position` and a `result`.
template <int Held, class Uses>
GYRE_INLINE void pack_row(const UnpackedRows& from, const u8* row, const PackedRows& packed, int threads, Uses uses) {
    const int vectors = divide_up(from.k, K_TILE) * K_TILE_VECTORS, round = Held * threads, stride = threads / K_TILE_VECTORS * K_TILE;
    RowStats stats;
    bool is_measured = false;
    float scale = 0.0f;
    // The rounds go up to measure the row and back down to store it, so the last is loaded once. Most layers have no other.
#pragma unroll 1
    for (int start = 0; start >= 0; start += is_measured ? -round : round) {
        const u32 vector = start + threadIdx.x;
        const int first = vector / K_TILE_VECTORS * K_TILE + vector % 2 * (K_TILE / 2) + vector % K_TILE_VECTORS / 2 * 4;
        VectorValues held[Held];
#pragma unroll
        for (int i = 0; i < Held; ++i) held[i].load(row, from.k, first + i * stride);
#pragma unroll
        for (int i = 0; i < Held; ++i) {
            // Four are in flight together.
            if (i % 4 == 0 && (!from.norm_weights || start + i * threads >= vectors)) break;
            VectorValues weights;
            weights.load(from.norm_weights, from.k, first + i * stride);
#pragma unroll
            for (int j = 0; j < 2; ++j) stats.apply_norm_weights(held[i].values[j], weights.values[j]);
        }
        if (!is_measured) {
#pragma unroll
            for (int i = 0; i < 2 * Held; ++i) stats.measure(held[i / 2].values[i % 2]);
            if (start + round < vectors) continue;
            uses.reduce(stats);
            const int shift = max(f16_shift(stats.largest), -126);
            scale = exp2_of(-shift), is_measured = true;
#pragma unroll 1
            for (int use = threadIdx.x; use < uses.count(); use += threads) {
                packed.infos[uses.position(use)] = RowInfo{exp2_of(shift) * (from.norm_weights ? norm_factor(stats.squares, from.k, from.epsilon) : 1.0f), uses.result(use)};
            }
        }
        uint4 converted[Held] = {};
#pragma unroll
        for (int i = 0; i < Held; ++i) {
            if (Held > 4 && i % 2 == 0 && start + i * threads >= vectors) break;
            converted[i] = held[i].downcast(scale);
        }
#pragma unroll 1
        for (int use = 0; use < uses.count(); ++use) {
            const u32 position = uses.position(use);
            uint4* to = reinterpret_cast<uint4*>(packed.at(vector / SUBTILE_VECTORS, position)) + (vector ^ position) % SUBTILE_VECTORS;
#pragma unroll
            for (int i = 0; i < Held; ++i, to += threads * packed.capacity) {
                if (vector + i * threads < vectors) *to = converted[i];
            }
        }
        // This frees its registers for the stores.
        stats = {};
    }
}
