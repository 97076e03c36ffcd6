// Sorts each tile of a row with a bitonic network. A thread holds consecutive keys, and exchanges them by shuffles within
// its warp and through shared memory beyond it. A CTA has a power of two of threads, and enough to hold its tile.
#include "ops/sort/keys.cuh"

constexpr int MAX_THREADS = 512, THREAD_KEYS = 4;
#define FOR_EACH_KEY _Pragma("unroll") for (int i = 0; i < THREAD_KEYS; ++i)

GYRE_KERNEL(MAX_THREADS, 2) gyre_sort_tiles(const SortParams p) {
    __shared__ u64 exchanged[THREAD_KEYS][MAX_THREADS];
    const KeyRow row(p);
    const u32 start = row.part * (MAX_THREADS * THREAD_KEYS), first = threadIdx.x * THREAD_KEYS;
    const u32 length = min(p.length - start, u32(MAX_THREADS * THREAD_KEYS));
    begin_kernel();

    u64 keys[THREAD_KEYS];
    FOR_EACH_KEY {
        const u32 at = start + min(first + i, length - 1);
        const u64 key = p.keys ? row.keys[at] : KeyRow::key_of(p, row.x[at], at);
        keys[i] = first + i < length ? key : NO_KEY;
    }
    // Sorted sequences of `size` keys ascend and descend by turns.
    for (u32 size = 2; size / 2 < length; size *= 2) {
        for (u32 distance = size / (2 * THREAD_KEYS); distance > 0; distance /= 2) {
            u64 others[THREAD_KEYS];
            if (distance < WARP) {
                FOR_EACH_KEY others[i] = shuffle_xor(keys[i], int(distance));
            } else {
                __syncthreads();
                FOR_EACH_KEY exchanged[i][threadIdx.x] = keys[i];
                __syncthreads();
                FOR_EACH_KEY others[i] = exchanged[i][threadIdx.x ^ distance];
            }
            const bool keeps_lower = !(threadIdx.x & distance) == !(first & size);
            FOR_EACH_KEY keys[i] = (others[i] < keys[i]) == keeps_lower ? others[i] : keys[i];
        }
#pragma unroll
        for (int stride = THREAD_KEYS / 2; stride > 0; stride /= 2) {
            FOR_EACH_KEY {
                if (i & stride) continue;
                const u64 low = keys[i], high = keys[i | stride];
                const bool swaps = u32(stride) < size && (high < low) == !((first + i) & size);
                keys[i] = swaps ? high : low, keys[i | stride] = swaps ? low : high;
            }
        }
    }
    FOR_EACH_KEY if (first + i < length) row.put(p, start + first + i, keys[i]);
}
