// Radix select: a CTA keeps the `count` lowest keys of its part of a row, in any order.
//
// A histogram of the next digit narrows the range of keys in which the last of them lies. Once shared memory can hold that
// range, the search goes on there, so most rows are read twice.
#include "ops/sort/keys.cuh"
#include "tile/reduce.cuh"

constexpr int THREADS = 1024, DIGIT_BITS = 12, THREAD_BUCKETS = (1 << DIGIT_BITS) / THREADS;
constexpr u32 MAX_HELD = 3840;
// Loads that a thread has in flight.
constexpr int BATCH = 8;

template <class Load, class Visit>
GYRE_INLINE void in_batches(u32 start, u32 end, Load load, Visit visit) {
    for (u32 first = start + threadIdx.x; first < end; first += BATCH * THREADS) {
        decltype(load(first)) items[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) items[i] = load(min(first + i * THREADS, end - 1));
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            if (first + i * THREADS < end) visit(items[i], first + i * THREADS);
        }
    }
}

// The keys that are still searched: a part of a row, or those of it that are held in shared memory.
struct Keys {
    KeyRow row;
    u32 start, end;
    const u64* held;
    const u32& held_count;
    bool are_held = false;

    template <class Visit>
    GYRE_INLINE void for_each(const SortParams& p, Visit visit) const {
        if (are_held) {
            for (u32 at = threadIdx.x; at < held_count; at += THREADS) visit(held[at]);
        } else if (p.keys) {
            in_batches(start, end, [&](u32 at) { return row.keys[at]; }, [&](u64 key, u32) { visit(key); });
        } else {
            in_batches(start, end, [&](u32 at) { return row.x[at]; }, [&](float value, u32 at) { visit(KeyRow::key_of(p, value, at)); });
        }
    }
};

GYRE_KERNEL(THREADS, 1) gyre_sort_select(const SortParams p) {
    __shared__ u32 histogram[THREAD_BUCKETS * THREADS];
    __shared__ u64 held[MAX_HELD];
    __shared__ CtaScan<u32> scan;
    __shared__ u32 kept_count, held_count, found[3];
    const KeyRow row(p);
    const u32 start = u32(u64(p.length) * row.part / p.parts), end = u32(u64(p.length) * (row.part + 1) / p.parts);
    if (threadIdx.x == 0) kept_count = held_count = 0;
    __syncthreads();
    begin_kernel();

    Keys keys{row, start, end, held, held_count};
    const auto keep = [&](u64 key) { p.next_keys[i64(blockIdx.x) * p.count + atomicAdd(&kept_count, 1u)] = key; };

    // The range is the 2^bits keys from `low` on. It has `candidates` keys, of which `needed` are among the lowest.
    u64 low = 0;
    u32 bits = 32 + p.column_bits, candidates = end - start, needed = p.count;
    while (candidates > needed) {
        const u64 size = 1ull << bits;
        if (!keys.are_held && candidates <= MAX_HELD) {
            keys.for_each(p, [&](u64 key) {
                if (key < low) keep(key);
                else if (key - low < size) held[atomicAdd(&held_count, 1u)] = key;
            });
            keys.are_held = true;
        }
        bits -= min(bits, u32(DIGIT_BITS));
        u32* const buckets = histogram + threadIdx.x * THREAD_BUCKETS;
#pragma unroll
        for (int i = 0; i < THREAD_BUCKETS; ++i) buckets[i] = 0;
        __syncthreads();
        keys.for_each(p, [&](u64 key) {
            if (key - low < size) atomicAdd(&histogram[u32((key - low) >> bits)], 1u);
        });
        __syncthreads();

        u32 own = 0, total = 0;
#pragma unroll
        for (int i = 0; i < THREAD_BUCKETS; ++i) own += buckets[i];
        u32 before = scan.exclusive(own, total);
#pragma unroll
        for (int i = 0; i < THREAD_BUCKETS; before += buckets[i++]) {
            if (before < needed && needed <= before + buckets[i]) found[0] = threadIdx.x * THREAD_BUCKETS + i, found[1] = buckets[i], found[2] = before;
        }
        __syncthreads();
        low += u64(found[0]) << bits, candidates = found[1], needed -= found[2];
    }
    const u64 limit = low + (1ull << bits);
    keys.for_each(p, [&](u64 key) {
        if (key < limit) keep(key);
    });
}
