// Argmax of F32 rows. A CTA searches one row at a time.
#include "tile/indexer.cuh"
#include "tile/reduce.cuh"
#include "tile/sort_key.cuh"

constexpr int MAX_THREADS = 1024;

struct ArgmaxParams {
    const u8* x;
    int* results;
    Indexer x_rows;
    i64 rows;
    u32 width;
};

// A value's sort key is the high word and its column the low one, so the last of equal values wins.
struct LargestKey {
    static GYRE_INLINE u64 over_warp(u64 entry) {
        const u32 own = u32(entry >> 32), key = warp_max(own);
        return u64(key) << 32 | warp_max(own == key ? u32(entry) : 0);
    }
};

GYRE_KERNEL(MAX_THREADS, 1) gyre_argmax(const ArgmaxParams p) {
    begin_kernel();
    for (i64 row = blockIdx.x; row < p.rows; row += gridDim.x) {
        const float* x = reinterpret_cast<const float*>(p.x + p.x_rows.offset(row));
        u64 best = 0;
#pragma unroll 16
        for (u32 column = threadIdx.x; column < p.width; column += blockDim.x) {
            const float value = x[column];
            const u64 entry = value == value ? u64(sort_key(value, 0)) << 32 | column : 0;
            best = entry > best ? entry : best;
        }
        best = cta_reduce<LargestKey>(best);
        if (threadIdx.x == 0) p.results[row] = int(u32(best));
        // The next row's reduction uses the same shared memory.
        __syncthreads();
    }
}
