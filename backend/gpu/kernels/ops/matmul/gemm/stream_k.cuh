// What the fused GEMMs of GGUF weights share: the tile scheduler, the stream-K reduction and the epilogue.
//
// Weights are the A operand, in registers, so a warp has 16 rows of weights and all of a tile's packed activations. Its
// upper and lower eight rows lie in the two halves of the tile: gate and up, or else two ranges of N.
//
// Hybrid stream-K: full waves run one output tile per CTA. The remaining tiles' K tiles are split evenly across CTAs.
// The CTA that owns a tile's first K tile reduces the partials in a fixed order. Short tiles do that part first, so that
// the weights of the full waves load while they wait for partials. Where no block may wait, the last to arrive reduces them.
//
// TILE_M: a power of two, from 16.
#pragma once
#include "arch/mma.cuh"
#include "ops/matmul/gemm/partials.cuh"
#include "ops/matmul/prologue/packed_rows.cuh"
#include "tile/glu.cuh"

using Strip = Accumulators16x8;

// Rows of weights in each half of a tile.
constexpr int HALF_N = 64;
constexpr int TILE_WARPS = HALF_N / 8;

// A bit for each of a lane's packed rows whose accumulators are not finite, and so have not been stored.
using Overflows = unsigned long long;

struct GemmMatrix {
    const u8* weights;
    // May be null. An expert's follow those of the one before.
    const float* bias;
    float* results;
    i64 row_stride;
    int columns;
    // Tiles across the matrices before it. A matrix that has none of its own is at the end.
    int first_tile;
    int format;
    int k_tile_bytes;
};

struct GemmParams {
    GemmMatrix matrices[3];
    PackedRows packed;
    // From `moe_sort`, or null without experts. An expert's weights follow those of the one before.
    const RowTile* row_tiles;
    const int* row_tile_count;
    // May be null.
    const float* residual;
    i64 residual_stride;
    Partials partials;
    // For each warp of each CTA, the sum of its promotion intervals so far.
    float4* promoted;
    Glu glu;
    GluClamp clamp;
    int has_glu;
    // Without experts, each matrix of weights meets a group of `m` rows, which starts at a multiple of ROW_GRANULE.
    int m;
    int groups;
    int sub_blocks;
    int k_tiles;
    int experts;
    int column_tiles;
    // How many tiles at the end are split by stream-K, and how many K tiles of those a CTA gets.
    int stream_k_tiles;
    int stream_k_share;

    GYRE_INLINE int tiles_down() const { return row_tiles ? *row_tile_count : groups * divide_up(m, TILE_M); }

    GYRE_INLINE RowTile row_tile(u32 down) const {
        if (row_tiles) return row_tiles[down];
        const int group = groups > 1 ? down / divide_up(m, TILE_M) : 0, first = (down - group * divide_up(m, TILE_M)) * TILE_M;
        return {group * divide_up(m, ROW_GRANULE) * ROW_GRANULE + first, min(TILE_M, m - first), group, 0};
    }
};

// An output tile, with the range of K that this CTA computes.
struct Tile {
    // The threadblock swizzle: tiles run down groups of this height, so that those in flight share both operands in the
    // L2 cache.
    static constexpr int SWIZZLE_ROWS = 8;

    RowTile rows;
    int first_matrix;
    int first_column;
    int first_k_tile;
    int end_k_tile;

    Tile() = default;

    GYRE_INLINE Tile(const GemmParams& p, int tiles_down, u32 index, int first, int end) {
        const u32 top = index / (SWIZZLE_ROWS * p.column_tiles) * SWIZZLE_ROWS, height = min(SWIZZLE_ROWS, tiles_down - int(top));
        const u32 within = index - top * p.column_tiles;
        const int down = top + within % height, across = within / height;
        rows = p.row_tile(down);
        first_matrix = (across >= p.matrices[1].first_tile) + (across >= p.matrices[2].first_tile);
        first_column = (across - p.matrices[first_matrix].first_tile) * (p.has_glu ? HALF_N : 2 * HALF_N);
        // Rows that name no expert get an empty range of K, and so zeros.
        first_k_tile = rows.expert < p.experts ? first : end;
        end_k_tile = end;
    }

    GYRE_INLINE int padded_count() const { return divide_up(rows.count, ROW_GRANULE) * ROW_GRANULE; }
    GYRE_INLINE int matrix(const GemmParams& p, int half) const { return first_matrix + (p.has_glu ? half : 0); }
    GYRE_INLINE int column(const GemmParams& p, int half) const { return first_column + (p.has_glu ? 0 : half * HALF_N); }

    // Rows that name no expert have none.
    GYRE_INLINE float bias(const GemmParams& p, int half, int own) const {
        const GemmMatrix& from = p.matrices[matrix(p, half)];
        return from.bias && rows.expert < p.experts ? from.bias[rows.expert * from.columns + column(p, half) + own] : 0.0f;
    }

    // The warp's place among the partials. `own` is the lane's row within each half.
    static GYRE_INLINE u32 slot(int own) { return blockIdx.x * TILE_WARPS + own / 8; }

    // Writes a partial, or reduces and stores the tile. It destroys `acc`. `infos` describe the tile's rows. With
    // `MayOverflow`, results that are not finite are left to the caller.
    template <bool MayOverflow>
    GYRE_INLINE Overflows finish(const GemmParams& p, int own, const RowInfo* infos, Accumulators& acc) const {
#if !GYRE_BLOCKS_WAIT
        if (first_k_tile < end_k_tile && end_k_tile - first_k_tile < p.k_tiles) {
            // The CTAs that have the K tiles before this one's, and after them.
            const int before = divide_up(first_k_tile, p.stream_k_share), after = divide_up(p.k_tiles - end_k_tile, p.stream_k_share);
            if (!p.partials.reduce(slot(own) + before * TILE_WARPS, -TILE_WARPS, before + 1 + after, before, acc)) return 0;
        }
        const auto reduce = [] {};
#else
        if (0 < first_k_tile && first_k_tile < end_k_tile) return p.partials.send(slot(own), acc), 0;
        const auto reduce = [&] {
            if (end_k_tile < p.k_tiles) p.partials.receive(slot(own), TILE_WARPS, divide_up(p.k_tiles - end_k_tile, p.stream_k_share), acc);
        };
#endif
        if constexpr (!IS_SHORT) reduce();
        // A tile in shared memory would be read again after each store. An earlier copy would take the reduction's registers.
        return Tile(*this).store<MayOverflow>(p, own, infos, acc, reduce);
    }

    // A short tile's accumulators are not complete yet. It calls `reduce()` for that, while its biases and residual load.
    template <bool MayOverflow, class Reduce>
    GYRE_INLINE Overflows store(const GemmParams& p, int own, const RowInfo* infos, Accumulators& acc, Reduce reduce) const {
        // The loop takes this many rows at a time and moves the other accumulators down, which keeps its code short.
        constexpr int BATCH = TILE_M < 32 ? TILE_M : 32, LANE_BATCH = BATCH / Strip::ROW_LANES, BATCH_ACCS = 2 * LANE_BATCH;
        const int columns = p.matrices[first_matrix].columns, pair = Strip::first_column(late_thread());
        float* const results = in_global(p.matrices[first_matrix].results) + first_column + own;
        const float* const residual = p.residual + first_column + own;
        bool inside[2];
        float biases[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            inside[half] = column(p, half) + own < columns;
            biases[half] = inside[half] ? bias(p, half, own) : 0.0f;
        }
        // The results may be the residual itself, so no load could pass a store.
        float terms[BATCH_ACCS];
        const auto load_residual = [&](int first) {
#pragma unroll
            for (int i = 0; i < BATCH_ACCS; ++i) {
                const int position = first + Strip::column_offset(i / 2);
                terms[i] = p.residual && inside[i % 2] && position < rows.count ? residual[infos[position].row * p.residual_stride + i % 2 * HALF_N] : 0.0f;
            }
        };
        if constexpr (IS_SHORT) load_residual(pair), reduce();
        // A weight beyond F16 leaves none of its accumulators finite, so checking the first clears them all.
        const auto is_finite = [](float sum) { return fabsf(sum) <= 3.402823466e38f; };
        const bool may_overflow = MayOverflow && !is_finite(acc[Strip::index(0, 0)] + acc[Strip::index(1, 0)]);
        Overflows left = 0;
#pragma unroll 1
        for (int first = pair; first - pair < rows.count; first += BATCH) {
            const auto position_of = [&](int i) { return first + Strip::column_offset(i); };
            const auto acc_of = [&](int i, int half) -> float& { return acc[Strip::index(half, i)]; };
            u32 overflows = 0;
            if (may_overflow) {
#pragma unroll
                for (int i = 0; i < LANE_BATCH; ++i) overflows |= u32(position_of(i) < rows.count && !is_finite(acc_of(i, 0) + acc_of(i, 1))) << i;
                left |= Overflows(overflows) << first / BATCH * LANE_BATCH;
            }
            const auto is_stored = [&](int i, int half) { return inside[half] && position_of(i) < rows.count && !(overflows >> i & 1); };
            int result_rows[LANE_BATCH];
#pragma unroll
            for (int i = 0; i < LANE_BATCH; ++i) {
                const RowInfo position = infos[position_of(i)];
                result_rows[i] = position.row;
#pragma unroll
                for (int half = 0; half < 2; ++half) acc_of(i, half) = fmaf(acc_of(i, half), position.factor, biases[half]);
            }
            if (p.clamp.is_on) {
#pragma unroll
                for (int i = 0; i < LANE_BATCH; ++i) acc_of(i, 0) = p.clamp.gate(acc_of(i, 0)), acc_of(i, 1) = p.clamp.up(acc_of(i, 1));
            }
            if (p.has_glu) {
#pragma unroll
                for (int i = 0; i < LANE_BATCH; ++i) {
                    const float result = p.glu.of(acc_of(i, 0)) * acc_of(i, 1);
                    if (is_stored(i, 0)) results[i64(result_rows[i]) * columns] = result;
                }
            } else {
                if (p.residual) {
                    if constexpr (!IS_SHORT) load_residual(first);
#pragma unroll
                    for (int i = 0; i < BATCH_ACCS; ++i) acc_of(i / 2, i % 2) += terms[i];
                }
#pragma unroll
                for (int i = 0; i < BATCH_ACCS; ++i) {
                    if (is_stored(i / 2, i % 2)) results[i64(result_rows[i / 2]) * columns + i % 2 * HALF_N] = acc_of(i / 2, i % 2);
                }
            }
#pragma unroll
            for (int i = 0; i + BATCH_ACCS < TILE_M / 2; ++i) acc[i] = acc[i + BATCH_ACCS];
        }
        return left;
    }
};

// Hands a CTA its work. Stream-K ranges are numbered from the last CTA, so a CTA waits only for earlier ones, which the
// card has started by then.
struct TileScheduler {
    int tiles_down;
    int next_tile;
    int next_stream_k;

    static GYRE_INLINE TileScheduler start(const GemmParams& p) { return {p.tiles_down(), int(blockIdx.x), int(gridDim.x - 1 - blockIdx.x) * p.stream_k_share}; }

    // Moves on to the CTA's next work, if there is any: the K tiles from `first` to `end` of tile `index`.
    GYRE_INLINE bool advance(const GemmParams& p, int& index, int& first, int& end) {
        const int whole_tiles = tiles_down * p.column_tiles - p.stream_k_tiles;
        const int k_tiles_left = min(int(gridDim.x - blockIdx.x) * p.stream_k_share, p.stream_k_tiles * p.k_tiles) - next_stream_k;
        index = next_tile, first = 0, end = p.k_tiles;
        if (next_tile < whole_tiles && !(IS_SHORT && k_tiles_left > 0)) {
            next_tile += gridDim.x;
        } else if (k_tiles_left > 0) {
            index = whole_tiles + next_stream_k / p.k_tiles, first = next_stream_k % p.k_tiles;
            end = min(end, first + k_tiles_left);
            next_stream_k += end - first;
        } else {
            return false;
        }
        return true;
    }

    // Sets `tile` to that work.
    GYRE_INLINE bool take(const GemmParams& p, Tile& tile) {
        int index, first, end;
        if (!advance(p, index, first, end)) return false;
        tile = Tile(p, tiles_down, index, first, end);
        return true;
    }
};
