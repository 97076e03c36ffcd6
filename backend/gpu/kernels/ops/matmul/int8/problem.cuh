// What all INT8 matmuls share: their argument, the order of their tiles, and how an accumulator becomes a result.
//
// A layer's matrices are tiled as one. Stacked matrices follow each other, each from a multiple of 32 columns. Gate and
// up alternate in strips of a few columns, so that a thread has both accumulators of each result.
#pragma once
#include "formats/four_bit.cuh"
#include "ops/moe/experts.cuh"
#include "tile/glu.cuh"

struct Int8Matrix {
    const i8* weights;
    // Either may be null.
    const float* scales;
    const float* bias;
    float* results;
    int n;
    // Among the layer's columns, and past them if it has no results of its own.
    int first_column;
};

struct Int8Params {
    // Only the kernels on tensor cores take more than one, or experts.
    Int8Matrix matrices[3];
    // With experts, quants and their scales lie at their rows' positions.
    SortedRows sorted;
    const i8* quants;
    const float* row_scales;
    // With split-K, each split stores its accumulators here, as [split][row][column], for `int8_epilogue`.
    int* partials;
    // Those of `gyre_ops::Int8Epilogue`, for one matrix. Each may be null.
    const float* shift;
    const float* gate;
    const float* residual;
    // A factor of 1 with a zero of -0 changes no bit.
    float factor;
    float zero;
    int has_epilogue;
    int has_glu;
    Glu glu;
    // 1 for a dense layer.
    int experts;
    // N counts the layer's columns, and is even unless a BLAS left the partials.
    int m, n, k;
    int splits;
    // The K of each split: a multiple of every kernel's K tile.
    int split_k;
    // The columns in a strip of the GEMM whose partials `int8_epilogue` reads.
    int strip;
    // Whether each even column of each row of results, and of the residual, is 8-byte aligned.
    int stores_pairs;
    // For the GEMV of four-bit weights.
    Codebook codebook;
};

// Where one of the layer's columns lies. That may be past the end of the matrix.
struct Place {
    int matrix;
    int column;

    GYRE_INLINE Place(const Int8Params& p, u32 layer_column, u32 strip) {
        matrix = (layer_column >= p.matrices[1].first_column) + (layer_column >= p.matrices[2].first_column);
        column = layer_column - p.matrices[matrix].first_column;
        if (p.has_glu) matrix = layer_column / strip % 2, column = layer_column / (2 * strip) * strip + layer_column % strip;
    }
};

// What turns the accumulators of one column into results.
struct alignas(8) ColumnTerms {
    float scale;
    float bias;
};

// A row or column past the end stands for the last one, so that only stores need a check.
GYRE_INLINE float row_scale(const Int8Params& p, int row) { return p.row_scales[min(row, p.m - 1)]; }

GYRE_INLINE ColumnTerms column_terms(const Int8Matrix& matrix, int column, int expert = 0) {
    column = min(column, matrix.n - 1);
    // Adding -0 changes no value, not even the sign of a zero.
    return {matrix.scales ? matrix.scales[i64(expert) * matrix.n + column] : 1.0f, matrix.bias ? matrix.bias[column] : -0.0f};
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
        : shift(p.shift ? p.shift[min(column, p.matrices[0].n - 1)] : -0.0f), gate(p.gate ? p.gate[min(column, p.matrices[0].n - 1)] : 1.0f) {}

    GYRE_INLINE float of(const Int8Params& p, float y) const { return ((y * p.factor + p.zero) + shift) * gate; }
};

// Applies the fused epilogue to one result.
GYRE_INLINE float finish(const Int8Params& p, int row, int column, float y) {
    if (!p.has_epilogue) return y;
    y = ColumnEpilogue(p, column).of(p, y);
    return p.residual ? y + p.residual[i64(row) * p.matrices[0].n + column] : y;
}

// Stores one accumulator of a layer with one matrix, if it lies within the result.
GYRE_INLINE void store_acc(const Int8Params& p, int split, int row, int column, int sum, float scale, ColumnTerms terms) {
    const Int8Matrix& matrix = p.matrices[0];
    if (row >= p.m || column >= matrix.n) return;
    if (p.splits > 1) {
        p.partials[(i64(split) * p.m + row) * p.n + column] = sum;
    } else {
        matrix.results[i64(row) * matrix.n + column] = finish(p, row, column, dequantize(sum, scale, terms));
    }
}

constexpr int SWIZZLE_ROWS = 2048;

// One CTA's output tile and range of K.
struct Tile {
    // With experts, these two are positions.
    int row;
    int end_row;
    int column;
    int split = 0;
    int start = 0;
    int end;
    // Rows that name no expert meet the first, with scales of zero.
    int expert = 0;
    bool has_weights = true;
    bool is_sorted;

    // How many tiles a layer with experts has.
    static GYRE_INLINE int sorted_count(const Int8Params& p, int tile_columns) { return *p.sorted.tile_count * divide_up(p.n, tile_columns); }

    // The threadblock swizzle: tiles are numbered down a group of rows, then across it. Those that run together then
    // cover a near square, and find most of their operands in the L2 cache.
    GYRE_INLINE Tile(const Int8Params& p, int index, int tile_rows, int tile_columns, bool is_sorted = false) : is_sorted(is_sorted) {
        const int down = divide_up(p.m, tile_rows), across = divide_up(p.n, tile_columns);
        if (is_sorted) {
            const RowTile rows = p.sorted.tiles[index / across];
            row = rows.first, end_row = row + rows.count, column = index % across * tile_columns;
            has_weights = rows.expert < p.experts, expert = has_weights ? rows.expert : 0;
        } else {
            const int group = SWIZZLE_ROWS / tile_rows;
            split = index / (down * across);
            index -= split * down * across;
            const int top = index / (group * across) * group;
            const int height = min(group, down - top);
            index -= top * across;
            row = (top + index % height) * tile_rows, end_row = p.m;
            column = index / height * tile_columns;
        }
        start = split * p.split_k;
        end = min(start + p.split_k, p.k);
    }

    // These count from the tile's corner.
    GYRE_INLINE int input_row(int r) const { return min(row + r, end_row - 1); }
    GYRE_INLINE float row_scale(const Int8Params& p, int r) const { return has_weights ? p.row_scales[input_row(r)] : 0.0f; }
    // Negative past the end.
    GYRE_INLINE int result_row(const Int8Params& p, int r) const { return row + r >= end_row ? -1 : is_sorted ? p.sorted.rows[row + r] : row + r; }

    GYRE_INLINE ColumnTerms terms(const Int8Params& p, int c, int strip) const {
        const Place at(p, column + c, strip);
        return has_weights ? column_terms(p.matrices[at.matrix], at.column, expert) : ColumnTerms{0.0f, 0.0f};
    }
};
