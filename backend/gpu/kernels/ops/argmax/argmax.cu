// Argmax of F32 rows. A CTA searches one row, or one part of a row, at a time.
#include "tile/reduce.cuh"
#include "tile/row_parts.cuh"
#include "tile/sort_key.cuh"

constexpr int MAX_THREADS = 1024;

struct ArgmaxParams {
    const u8* x;
    int* results;
    // The best entry of each part. The second launch searches these as its rows, and has no `x`.
    u64* partials;
    Indexer x_rows;
    RowParts split;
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
    for (i64 index = blockIdx.x; index < p.split.count; index += gridDim.x) {
        const RowPart part = p.split.at(index);
        u64 best = 0;
        if (p.x) {
            const float* x = reinterpret_cast<const float*>(p.x + p.x_rows.offset(part.row));
#pragma unroll 4
            for (u32 column = part.start + threadIdx.x; column < u32(part.end); column += blockDim.x) {
                const float value = x[column];
                const u64 entry = value == value ? u64(sort_key(value, 0)) << 32 | column : 0;
                best = entry > best ? entry : best;
            }
        } else {
            for (int at = threadIdx.x; at < part.end; at += blockDim.x) {
                const u64 entry = p.partials[index * part.end + at];
                best = entry > best ? entry : best;
            }
        }
        best = cta_reduce<LargestKey>(best);
        if (threadIdx.x == 0 && p.split.is_partial) p.partials[index] = best;
        else if (threadIdx.x == 0) p.results[index] = int(u32(best));
        // The next row's reduction uses the same shared memory.
        __syncthreads();
    }
}
