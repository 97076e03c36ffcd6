// A sum of outer products in F32. A tile's columns come from the first factor, and its rows from the second.
#include "tile/outer_tile.cuh"

struct OutProdParams {
    const u8* a;
    const u8* b;
    float* results;
    // In bytes. The rows of `a` are contiguous.
    i64 a_strides[3], b_strides[4];
    // The first thread of this launch.
    i64 first;
    int m, n, k, planes;
    // How many planes and volumes of `b` share one of `a`.
    int shares[2];
};

GYRE_KERNEL(OUTER_THREADS, 2) gyre_out_prod(const OutProdParams p) {
    __shared__ OuterTile tile;
    begin_kernel();
    const int across = divide_up(p.n, OUTER_SIDE), down = divide_up(p.m, OUTER_SIDE);
    const i64 index = p.first / OUTER_THREADS + blockIdx.x;
    const int first_column = index % across * OUTER_SIDE, first_row = index / across % down * OUTER_SIDE;
    const int matrix = index / across / down, plane = matrix % p.planes, volume = matrix / p.planes;
    const u8* const a = p.a + plane / p.shares[0] * p.a_strides[1] + volume / p.shares[1] * p.a_strides[2];
    const u8* const b = p.b + plane * p.b_strides[2] + volume * p.b_strides[3];

    // Neighbouring threads read along whichever axis of `b` is the finer.
    const bool is_along_k = p.b_strides[1] < p.b_strides[0];
    const int column = threadIdx.x % OUTER_SIDE, a_step = threadIdx.x / OUTER_SIDE;
    const int row = is_along_k ? threadIdx.x / OUTER_LOADS : column, b_step = is_along_k ? threadIdx.x % OUTER_LOADS : a_step;
    const u8* const a_column = a + i64(min(first_column + column, p.n - 1)) * 4;
    const u8* const b_column = b + min(first_row + row, p.m - 1) * p.b_strides[0];

    float acc[4][4] = {}, as[OUTER_LOADS], bs[OUTER_LOADS];
    tile.multiply(
        acc, p.k,
        [&](int start) {
            const auto load = [&](const u8* values, i64 stride, int k) { return k < p.k ? *reinterpret_cast<const float*>(values + k * stride) : 0.0f; };
#pragma unroll
            for (int i = 0; i < OUTER_LOADS; ++i) {
                as[i] = load(a_column, p.a_strides[0], start + a_step + OUTER_LOADS * i);
                bs[i] = load(b_column, p.b_strides[1], start + b_step + OUTER_LOADS * i);
            }
        },
        [&] {
#pragma unroll
            for (int i = 0; i < OUTER_LOADS; ++i) tile.set_column(a_step + OUTER_LOADS * i, column, as[i]), tile.set_row(b_step + OUTER_LOADS * i, row, bs[i]);
        });

#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const int r = first_row + OuterTile::row(i / 4), c = first_column + OuterTile::column(i % 4);
        if (r < p.m && c < p.n) p.results[(i64(matrix) * p.m + r) * p.n + c] = acc[i / 4][i % 4];
    }
}
