// Quantizes the operands of INT8 attention, as packed.cuh describes. A CTA takes the keys of a tile, its values, or as many
// queries.
#include "formats/int8.cuh"
#include "ops/attention/int8/hadamard.cuh"
#include "ops/attention/int8/packed.cuh"
#include "tile/reduce.cuh"

constexpr int LANES = HadamardRow::LANES, OWN = HadamardRow::OWN, THREADS = TILE_KEYS * LANES;

// On the bits of magnitudes, where NaN is the largest. So it reaches the scale, and through that the output.
struct MaxBits {
    static GYRE_INLINE u32 over_warp(u32 bits) { return warp_max(bits); }
};

GYRE_INLINE u32 largest_bits(const HadamardRow& row) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) largest = max(largest, __float_as_uint(row.v[i]) & 0x7fffffff);
    return largest;
}

GYRE_INLINE u32 quants(const HadamardRow& row, const Quantizer& quantizer, int first) {
    return quantizer.quants({row.v[first], row.v[first + 1], row.v[first + 2], row.v[first + 3]});
}

// Queries and keys may have their rotated columns in any order that they share.
GYRE_INLINE void store_row(PackedRows& to, const HadamardRow& row, const Quantizer& quantizer) {
#pragma unroll
    for (int i = 0; i < OWN; i += 16) {
        const auto word = [&](int w) { return quants(row, quantizer, i + 4 * w); };
        to.at(threadIdx.x / LANES, threadIdx.x % LANES + i / 16 * LANES) = make_uint4(word(0), word(1), word(2), word(3));
    }
}

// A lane's rotated columns become those that the same lane of a row has among its accumulators.
GYRE_INLINE void store_transposed(PackedValues& to, const HadamardRow& row, const Quantizer& quantizer) {
    __shared__ PackedValues tile;
    const u32 key = threadIdx.x / LANES;
    u8* const own = reinterpret_cast<u8*>(&tile.at(Accumulators16x8::first_column(threadIdx.x % WARP), key / 16)) + byte_of(key % 16);
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        const u32 word = quants(row, quantizer, i / 4 * 4) ^ VALUE_ZERO * 0x01010101u;
        own[(&tile.at(Accumulators16x8::column_offset(i), 0) - &tile.at(0, 0)) * sizeof(uint4)] = u8(word >> i % 4 * 8);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < OWN / 16; ++i) reinterpret_cast<uint4*>(&to)[threadIdx.x + i * THREADS] = reinterpret_cast<uint4*>(&tile)[threadIdx.x + i * THREADS];
}

GYRE_INLINE void pack_queries(const AttentionInt8Params& p, u32 block) {
    const u32 query = block * TILE_KEYS + threadIdx.x / LANES;
    const float* const from = reinterpret_cast<const float*>(p.rows().query_row(p.common, query));
    // With the scale's sign in the quants, the largest integer score is the largest score.
    const float factor = p.common.scale * (LOG2_E / HEAD);
    HadamardRow row;
#pragma unroll
    for (int i = 0; i < OWN; i += 4) {
        const float4 four = row.column(i) < p.common.queries.width ? *reinterpret_cast<const float4*>(from + row.column(i)) : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
        row.v[i] = four.x * factor, row.v[i + 1] = four.y * factor, row.v[i + 2] = four.z * factor, row.v[i + 3] = four.w * factor;
    }
    row.rotate();
    u32 bits = largest_bits(row);
#pragma unroll
    for (int mask = 1; mask < LANES; mask *= 2) bits = max(bits, shuffle_xor(bits, mask));
    const Quantizer quantizer = Quantizer::approximate(__uint_as_float(bits));
    store_row(p.own_queries()[block], row, quantizer);
    if (threadIdx.x % LANES == 0) p.own_query_scales()[query] = quantizer.scale;
}

GYRE_INLINE void pack_cache(const AttentionInt8Params& p, u32 tile, bool has_values) {
    const AttentionTensor& cache = has_values ? p.common.values : p.common.keys;
    const u8* const from = p.own_head(cache) + min(int(tile * TILE_KEYS + threadIdx.x / LANES), p.common.positions - 1) * cache.strides[0];
    HadamardRow row;
#pragma unroll
    for (int i = 0; i < OWN; i += 8) load_halves(row.v + i, from, row.column(i), cache.width);
#pragma unroll
    for (int i = 0; i < OWN; i += 4) {
        const float4 means = *reinterpret_cast<const float4*>(p.own_means(has_values) + row.column(i));
        row.v[i] -= means.x, row.v[i + 1] -= means.y, row.v[i + 2] -= means.z, row.v[i + 3] -= means.w;
    }
    row.rotate();
    const Quantizer quantizer = Quantizer::approximate(__uint_as_float(cta_reduce<MaxBits>(largest_bits(row))));
    if (threadIdx.x == 0) reinterpret_cast<float*>(p.own_tile_scales() + tile)[has_values] = quantizer.scale;
    if (has_values) store_transposed(p.own_tiles()[tile].values, row, quantizer);
    else store_row(p.own_tiles()[tile].keys, row, quantizer);
}

GYRE_KERNEL(THREADS, 2) gyre_attention_int8_pack(const GYRE_IN_PLACE AttentionInt8Params p) {
    begin_kernel();
    if (blockIdx.x < 2 * p.kv_tiles) pack_cache(p, blockIdx.x / 2, blockIdx.x % 2);
    else pack_queries(p, blockIdx.x - 2 * p.kv_tiles);
}
