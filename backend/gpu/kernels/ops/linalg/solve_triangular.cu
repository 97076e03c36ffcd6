// Blocked forward substitution. A CTA solves 32 columns, a lane each, for a block of rows at a time. All its warps
// subtract what the earlier blocks contribute, and then the first warp substitutes within the block, in registers.
#include "arch/primitives.cuh"

constexpr int THREADS = 256;
constexpr int BLOCK = WARP;
constexpr int WARP_ROWS = BLOCK / (THREADS / WARP);

struct SolveTriangularParams {
    const float* matrices;
    const float* sides;
    float* results;
    // The first thread of this launch.
    i64 first;
    int n, width;
};

GYRE_KERNEL(THREADS, 2) gyre_solve_triangular(const SolveTriangularParams p) {
    __shared__ float factors[BLOCK][BLOCK], known[BLOCK][WARP];
    begin_kernel();
    const int lane = threadIdx.x % WARP, warp_row = threadIdx.x / WARP * WARP_ROWS, strips = divide_up(p.width, WARP);
    const i64 task = p.first / THREADS + blockIdx.x, matrix_row = task / strips * p.n;
    const int column = task % strips * WARP + lane;
    const bool has_column = column < p.width;
    const auto place = [&](int row) { return (matrix_row + row) * p.width + column; };

    for (int first = 0; first < p.n; first += BLOCK) {
        float sums[WARP_ROWS] = {};
        for (int earlier = 0;; earlier += BLOCK) {
            __syncthreads();
#pragma unroll
            for (int r = 0; r < WARP_ROWS; ++r) {
                // The identity continues the matrix past its last row.
                const int row = first + warp_row + r, at = earlier + lane;
                factors[warp_row + r][lane] = row < p.n && at <= row ? p.matrices[(matrix_row + row) * p.n + at] : float(at == row);
                float value = 0.0f;
                if (has_column && earlier < first) value = p.results[place(earlier + warp_row + r)];
                if (has_column && earlier == first && row < p.n) value = p.sides[place(row)] - sums[r];
                known[warp_row + r][lane] = value;
            }
            __syncthreads();
            if (earlier == first) break;
#pragma unroll 8
            for (int k = 0; k < BLOCK; ++k) {
#pragma unroll
                for (int r = 0; r < WARP_ROWS; ++r) sums[r] = fmaf(factors[warp_row + r][k], known[k][lane], sums[r]);
            }
        }
        if (warp_row > 0) continue;
        float x[BLOCK];
#pragma unroll
        for (int r = 0; r < BLOCK; ++r) {
            float sum = 0.0f;
#pragma unroll
            for (int k = 0; k < r; ++k) sum = fmaf(factors[r][k], x[k], sum);
            x[r] = (known[r][lane] - sum) / factors[r][r];
            if (has_column && first + r < p.n) p.results[place(first + r)] = x[r];
        }
    }
}
