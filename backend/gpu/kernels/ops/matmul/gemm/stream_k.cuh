// What the matrix-core products of GGUF weights share: their tiles, and what becomes of their sums.
//
// Weights are the operand that lies in registers, so a warp has 16 rows of weights and all of a tile's staged rows.
// Its upper and lower eight lie in the two halves of the tile: gate and up, or else two runs of columns.
//
// Blocks take whole tiles while there is one for each. The steps of the other tiles are dealt out evenly, and
// the block with a tile's first step adds the sums of the others in a fixed order.
//
// Matrix cores round towards zero, so a sum drifts by a little with each product that is added to it. A long run of
// steps is therefore cut into chains, each summed from zero.
//
// TILE_ROWS: a multiple of 64. CHAIN_STEPS: the most steps in a chain.
#pragma once
#include "ops/matmul/gemm/dequantize.cuh"
#include "tile/glu.cuh"

// Rows of weights in each half of a tile.
constexpr int HALF = 64;
constexpr int TILE_WARPS = HALF / 8;

// Sums 4c to 4c + 3 of a lane are places 8c + 2 (lane % 4) and the next, of the first half and then of the second.
using Sums = float[TILE_ROWS / 2];

// A bit for each of a lane's places whose sums are not finite, and so have not been stored.
using Overflows = unsigned long long;

// A lane's sums in global memory.
struct StoredSums {
    static constexpr int QUADS = TILE_ROWS / 8;

    float4* quads;

    // `all` has a slot for each warp of each block.
    GYRE_INLINE StoredSums(float4* all, u32 slot) : quads(all + slot * (QUADS * WARP) + threadIdx.x % WARP) {}

    GYRE_INLINE void set(const Sums& sums) const {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) quads[i * WARP] = make_float4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
    }

    GYRE_INLINE void add_to(Sums& sums) const {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) {
            // Left alone, the compiler starts more loads than the kernel for all formats has registers for.
            if (FORMAT == 255 && i % 8 == 0) __syncwarp();
            const float4 quad = quads[i * WARP];
            sums[4 * i] += quad.x, sums[4 * i + 1] += quad.y, sums[4 * i + 2] += quad.z, sums[4 * i + 3] += quad.w;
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
    int step_bytes;
};

struct GemmParams {
    GemmMatrix matrices[3];
    StagedRows staged;
    // From `moe_sort`, or null without experts. An expert's weights follow those of the one before.
    const RowTile* row_tiles;
    const int* row_tile_count;
    // May be null.
    const float* residual;
    i64 residual_stride;
    // For each warp of each block: its sums of a part of a tile, and whether they are there.
    float4* partial_sums;
    u32* flags;
    // Likewise, its sums of the chains so far.
    float4* chain_sums;
    Glu gate;
    int is_gated;
    int rows;
    int runs;
    int steps;
    int experts;
    int column_tiles;
    // Tiles at the end whose steps are dealt out, and how many steps a block gets.
    int dealt_tiles;
    int dealt_steps;

    GYRE_INLINE int tiles_down() const { return row_tiles ? *row_tile_count : divide_up(rows, TILE_ROWS); }
};

// A tile, or a run of its steps.
struct Tile {
    // Tiles run down bands of this height, so that those in flight share both operands in the L2 cache.
    static constexpr int BAND = 8;

    RowTile rows;
    int first_matrix;
    int first_column;
    int first_step;
    int end_step;

    Tile() = default;

    GYRE_INLINE Tile(const GemmParams& p, int tiles_down, u32 index, int first, int end) {
        const u32 top = index / (BAND * p.column_tiles) * BAND, height = min(BAND, tiles_down - int(top));
        const u32 within = index - top * p.column_tiles;
        const int down = top + within % height, across = within / height;
        rows = p.row_tiles ? p.row_tiles[down] : RowTile{down * TILE_ROWS, min(TILE_ROWS, p.rows - down * TILE_ROWS), 0, 0};
        first_matrix = (across >= p.matrices[1].first_tile) + (across >= p.matrices[2].first_tile);
        first_column = (across - p.matrices[first_matrix].first_tile) * (p.is_gated ? HALF : 2 * HALF);
        // Rows that name no expert take no steps, and so get zeros.
        first_step = rows.expert < p.experts ? first : end;
        end_step = end;
    }

    GYRE_INLINE int padded_count() const { return divide_up(rows.count, PLACE_GRANULE) * PLACE_GRANULE; }
    GYRE_INLINE int matrix(const GemmParams& p, int half) const { return first_matrix + (p.is_gated ? half : 0); }
    GYRE_INLINE int column(const GemmParams& p, int half) const { return first_column + (p.is_gated ? 0 : half * HALF); }

    // The step after the chain that starts at `step`.
    GYRE_INLINE int chain_end(int step) const { return min(step + CHAIN_STEPS, end_step); }

    // Ends the chain that stops at `step`, and with the last chain the part. It destroys `sums`. `own` is the lane's
    // row within each half, and `places` are the tile's.
    GYRE_INLINE Overflows finish(const GemmParams& p, int step, int own, const Place* places, Sums& sums) const {
        const int lane = threadIdx.x % WARP;
        const auto slot = [&](int blocks_before) { return (blockIdx.x - blocks_before) * TILE_WARPS + own / 8; };
        if (step - first_step > CHAIN_STEPS) StoredSums(p.chain_sums, slot(0)).add_to(sums);
        if (step < end_step) return StoredSums(p.chain_sums, slot(0)).set(sums), 0;
        if (0 < first_step && first_step < end_step) {
            StoredSums(p.partial_sums, slot(0)).set(sums);
            __syncwarp();
            if (lane == 0) ptx::raise_flag(p.flags + slot(0));
            return 0;
        }
        if (end_step < p.steps) {
            const int givers = divide_up(p.steps - end_step, p.dealt_steps);
            for (int giver = 1 + lane; giver <= givers; giver += WARP) ptx::await_flag(p.flags + slot(giver));
            __syncwarp();
#pragma unroll 1
            for (int giver = 1; giver <= givers; ++giver) StoredSums(p.partial_sums, slot(giver)).add_to(sums);
        }
        return store(p, own, places, sums);
    }

    // One result without the matrix cores, in F32. It is slow, and gives up at the first NaN.
    GYRE_INLINE float multiply_in_f32(const GemmParams& p, int half, int own, int place, float factor) const {
        const GemmMatrix& from = p.matrices[matrix(p, half)];
        const u8* const row = from.weights + (rows.expert * from.columns + column(p, half) + own) * from.row_stride;
        const int format = FORMAT == 255 ? from.format : FORMAT;
        float total = 0.0f;
#pragma unroll 1
        for (int run = 0; run < p.runs && total == total; ++run) {
            StoredSubBlock stored{};
            SubBlock weights{};
            load_sub_block(stored, format, row, run);
            decode_sub_block(weights, format, stored, run);
            float sum = 0.0f;
#pragma unroll 1
            for (int word = 0; word < SUB_BLOCK_WORDS; ++word) {
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const u32 pair = p.staged.pair(rows.first + place, run * SUB_BLOCK + 4 * word, i % 2);
                    sum = fmaf(weights.value(weights.quants[0], i, word >= SUB_BLOCK_WORDS / 2), half_to_float(u16(pair >> i / 2 * 16)) * factor, sum);
                }
#pragma unroll
                for (int i = 1; i < SUB_BLOCK_WORDS; ++i) weights.quants[i - 1] = weights.quants[i];
            }
            total += sum;
        }
        return total;
    }

    // Makes the lane's results for one place anew, from the weights as they are stored.
    GYRE_INLINE void store_in_f32(const GemmParams& p, int own, int place, const Place* places) const {
        const int columns = p.matrices[first_matrix].columns;
        const i64 row = places[place].row;
        float gate = 0.0f;
#pragma unroll 1
        for (int half = 0; half < 2 && column(p, half) + own < columns; ++half) {
            const int at = column(p, half) + own;
            const float* const bias = p.matrices[matrix(p, half)].bias;
            float result = multiply_in_f32(p, half, own, place, places[place].factor) + (bias ? bias[at] : 0.0f);
            if (p.is_gated && half == 0) {
                gate = p.gate.of(result);
                continue;
            }
            if (p.is_gated) result *= gate;
            else if (p.residual) result += p.residual[row * p.residual_stride + at];
            p.matrices[first_matrix].results[row * columns + at] = result;
        }
    }

    GYRE_INLINE Overflows store(const GemmParams& p, int own, const Place* places, Sums& sums) const {
        // The loop takes this many places at a time, and moves the other sums down, which keeps its code short.
        constexpr int BATCH = 32, BATCH_SUMS = BATCH / 2;
        const int columns = p.matrices[first_matrix].columns, pair = threadIdx.x % 4 * 2;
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
        // A weight beyond F16 leaves no sum of its row finite, so the first place clears them all.
        const auto is_finite = [](float sum) { return fabsf(sum) <= 3.402823466e38f; };
        const bool may_overflow = !is_finite(sums[0] + sums[2]);
        Overflows left = 0;
#pragma unroll 1
        for (int first = pair; first - pair < rows.count; first += BATCH) {
            const auto place_of = [&](int i) { return first + i / 2 * 8 + i % 2; };
            const auto sum_of = [&](int i, int half) -> float& { return sums[i / 2 * 4 + 2 * half + i % 2]; };
            u32 overflows = 0;
            if (may_overflow) {
#pragma unroll
                for (int i = 0; i < BATCH / 4; ++i) overflows |= u32(place_of(i) < rows.count && !is_finite(sum_of(i, 0) + sum_of(i, 1))) << i;
                left |= Overflows(overflows) << first / BATCH * (BATCH / 4);
            }
            const auto is_stored = [&](int i, int half) { return inside[half] && place_of(i) < rows.count && !(overflows >> i & 1); };
            int result_rows[BATCH / 4];
#pragma unroll
            for (int i = 0; i < BATCH / 4; ++i) {
                const Place place = places[place_of(i)];
                result_rows[i] = place.row;
#pragma unroll
                for (int half = 0; half < 2; ++half) sum_of(i, half) = fmaf(sum_of(i, half), place.factor, biases[half]);
            }
            if (p.is_gated) {
#pragma unroll
                for (int i = 0; i < BATCH / 4; ++i) {
                    const float result = p.gate.of(sum_of(i, 0)) * sum_of(i, 1);
                    if (is_stored(i, 0)) results[i64(result_rows[i]) * columns] = result;
                }
            } else {
                // The results may be the residual itself, so no load could pass a store.
                if (p.residual) {
                    float terms[BATCH_SUMS];
#pragma unroll
                    for (int i = 0; i < BATCH_SUMS; ++i) {
                        terms[i] = is_stored(i / 2, i % 2) ? residual[result_rows[i / 2] * p.residual_stride + i % 2 * HALF] : 0.0f;
                    }
#pragma unroll
                    for (int i = 0; i < BATCH_SUMS; ++i) sum_of(i / 2, i % 2) += terms[i];
                }
#pragma unroll
                for (int i = 0; i < BATCH_SUMS; ++i) {
                    if (is_stored(i / 2, i % 2)) results[i64(result_rows[i / 2]) * columns + i % 2 * HALF] = sum_of(i / 2, i % 2);
                }
            }
#pragma unroll
            for (int i = 0; i + BATCH_SUMS < TILE_ROWS / 2; ++i) sums[i] = sums[i + BATCH_SUMS];
        }
        return left;
    }

    // Follows `finish`. It is apart so that it reads the tile anew, for which the sums leave no registers.
    GYRE_INLINE void store_overflows(const GemmParams& p, int own, const Place* places, Overflows left) const {
#pragma unroll 1
        for (int i = 0; left; ++i, left >>= 1) {
            if (left & 1) store_in_f32(p, own, threadIdx.x % 4 * 2 + i / 2 * 8 + i % 2, places);
        }
    }
};

// A block's way through its work. The dealing starts from the last block, so a block waits only for earlier ones,
// which the card has started by then.
struct Schedule {
    int tiles_down;
    int next_tile;
    int next_dealt_step;

    static GYRE_INLINE Schedule start(const GemmParams& p) { return {p.tiles_down(), int(blockIdx.x), int(gridDim.x - 1 - blockIdx.x) * p.dealt_steps}; }

    // Sets `tile` to the next part, if there is one.
    GYRE_INLINE bool take(const GemmParams& p, Tile& tile) {
        const int whole_tiles = tiles_down * p.column_tiles - p.dealt_tiles;
        const int steps_left = min(int(gridDim.x - blockIdx.x) * p.dealt_steps, p.dealt_tiles * p.steps) - next_dealt_step;
        int index = next_tile, first = 0, end = p.steps;
        if (next_tile < whole_tiles) {
            next_tile += gridDim.x;
        } else if (steps_left > 0) {
            index = whole_tiles + next_dealt_step / p.steps, first = next_dealt_step % p.steps;
            end = min(end, first + steps_left);
            next_dealt_step += end - first;
        } else {
            return false;
        }
        tile = Tile(p, tiles_down, index, first, end);
        return true;
    }
};
