// What the tensor-core GEMMs of GGUF weights share: the tile scheduler, the stream-K reduction and the epilogue.
//
// Weights are the A operand, in registers, so a warp has 16 rows of weights and all of a tile's packed activations. Its
// upper and lower eight rows lie in the two halves of the tile: gate and up, or else two ranges of N.
//
// Hybrid stream-K: full waves run one output tile per CTA. The remaining tiles' K tiles are split evenly across CTAs.
// The CTA that owns a tile's first K tile reduces the partials in a fixed order.
//
// Tensor cores round towards zero, so an accumulator drifts a little with each MMA. It therefore restarts from zero
// after each promotion interval, and the intervals are added in ordinary F32.
//
// TILE_M: a multiple of 64. PROMOTION_INTERVAL: in K tiles.
#pragma once
#include "ops/matmul/gemm/dequantize.cuh"
#include "tile/glu.cuh"

// Rows of weights in each half of a tile.
constexpr int HALF_N = 64;
constexpr int TILE_WARPS = HALF_N / 8;

// A strip of the atom's tiles. Their two rows are the tile's halves, and their columns are packed rows of activations.
using Accumulators = float[TILE_M / 2];

// A bit for each of a lane's packed rows whose accumulators are not finite, and so have not been stored.
using Overflows = unsigned long long;

// A lane's accumulators in global memory.
struct StoredAccumulators {
    static constexpr int VECTORS = TILE_M / 8;

    float4* vectors;

    // `all` has a slot for each warp of each block.
    GYRE_INLINE StoredAccumulators(float4* all, u32 slot) : vectors(all + slot * (VECTORS * WARP) + threadIdx.x % WARP) {}

    GYRE_INLINE void set(const Accumulators& acc) const {
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) vectors[i * WARP] = make_float4(acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]);
    }

    GYRE_INLINE void add_to(Accumulators& acc) const {
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            // Left alone, the compiler starts more loads than a kernel for many formats has registers for.
            if (MIXES_FORMATS && i % 8 == 0) __syncwarp();
            const float4 vector = vectors[i * WARP];
            acc[4 * i] += vector.x, acc[4 * i + 1] += vector.y, acc[4 * i + 2] += vector.z, acc[4 * i + 3] += vector.w;
        }
    }
};

struct GemmMatrix {
    const u8* weights;
    // May be null.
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
    // For each warp of each CTA: its stream-K partial, and whether that has been written.
    float4* partials;
    u32* flags;
    // Likewise, the sum of its promotion intervals so far.
    float4* promoted;
    Glu glu;
    int has_glu;
    int m;
    int sub_blocks;
    int k_tiles;
    int experts;
    int column_tiles;
    // How many tiles at the end are split by stream-K, and how many K tiles of those a CTA gets.
    int stream_k_tiles;
    int stream_k_share;

    GYRE_INLINE int tiles_down() const { return row_tiles ? *row_tile_count : divide_up(m, TILE_M); }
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
        rows = p.row_tiles ? p.row_tiles[down] : RowTile{down * TILE_M, min(TILE_M, p.m - down * TILE_M), 0, 0};
        first_matrix = (across >= p.matrices[1].first_tile) + (across >= p.matrices[2].first_tile);
        first_column = (across - p.matrices[first_matrix].first_tile) * (p.has_glu ? HALF_N : 2 * HALF_N);
        // Rows that name no expert get an empty range of K, and so zeros.
        first_k_tile = rows.expert < p.experts ? first : end;
        end_k_tile = end;
    }

    GYRE_INLINE int padded_count() const { return divide_up(rows.count, ROW_GRANULE) * ROW_GRANULE; }
    GYRE_INLINE int matrix(const GemmParams& p, int half) const { return first_matrix + (p.has_glu ? half : 0); }
    GYRE_INLINE int column(const GemmParams& p, int half) const { return first_column + (p.has_glu ? 0 : half * HALF_N); }

    // The end of the promotion interval that starts at `k_tile`.
    GYRE_INLINE int interval_end(int k_tile) const { return min(k_tile + PROMOTION_INTERVAL, end_k_tile); }

    // Ends the promotion interval that stops at `k_tile`. After the last one it writes a partial, or reduces and stores
    // the tile. It destroys `acc`. `own` is the lane's row within each half, and `infos` describe the tile's rows.
    GYRE_INLINE Overflows finish(const GemmParams& p, int k_tile, int own, const RowInfo* infos, Accumulators& acc) const {
        const int lane = threadIdx.x % WARP;
        const auto slot = [&](int blocks_before) { return (blockIdx.x - blocks_before) * TILE_WARPS + own / 8; };
        if (k_tile - first_k_tile > PROMOTION_INTERVAL) StoredAccumulators(p.promoted, slot(0)).add_to(acc);
        if (k_tile < end_k_tile) return StoredAccumulators(p.promoted, slot(0)).set(acc), 0;
        if (0 < first_k_tile && first_k_tile < end_k_tile) {
            StoredAccumulators(p.partials, slot(0)).set(acc);
            __syncwarp();
            if (lane == 0) ptx::raise_flag(p.flags + slot(0));
            return 0;
        }
        if (end_k_tile < p.k_tiles) {
            const int peers = divide_up(p.k_tiles - end_k_tile, p.stream_k_share);
            for (int peer = 1 + lane; peer <= peers; peer += WARP) ptx::await_flag(p.flags + slot(peer));
            __syncwarp();
#pragma unroll 1
            for (int peer = 1; peer <= peers; ++peer) StoredAccumulators(p.partials, slot(peer)).add_to(acc);
        }
        return store(p, own, infos, acc);
    }

    // One result in F32, without the tensor cores. It is slow, and gives up at the first NaN.
    GYRE_INLINE float multiply_in_f32(const GemmParams& p, int half, int own, int position, float factor) const {
        const GemmMatrix& from = p.matrices[matrix(p, half)];
        const u8* const row = from.weights + (rows.expert * from.columns + column(p, half) + own) * from.row_stride;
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
                    const u32 pair = p.packed.pair(rows.first + position, sub_block * SUB_BLOCK + 4 * word, i % 2);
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
    GYRE_INLINE void store_in_f32(const GemmParams& p, int own, int position, const RowInfo* infos) const {
        const int columns = p.matrices[first_matrix].columns;
        const i64 row = infos[position].row;
        float gate = 0.0f;
#pragma unroll 1
        for (int half = 0; half < 2 && column(p, half) + own < columns; ++half) {
            const int at = column(p, half) + own;
            const float* const bias = p.matrices[matrix(p, half)].bias;
            float result = multiply_in_f32(p, half, own, position, infos[position].factor) + (bias ? bias[at] : 0.0f);
            if (p.has_glu && half == 0) {
                gate = p.glu.of(result);
                continue;
            }
            if (p.has_glu) result *= gate;
            else if (p.residual) result += p.residual[row * p.residual_stride + at];
            p.matrices[first_matrix].results[row * columns + at] = result;
        }
    }

    GYRE_INLINE Overflows store(const GemmParams& p, int own, const RowInfo* infos, Accumulators& acc) const {
        // The loop takes this many rows at a time and moves the other accumulators down, which keeps its code short.
        constexpr int BATCH = 32, LANE_BATCH = BATCH / Atom::ROW_LANES, BATCH_ACCS = 2 * LANE_BATCH;
        const int columns = p.matrices[first_matrix].columns, pair = Atom::first_column(threadIdx.x);
        float* const results = p.matrices[first_matrix].results + first_column + own;
        const float* const residual = p.residual + first_column + own;
        bool inside[2];
        float biases[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float* const bias = p.matrices[matrix(p, half)].bias;
            inside[half] = column(p, half) + own < columns;
            biases[half] = bias && inside[half] ? bias[column(p, half) + own] : 0.0f;
        }
        // A weight beyond F16 leaves none of its accumulators finite, so checking the first clears them all.
        const auto is_finite = [](float sum) { return fabsf(sum) <= 3.402823466e38f; };
        const bool may_overflow = !is_finite(acc[Atom::index(0, 0)] + acc[Atom::index(1, 0)]);
        Overflows left = 0;
#pragma unroll 1
        for (int first = pair; first - pair < rows.count; first += BATCH) {
            const auto position_of = [&](int i) { return first + Atom::column_offset(i); };
            const auto acc_of = [&](int i, int half) -> float& { return acc[Atom::index(half, i)]; };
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
            if (p.has_glu) {
#pragma unroll
                for (int i = 0; i < LANE_BATCH; ++i) {
                    const float result = p.glu.of(acc_of(i, 0)) * acc_of(i, 1);
                    if (is_stored(i, 0)) results[i64(result_rows[i]) * columns] = result;
                }
            } else {
                // The results may be the residual itself, so no load could pass a store.
                if (p.residual) {
                    float terms[BATCH_ACCS];
#pragma unroll
                    for (int i = 0; i < BATCH_ACCS; ++i) {
                        terms[i] = is_stored(i / 2, i % 2) ? residual[result_rows[i / 2] * p.residual_stride + i % 2 * HALF_N] : 0.0f;
                    }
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

    // Follows `finish`. It is separate so that it reads the tile again, since the accumulators leave no registers to
    // keep it.
    GYRE_INLINE void store_overflows(const GemmParams& p, int own, const RowInfo* infos, Overflows left) const {
#pragma unroll 1
        for (int i = 0; left; ++i, left >>= 1) {
            if (left & 1) store_in_f32(p, own, Atom::first_column(threadIdx.x) + Atom::column_offset(i), infos);
        }
    }
};

// Hands a CTA its work. Stream-K ranges are numbered from the last CTA, so a CTA waits only for earlier ones, which the
// card has started by then.
struct TileScheduler {
    int tiles_down;
    int next_tile;
    int next_stream_k;

    static GYRE_INLINE TileScheduler start(const GemmParams& p) { return {p.tiles_down(), int(blockIdx.x), int(gridDim.x - 1 - blockIdx.x) * p.stream_k_share}; }

    // Sets `tile` to the CTA's next work, if there is any.
    GYRE_INLINE bool take(const GemmParams& p, Tile& tile) {
        const int whole_tiles = tiles_down * p.column_tiles - p.stream_k_tiles;
        const int k_tiles_left = min(int(gridDim.x - blockIdx.x) * p.stream_k_share, p.stream_k_tiles * p.k_tiles) - next_stream_k;
        int index = next_tile, first = 0, end = p.k_tiles;
        if (next_tile < whole_tiles) {
            next_tile += gridDim.x;
        } else if (k_tiles_left > 0) {
            index = whole_tiles + next_stream_k / p.k_tiles, first = next_stream_k % p.k_tiles;
            end = min(end, first + k_tiles_left);
            next_stream_k += end - first;
        } else {
            return false;
        }
        tile = Tile(p, tiles_down, index, first, end);
        return true;
    }
};
