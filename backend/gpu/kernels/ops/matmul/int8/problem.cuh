// What all INT8 matmuls share: their argument, the order of their tiles, and their epilogue.
#pragma once
#include "arch/primitives.cuh"

struct Int8Params {
    const i8* weights;
    const i8* quants;
    const float* row_scales;
    // Either may be null.
    const float* weight_scales;
    const float* bias;
    float* results;
    // With split-K, each split stores its accumulators here, as [split][row][column], for `int8_epilogue`.
    int* partials;
    // Those of `gyre_ops::Int8Epilogue`. Each may be null.
    const float* shift;
    const float* gate;
    const float* residual;
    // A factor of 1 with a zero of -0 changes no bit.
    float factor;
    float zero;
    int has_epilogue;
    int m, n, k;
    int splits;
    // The K of each split: a multiple of every kernel's K tile.
    int split_k;
    // Whether each even column of each row of results, and of the residual, is 8-byte aligned.
    int stores_pairs;
};

// What turns the accumulators of one column into results.
struct alignas(8) ColumnTerms {
    float scale;
    float bias;
};

// A row or column past the end stands for the last one, so that only stores need a check.
GYRE_INLINE float row_scale(const Int8Params& p, int row) { return p.row_scales[min(row, p.m - 1)]; }

GYRE_INLINE ColumnTerms column_terms(const Int8Params& p, int column) {
    column = min(column, p.n - 1);
    // Adding -0 changes no value, not even the sign of a zero.
    return {p.weight_scales ? p.weight_scales[column] : 1.0f, p.bias ? p.bias[column] : -0.0f};
}

// Kernels are compiled without contraction, so this rounds after each step, as the definition does.
GYRE_INLINE float dequantize(int sum, float row_scale, ColumnTerms column) {
    return (float(sum) * row_scale) * column.scale + column.bias;
}

// The epilogue of one column, but for the residual. A step that it lacks adds -0 or multiplies by 1.
struct ColumnEpilogue {
    float shift;
    float gate;

    GYRE_INLINE ColumnEpilogue(const Int8Params& p, int column)
        : shift(p.shift ? p.shift[min(column, p.n - 1)] : -0.0f), gate(p.gate ? p.gate[min(column, p.n - 1)] : 1.0f) {}

    GYRE_INLINE float of(const Int8Params& p, float y) const { return ((y * p.factor + p.zero) + shift) * gate; }
};

// Applies the fused epilogue to one result.
GYRE_INLINE float finish(const Int8Params& p, int row, int column, float y) {
    if (!p.has_epilogue) return y;
    y = ColumnEpilogue(p, column).of(p, y);
    return p.residual ? y + p.residual[i64(row) * p.n + column] : y;
}

constexpr int SWIZZLE_ROWS = 2048;

// One CTA's output tile and range of K.
struct Tile {
    int row;
    int column;
    int split;
    int start;
    int end;

    // The threadblock swizzle: tiles are numbered down a group of rows, then across it. Those that run together then
    // cover a near square, and find most of their operands in the L2 cache.
    GYRE_INLINE Tile(const Int8Params& p, int index, int tile_rows, int tile_columns) {
        const int down = divide_up(p.m, tile_rows), across = divide_up(p.n, tile_columns);
        const int group = SWIZZLE_ROWS / tile_rows;
        split = index / (down * across);
        index -= split * down * across;
        const int top = index / (group * across) * group;
        const int height = min(group, down - top);
        index -= top * across;
        row = (top + index % height) * tile_rows;
        column = index / height * tile_columns;
        start = split * p.split_k;
        end = min(start + p.split_k, p.k);
    }
};

// Stores one accumulator, if it lies within the result.
GYRE_INLINE void store_acc(const Int8Params& p, int split, int row, int column, int sum, float scale, ColumnTerms terms) {
    if (row >= p.m || column >= p.n) return;
    if (p.splits > 1) {
        p.partials[(i64(split) * p.m + row) * p.n + column] = sum;
    } else {
        p.results[i64(row) * p.n + column] = finish(p, row, column, dequantize(sum, scale, terms));
    }
}

// Stores a lane's MMA accumulators: `acc(r, c)` gives a pair of neighbours, in row `row + row_of(r)` from column
// `column + 8c`. `terms(offset)` describes column `column + offset`.
template <int Rows, int Pairs, class Acc, class RowOf, class Terms>
GYRE_INLINE void store_fragments(const Int8Params& p, int split, int row, int column, const float (&scales)[Rows], Acc acc,
                                 RowOf row_of, Terms terms) {
    if (p.stores_pairs && p.splits == 1) {
        const i64 corner = i64(row) * p.n + column;
        const auto is_inside = [&](int r, int c) { return row + row_of(r) < p.m && column + 8 * c < p.n; };
        // Within a batch of columns, the epilogue's loads wait for no store. The batch is as wide as the registers
        // allow.
        constexpr int BATCH = Rows > 4 ? 1 : Pairs == 16 ? 4 : 2;
#pragma unroll
        for (int first = 0; first < Pairs; first += BATCH) {
            float2 results[BATCH][Rows];
#pragma unroll
            for (int c = 0; c < BATCH; ++c) {
                const ColumnTerms even = terms(8 * (first + c)), odd = terms(8 * (first + c) + 1);
#pragma unroll
                for (int r = 0; r < Rows; ++r) {
                    const int2 pair = acc(r, first + c);
                    results[c][r] = make_float2(dequantize(pair.x, scales[r], even), dequantize(pair.y, scales[r], odd));
                }
            }
            if (p.has_epilogue) {
#pragma unroll
                for (int c = 0; c < BATCH; ++c) {
                    const ColumnEpilogue even(p, column + 8 * (first + c)), odd(p, column + 8 * (first + c) + 1);
#pragma unroll
                    for (int r = 0; r < Rows; ++r) {
                        const float* const from = p.residual + corner + i64(row_of(r)) * p.n + 8 * (first + c);
                        float2 residual = make_float2(-0.0f, -0.0f);
                        if (p.residual && is_inside(r, first + c)) residual = *reinterpret_cast<const float2*>(from);
                        results[c][r] = make_float2(even.of(p, results[c][r].x) + residual.x, odd.of(p, results[c][r].y) + residual.y);
                    }
                }
            }
#pragma unroll
            for (int i = 0; i < BATCH * Rows; ++i) {
                const int c = i / Rows, r = i % Rows;
                float* const to = p.results + corner + i64(row_of(r)) * p.n + 8 * (first + c);
                if (is_inside(r, first + c)) *reinterpret_cast<float2*>(to) = results[c][r];
            }
        }
        return;
    }
    // The planner gives an epilogue only to results that take the way above.
    const bool is_partial = p.splits > 1;
    int* const base = is_partial ? p.partials + i64(split) * p.m * p.n : reinterpret_cast<int*>(p.results);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
        int* const to = base + i64(row + row_of(r)) * p.n + column;
        const int room = row + row_of(r) < p.m ? p.n - column : 0;
#pragma unroll
        for (int c = 0; c < 2 * Pairs; ++c) {
            const int offset = c / 2 * 8 + c % 2;
            const int value = c % 2 ? acc(r, c / 2).y : acc(r, c / 2).x;
            if (offset < room) to[offset] = is_partial ? value : __float_as_int(dequantize(value, scales[r], terms(offset)));
        }
    }
}
