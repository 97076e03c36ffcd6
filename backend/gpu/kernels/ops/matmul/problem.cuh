// Which weights and which activations each output row of a matmul meets, whatever their types.
//
// Without experts, results come in groups of M rows that share a matrix of weights, and `blockIdx.z` is the group. With
// experts there is one group, and each row names its matrix.
#pragma once
#include "ops/moe/experts.cuh"

struct Matmul {
    const u8* weights;
    // Of the weights' rows, planes and volumes.
    i64 strides[3];
    float* results;
    ExpertIds expert_ids;
    // For the GEMMs.
    SortedRows sorted;
    // M counts the rows of one group.
    int m, n, k;
    u32 first_group;
    // Matrices in a volume of weights, and volumes of results that share one.
    u32 planes;
    u32 volume_repeat;
};

// The matrix that a block multiplies by. A row that names no expert gets zeros.
struct Matrix {
    const u8* data;
    int expert;
    bool exists;

    GYRE_INLINE Matrix(const Matmul& p, int named) : exists(u32(named) < p.planes) {
        expert = exists ? named : 0;
        data = p.weights + expert * p.strides[1];
        if (const u32 group = p.first_group + blockIdx.z) data += group % p.planes * p.strides[1] + group / p.planes / p.volume_repeat * p.strides[2];
    }

    GYRE_INLINE const u8* row(const Matmul& p, int column) const { return data + column * p.strides[0]; }
};

// `row` counts within the block's group. One past the end stands for the last.
GYRE_INLINE u32 input_row(const Matmul& p, int row) { return p.expert_ids.input(blockIdx.z * p.m + min(row, p.m - 1)); }
GYRE_INLINE float& result_at(const Matmul& p, int row, int column) { return p.results[i64(blockIdx.z * p.m + row) * p.n + column]; }

// A warp's outputs in a GEMV. `Rows` is 1 with experts.
template <int Rows, int Columns, int Warps>
struct WarpTile {
    static_assert(Rows * Columns <= WARP, "each sum is stored by a lane of its own");

    const int lane = threadIdx.x % WARP;
    const int first_row = blockIdx.y * Rows;
    const int first_column = (blockIdx.x * Warps + threadIdx.x / WARP) * Columns;

    GYRE_INLINE Matrix matrix(const Matmul& p) const { return Matrix(p, p.expert_ids.ids ? p.expert_ids.expert(first_row) : 0); }
    GYRE_INLINE int column(const Matmul& p, int c) const { return min(first_column + c, p.n - 1); }

    // Reduces over the lanes, and stores each result with `bias(column)`.
    template <class Bias>
    GYRE_INLINE void store(const Matmul& p, const float (&acc)[Rows][Columns], Bias bias) const {
        float mine = 0.0f;
#pragma unroll
        for (int i = 0; i < Rows * Columns; ++i) {
            const float total = lane_sum(acc[i / Columns][i % Columns]);
            if (lane == i) mine = total;
        }
        const int row = first_row + lane / Columns, column = first_column + lane % Columns;
        if (lane < Rows * Columns && row < p.m && column < p.n) result_at(p, row, column) = mine + bias(column);
    }
};
