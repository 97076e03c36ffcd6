// `gyre_ops::Op::LastRows`, by a hash table that records the last position of each index in its list.
//
// The table is cleared, filled and read. Each phase is a launch, unless there is only one CTA, which runs all three
// with the table in shared memory.
#include "tile/indexer.cuh"

constexpr int THREADS = 1024;
enum : u32 { CLEAR, FILL, READ };

struct LastRowsParams {
    const u8* indices;
    Indexer indexer;
    u8* results;
    // The hash table, with two slots per index. A slot holds a position plus one, or zero if it is empty.
    u32* slots;
    u32 count;
    u32 list_length;
    u32 has_i64_indices;
    u32 first_phase, last_phase;

    GYRE_INLINE i64 index(u32 position) const {
        const u8* const item = indices + indexer.offset(position);
        return has_i64_indices ? *reinterpret_cast<const i64*>(item) : *reinterpret_cast<const int*>(item);
    }
};

// Returns the slot of the index at `position`, claiming an empty one if it has none. Uses linear probing.
GYRE_INLINE u32* find(const LastRowsParams& p, u32* slots, u32 position, i64 index) {
    const u32 list = position / p.list_length, size = 2 * p.count;
    const unsigned long long key = (unsigned long long)index + ((unsigned long long)list << 32);
    for (u32 slot = u32(__umul64hi(key * 0x9e3779b97f4a7c15ull, size));; slot = slot + 1 == size ? 0 : slot + 1) {
        const u32 occupant = atomicCAS(slots + slot, 0u, position + 1);
        if (occupant == 0 || ((occupant - 1) / p.list_length == list && p.index(occupant - 1) == index)) return slots + slot;
    }
}

GYRE_KERNEL(THREADS, 1) gyre_last_rows(const LastRowsParams p) {
    __shared__ u32 shared_slots[2 * THREADS];
    u32* const slots = gridDim.x == 1 ? shared_slots : p.slots;
    begin_kernel();
    const u32 position = blockIdx.x * THREADS + threadIdx.x;
    const i64 index = position < p.count ? p.index(position) : -1;
    for (u32 phase = p.first_phase; phase <= p.last_phase; ++phase) {
        __syncthreads();
        if (position >= p.count) continue;
        if (phase == CLEAR) {
            slots[2 * position] = slots[2 * position + 1] = 0;
            continue;
        }
        const u32 last = index < 0 ? 0 : atomicMax(find(p, slots, position, index), position + 1);
        if (phase != READ) continue;
        const i64 kept = last == position + 1 ? index : -1;
        if (p.has_i64_indices) reinterpret_cast<i64*>(p.results)[position] = kept;
        else reinterpret_cast<int*>(p.results)[position] = int(kept);
    }
}
