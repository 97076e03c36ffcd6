// The epilogue of the INT8 GEMMs on tensor cores, which stores a lane's MMA accumulators.
#pragma once
#include "arch/mma.cuh"
#include "ops/matmul/int8/problem.cuh"

// A lane's accumulators in a row come in pairs of neighbours. Pair `c` starts so many columns after its first.
constexpr int ATOM_PAIRS = MmaLayout::LANE_COLUMNS / 2;
static_assert(MmaLayout::ADJACENT_COLUMNS == MmaLayout::LANE_COLUMNS, "a lane's columns of an atom are adjacent");
constexpr GYRE_INLINE int pair_offset(int c) { return MmaLayout::N * (c / ATOM_PAIRS) + c % ATOM_PAIRS * 2; }

// Where a lane's results of one strip go.
template <int Rows>
struct StripTarget {
    const int (&rows)[Rows];
    // At the lane's first column.
    float* results;
    int n;
    // The columns from there on.
    int room;

    GYRE_INLINE StripTarget(const Int8Params& p, const int (&rows)[Rows], int layer_column, int strip) : rows(rows) {
        const Place at(p, layer_column, strip);
        results = p.matrices[at.matrix].results + at.column, n = p.matrices[at.matrix].n, room = n - at.column;
    }

    GYRE_INLINE bool holds(int r, int offset) const { return rows[r] >= 0 && offset < room; }

    GYRE_INLINE void store_pairs(int offset, const float2 (&values)[Rows]) const {
#pragma unroll
        for (int r = 0; r < Rows; ++r) {
            if (holds(r, offset)) *reinterpret_cast<float2*>(results + i64(rows[r]) * n + offset) = values[r];
        }
    }

    GYRE_INLINE void store_singly(int offset, const float2 (&values)[Rows]) const {
#pragma unroll
        for (int r = 0; r < Rows; ++r) {
            if (holds(r, offset)) results[i64(rows[r]) * n + offset] = values[r].x;
            if (holds(r, offset + 1)) results[i64(rows[r]) * n + offset + 1] = values[r].y;
        }
    }
};

// From an even column of a row of results on. Where there is none it is -0, which changes no value.
GYRE_INLINE float2 residual_pair(const Int8Params& p, int row, int column) {
    const int n = p.matrices[0].n;
    return p.residual && row >= 0 && column < n ? *reinterpret_cast<const float2*>(p.residual + i64(row) * n + column) : make_float2(-0.0f, -0.0f);
}

// `acc(r, c)` gives a pair of neighbours, in row `rows[r]` of the results and from the layer's column `column + pair_offset(c)`.
// `residual(r, c)` gives theirs, and `terms(offset)` describes column `column + offset`. Within a batch of pairs, the
// epilogue's loads wait for no store, so `Batch` is as wide as the registers allow.
template <int Pairs, int Strip, int Batch, int Rows, class Acc, class Terms, class Residual>
GYRE_INLINE void store_fragments(const Int8Params& p, int split, const int (&rows)[Rows], const float (&scales)[Rows], int column, Acc acc, Terms terms, Residual residual) {
    constexpr int STRIP_PAIRS = Strip / MmaLayout::N * ATOM_PAIRS;
    static_assert(Pairs % (2 * STRIP_PAIRS) == 0 && STRIP_PAIRS % Batch == 0, "a lane has both strips of gate and up, in whole batches");
    const auto dequantize_pairs = [&](float2 (&results)[Rows], int c) {
        const ColumnTerms even = terms(pair_offset(c)), odd = terms(pair_offset(c) + 1);
#pragma unroll
        for (int r = 0; r < Rows; ++r) {
            const int2 pair = acc(r, c);
            results[r] = make_float2(dequantize(pair.x, scales[r], even), dequantize(pair.y, scales[r], odd));
        }
    };

    if (p.splits > 1) {
#pragma unroll
        for (int r = 0; r < Rows; ++r) {
            int* const to = p.partials + (i64(split) * p.m + rows[r]) * p.n + column;
            const int room = rows[r] >= 0 ? p.n - column : 0;
#pragma unroll
            for (int c = 0; c < Pairs; ++c) {
                if (pair_offset(c) < room) *reinterpret_cast<int2*>(to + pair_offset(c)) = acc(r, c);
            }
        }
        return;
    }
    // The planner gives a GLU or an epilogue only to results that are stored in pairs.
    if (p.has_glu) {
#pragma unroll
        for (int strip = 0; strip < Pairs; strip += 2 * STRIP_PAIRS) {
            const StripTarget<Rows> to(p, rows, column + pair_offset(strip), Strip);
#pragma unroll
            for (int c = 0; c < STRIP_PAIRS; ++c) {
                float2 gate[Rows], up[Rows];
                dequantize_pairs(gate, strip + c), dequantize_pairs(up, strip + STRIP_PAIRS + c);
#pragma unroll
                for (int r = 0; r < Rows; ++r) up[r] = make_float2(p.glu.of(gate[r].x) * up[r].x, p.glu.of(gate[r].y) * up[r].y);
                to.store_pairs(pair_offset(c), up);
            }
        }
        return;
    }
#pragma unroll
    for (int strip = 0; strip < Pairs; strip += STRIP_PAIRS) {
        const StripTarget<Rows> to(p, rows, column + pair_offset(strip), Strip);
#pragma unroll
        for (int first = 0; first < STRIP_PAIRS; first += Batch) {
            float2 results[Batch][Rows];
#pragma unroll
            for (int c = 0; c < Batch; ++c) dequantize_pairs(results[c], strip + first + c);
            if (!p.stores_pairs) {
#pragma unroll
                for (int c = 0; c < Batch; ++c) to.store_singly(pair_offset(first + c), results[c]);
                continue;
            }
            if (p.has_epilogue) {
#pragma unroll
                for (int c = 0; c < Batch; ++c) {
                    const int offset = pair_offset(first + c);
                    const ColumnEpilogue even(p, column + pair_offset(strip) + offset), odd(p, column + pair_offset(strip) + offset + 1);
#pragma unroll
                    for (int r = 0; r < Rows; ++r) {
                        const float2 addend = residual(r, strip + first + c);
                        results[c][r] = make_float2(even.of(p, results[c][r].x) + addend.x, odd.of(p, results[c][r].y) + addend.y);
                    }
                }
            }
#pragma unroll
            for (int c = 0; c < Batch; ++c) to.store_pairs(pair_offset(first + c), results[c]);
        }
    }
}
