// What the GEMMs that dequantize to F16 add to a tile's epilogue: promotion, and the results that overflow.
//
// Tensor cores round towards zero, so an accumulator drifts a little with each MMA. It therefore restarts from zero
// after each promotion interval, and the intervals are added in ordinary F32.
//
// PROMOTION_INTERVAL: in K tiles. It is not defined for AMD's matrix cores, which round to nearest.
#pragma once
#include "ops/matmul/gemm/dequantize.cuh"
#include "ops/matmul/gemm/stream_k.cuh"

#ifdef PROMOTION_INTERVAL
// The end of the promotion interval that starts at `k_tile`.
GYRE_INLINE int interval_end(const Tile& tile, int k_tile) { return min(k_tile + PROMOTION_INTERVAL, tile.end_k_tile); }

// Ends the promotion interval that stops at `k_tile`, and after the last one finishes the tile.
GYRE_INLINE Overflows finish_interval(const GemmParams& p, const Tile& tile, int k_tile, int own, const RowInfo* infos, Accumulators& acc) {
    if (k_tile - tile.first_k_tile > PROMOTION_INTERVAL) StoredAccumulators(p.promoted, Tile::slot(own)).add_to(acc);
    if (k_tile < tile.end_k_tile) return StoredAccumulators(p.promoted, Tile::slot(own)).set(acc), 0;
    return tile.finish<true>(p, own, infos, acc);
}
#endif

// One result in F32, without the tensor cores. It is slow, and gives up at the first NaN.
GYRE_INLINE float multiply_in_f32(const GemmParams& p, const Tile& tile, int half, int own, int position, float factor) {
    const GemmMatrix& from = p.matrices[tile.matrix(p, half)];
    const u8* const row = from.weights + (tile.rows.expert * from.columns + tile.column(p, half) + own) * from.row_stride;
    const int format = from.format;
    float total = 0.0f;
#pragma unroll 1
    for (int sub_block = 0; sub_block < p.sub_blocks && total == total; ++sub_block) {
        StoredSubBlock stored{};
        SubBlock weights{};
        load_sub_block(stored, format, row, sub_block);
        decode_sub_block(weights, format, stored, sub_block);
        float sum = 0.0f;
#pragma unroll 1
        for (int word = 0; word < SUB_BLOCK_WORDS; ++word) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const u32 pair = p.packed.pair(tile.rows.first + position, sub_block * SUB_BLOCK + 4 * word, i % 2);
                sum = fmaf(weights.value(weights.quants[0], i, word >= SUB_BLOCK_WORDS / 2), half_to_float(u16(pair >> i / 2 * 16)) * factor, sum);
            }
#pragma unroll
            for (int i = 1; i < SUB_BLOCK_WORDS; ++i) weights.quants[i - 1] = weights.quants[i];
        }
        total += sum;
    }
    return total;
}

// Recomputes the lane's results for one packed row, from the weights as they are stored.
GYRE_INLINE void store_in_f32(const GemmParams& p, const Tile& tile, int own, int position, const RowInfo* infos) {
    const int columns = p.matrices[tile.first_matrix].columns;
    const i64 row = infos[position].row;
    float gate = 0.0f;
#pragma unroll 1
    for (int half = 0; half < 2 && tile.column(p, half) + own < columns; ++half) {
        const int at = tile.column(p, half) + own;
        float result = multiply_in_f32(p, tile, half, own, position, infos[position].factor) + tile.bias(p, half, own);
        if (p.clamp.is_on) result = half == 0 ? p.clamp.gate(result) : p.clamp.up(result);
        if (p.has_glu && half == 0) {
            gate = p.glu.of(result);
            continue;
        }
        if (p.has_glu) result *= gate;
        else if (p.residual) result += p.residual[row * p.residual_stride + at];
        p.matrices[tile.first_matrix].results[row * columns + at] = result;
    }
}

// Follows `finish_interval`. It is separate so that it reads the tile again, since the accumulators leave no registers to
// keep it.
GYRE_INLINE void store_overflows(const GemmParams& p, const Tile& tile, int own, const RowInfo* infos, Overflows left) {
#pragma unroll 1
    for (int i = 0; left; ++i, left >>= 1) {
        if (left & 1) store_in_f32(p, tile, own, Strip::first_column(threadIdx.x) + Strip::column_offset(i), infos);
    }
}
