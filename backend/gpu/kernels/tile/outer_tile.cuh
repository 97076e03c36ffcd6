// The inner loop of the F32 GEMMs that gather their operands value by value. For each step of K, a thread adds the
// outer product of four rows and four columns.
#pragma once
#include "arch/primitives.cuh"

constexpr int OUTER_THREADS = 256;
// A CTA tile has this many rows, and this many columns.
constexpr int OUTER_SIDE = 64;
constexpr int OUTER_K = 16;
// What a thread loads of each operand for a K tile.
constexpr int OUTER_LOADS = OUTER_SIDE * OUTER_K / OUTER_THREADS;

// It lies in shared memory.
struct OuterTile {
    // The spare vector spreads the steps of K over the banks.
    float4 rows[OUTER_K][OUTER_SIDE / 4 + 1], columns[OUTER_K][OUTER_SIDE / 4];

    // The tile's row and column for a thread's accumulator [r][c].
    static GYRE_INLINE int row(int r) { return threadIdx.x / (OUTER_SIDE / 4) * 4 + r; }
    static GYRE_INLINE int column(int c) { return threadIdx.x % (OUTER_SIDE / 4) * 4 + c; }

    GYRE_INLINE void set_row(int k, int row, float value) { reinterpret_cast<float*>(rows[k])[row] = value; }
    GYRE_INLINE void set_column(int k, int column, float value) { reinterpret_cast<float*>(columns[k])[column] = value; }

    // `fetch(k)` starts the loads of the K tile from `k` on, which are in flight while the one before is multiplied.
    // `deposit()` puts them here. Both are called by all threads together.
    template <class Fetch, class Deposit>
    GYRE_INLINE void multiply(float (&acc)[4][4], int k_size, Fetch fetch, Deposit deposit) {
        fetch(0);
#pragma unroll 1
        for (int next = OUTER_K; next < k_size + OUTER_K; next += OUTER_K) {
            deposit();
            __syncthreads();
            if (next < k_size) fetch(next);
#pragma unroll 4
            for (int k = 0; k < OUTER_K; ++k) {
                const float4 a = rows[k][row(0) / 4], b = columns[k][column(0) / 4];
                const float as[4] = {a.x, a.y, a.z, a.w}, bs[4] = {b.x, b.y, b.z, b.w};
#pragma unroll
                for (int i = 0; i < 16; ++i) acc[i / 4][i % 4] = fmaf(as[i / 4], bs[i % 4], acc[i / 4][i % 4]);
            }
            __syncthreads();
        }
    }
};
