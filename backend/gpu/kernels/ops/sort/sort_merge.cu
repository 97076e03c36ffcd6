// Merges each RUNS sorted runs of a row into one. A thread takes one key, and counts the lower keys in each of the other
// runs by binary search. Neighbouring threads take nearly the same path, so the searches stay in the cache.
#include "ops/sort/keys.cuh"

constexpr int THREADS = 256, RUNS = 4;

GYRE_KERNEL(THREADS, 4) gyre_sort_merge(const SortParams p) {
    const KeyRow row(p);
    const u32 index = row.part * THREADS + threadIdx.x, own_start = index & ~(p.run - 1);
    begin_kernel();
    if (index >= p.length) return;
    const u64 key = row.keys[index];
    u32 lower[RUNS] = {index - own_start};
    for (u32 step = p.run; step > 0; step /= 2) {
#pragma unroll
        for (int other = 1; other < RUNS; ++other) {
            const u32 probe = lower[other] + step, at = (own_start ^ other * p.run) + probe - 1;
            // A probe outside the run reads the thread's own key, which is not lower.
            if (row.keys[probe <= p.run && at < p.length ? at : index] < key) lower[other] = probe;
        }
    }
    u32 position = index & ~(RUNS * p.run - 1);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) position += lower[run];
    row.put(p, position, key);
}
