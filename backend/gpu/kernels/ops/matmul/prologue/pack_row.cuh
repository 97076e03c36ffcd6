// Packs a row of F32 activations for the fused GEMMs, through an RMS norm if there is one.
//
// A power of two brings what is stored in F16 just under 2^15, so that nothing overflows and small values keep their
// bits. It goes into the row's factor, with the norm's.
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

// A thread's vector of a K tile: four values from `first`, and four from `Step` later.
template <int Step>
struct VectorValues {
    float values[2][4];

    GYRE_INLINE void load(const u8* row, int k, int first) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int at = first + i * Step;
            unpack_floats(values[i], at < k ? *reinterpret_cast<const uint4*>(row + 4 * at) : make_uint4(0, 0, 0, 0));
        }
    }
};

struct F16Vector : VectorValues<GYRE_HIP ? 4 : K_TILE / 4> {
    using Packed = uint4;
    // How many bits what is stored may have beyond the row's largest value.
    static constexpr int HEADROOM = 0;

#if GYRE_HIP
    static GYRE_INLINE int first(u32 vector) { return vector / K_TILE_VECTORS * K_TILE + vector % SUBTILE_VECTORS / 2 * 64 + vector % K_TILE_VECTORS / SUBTILE_VECTORS * 16 + vector % 2 * 8; }

    GYRE_INLINE Packed pack(float scale) const {
        const auto pair = [&](int i, int is_odd) { return pack_pair<false>(values[i][is_odd] * scale, values[i][2 + is_odd] * scale); };
        return make_uint4(pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1));
    }
#else
    // Two neighbouring threads make vectors 2i and 2i + 1. Each loads the values of two lanes, and they trade halves.
    static GYRE_INLINE int first(u32 vector) { return vector / K_TILE_VECTORS * K_TILE + vector % 2 * (K_TILE / 2) + vector % K_TILE_VECTORS / 2 * 4; }

    GYRE_INLINE Packed pack(float scale) const {
        const bool is_odd = threadIdx.x % 2;
        u32 kept[2], traded[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const u32 even = pack_pair<false>(values[i][0] * scale, values[i][2] * scale);
            const u32 odd = pack_pair<false>(values[i][1] * scale, values[i][3] * scale);
            kept[i] = is_odd ? odd : even;
            traded[i] = shuffle_xor(is_odd ? even : odd, 1);
        }
        return is_odd ? make_uint4(traded[0], traded[1], kept[0], kept[1]) : make_uint4(kept[0], kept[1], traded[0], traded[1]);
    }
#endif

    // Stores vectors that lie `threads` apart.
    struct Writer {
        uint4* to;

        GYRE_INLINE Writer(const PackedRows& rows, u32 vector, u32 position) : to(reinterpret_cast<uint4*>(rows.at(vector / SUBTILE_VECTORS, position)) + (vector ^ position) % SUBTILE_VECTORS) {}
        GYRE_INLINE void write(const PackedRows&, const Packed& packed) const { *to = packed; }
        GYRE_INLINE void advance(const PackedRows& rows, int threads) { to += threads * rows.capacity; }
    };
};

// W4A8_GROUP is defined for W4A8, whose activations share a scale in groups of so many, and are quantized exactly.
#ifndef W4A8_GROUP
#define W4A8_GROUP 0
#endif

// Four neighbouring threads quantize a sub-block.
template <bool ForMma>
struct Int8Vector : VectorValues<4> {
    struct Packed {
        uint2 quants;
        // Its scale in even threads, and its sum in odd ones.
        u32 term;
    };
    static constexpr int HEADROOM = 5;

    static GYRE_INLINE int first(u32 vector) { return 8 * vector; }

    GYRE_INLINE Packed pack(float row_scale) const {
        const float largest = lane_max(largest_magnitude(values[1], largest_magnitude(values[0], 0.0f)), W4A8_GROUP ? W4A8_GROUP / 8 : 4);
        const Quantizer quantizer = W4A8_GROUP ? Quantizer(largest) : Quantizer::approximate(largest);
        const uint2 quants = make_uint2(quantizer.quants(values[0]), quantizer.quants(values[1]));
        const float scale = quantizer.scale * row_scale, sum = scale * float(lane_sum(dot4(quants.y, 0x01010101u, dot4(quants.x, 0x01010101u, 0)), 4));
        // The first term is exact in F16 unless it is subnormal.
        const float high = __uint_as_float(__float_as_uint(sum) + 0x1000 & 0xffffe000u);
        return {quants, threadIdx.x % 2 == 0 ? __float_as_uint(scale) : ForMma && !GYRE_HIP ? pack_pair<false>(high, sum - high) : __float_as_uint(sum)};
    }

    struct Writer {
        u32 quants, term;

        GYRE_INLINE Writer(const PackedRows& rows, u32 vector, u32 position) {
            const u32 k_tile = vector / K_TILE_VECTORS, sub_block = vector % K_TILE_VECTORS / 4, half = sub_block / 4;
            const auto row = [&](u32 at) { return sub_block & 2 ? rows.quantized_offset<1>(k_tile, at) : rows.quantized_offset<0>(k_tile, at); };
            quants = row(position) + 64 * half + vector % 8 * 8;
            term = vector % 2 == 0 ? row(position / 2 * 2 + half) + K_TILE / 2 + 4 * (position % 2 * 2 + sub_block % 2)
                                   : rows.quantized_offset<1>(k_tile, position) + u32(sizeof(QuantizedRow<0>)) + 4 * sub_block;
        }

        GYRE_INLINE void write(const PackedRows& rows, const Packed& packed) const {
            *reinterpret_cast<uint2*>(rows.subtiles + quants) = packed.quants;
            if (threadIdx.x % 4 < 2) *reinterpret_cast<u32*>(rows.subtiles + term) = packed.term;
        }

        GYRE_INLINE void advance(const PackedRows& rows, int threads) {
            const u32 step = rows.quantized_offset<0>(threads / K_TILE_VECTORS, 0);
            quants += step, term += step;
        }
    };
};

// The CTA's first `threads` threads call it, and each has `Held` vectors in registers. `uses.reduce(stats)` is a barrier
// among them. After it, the row serves `uses.count()` rows of results, each with a `position` and a `result`.
template <class Vector, int Held, class Uses>
GYRE_INLINE void pack_row(const UnpackedRows& from, const u8* row, const PackedRows& packed, int threads, Uses uses) {
    const int vectors = divide_up(from.k, K_TILE) * K_TILE_VECTORS, round = Held * threads, stride = threads / K_TILE_VECTORS * K_TILE;
    RowStats stats;
    bool is_measured = false;
    float scale = 0.0f;
    // The rounds go up to measure the row and back down to store it, so the last is loaded once. Most layers have no other.
#pragma unroll 1
    for (int start = 0; start >= 0; start += is_measured ? -round : round) {
        const u32 vector = start + threadIdx.x;
        const int first = Vector::first(vector);
        Vector held[Held];
#pragma unroll
        for (int i = 0; i < Held; ++i) held[i].load(row, from.k, first + i * stride);
#pragma unroll
        for (int i = 0; i < Held; ++i) {
            // Four are in flight together.
            if (i % 4 == 0 && (!from.norm_weights || start + i * threads >= vectors)) break;
            Vector weights;
            weights.load(from.norm_weights, from.k, first + i * stride);
#pragma unroll
            for (int j = 0; j < 2; ++j) stats.apply_norm_weights(held[i].values[j], weights.values[j]);
        }
        if (!is_measured) {
#pragma unroll
            for (int i = 0; i < 2 * Held; ++i) stats.measure(held[i / 2].values[i % 2]);
            if (start + round < vectors) continue;
            uses.reduce(stats);
            const int shift = max(f16_shift(stats.largest) + Vector::HEADROOM, -126);
            scale = exp2_of(-shift), is_measured = true;
#pragma unroll 1
            for (int use = threadIdx.x; use < uses.count(); use += threads) {
                packed.infos[uses.position(use)] = RowInfo{exp2_of(shift) * (from.norm_weights ? norm_factor(stats.squares, from.k, from.epsilon) : 1.0f), uses.result(use)};
            }
        }
        typename Vector::Packed converted[Held] = {};
#pragma unroll
        for (int i = 0; i < Held; ++i) {
            if (Held > 4 && i % 2 == 0 && start + i * threads >= vectors) break;
            converted[i] = held[i].pack(scale);
        }
#pragma unroll 1
        for (int use = 0; use < uses.count(); ++use) {
            typename Vector::Writer writer(packed, vector, uses.position(use));
#pragma unroll
            for (int i = 0; i < Held; ++i, writer.advance(packed, threads)) {
                if (vector + i * threads < vectors) writer.write(packed, converted[i]);
            }
        }
        // This frees its registers for the stores.
        stats = {};
    }
}
