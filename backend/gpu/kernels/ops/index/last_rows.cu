// `gyre_ops::Op::LastRows`, through a hash table that ends up with the last place of each number in its list.
//
// The table is cleared, filled and read. Each phase is a launch, unless one block takes them all, with the
// table in its shared memory.
#include "tile/indexer.cuh"

constexpr int THREADS = 1024;
enum : u32 { CLEAR, FILL, READ };

struct LastRowsParams {
    const u8* numbers;
    Indexer walk;
    u8* results;
    // Two for each number. Each holds a place plus one, or zero.
    u32* slots;
    u32 count;
    u32 list_length;
    u32 has_long_numbers;
    u32 first_phase, last_phase;

    GYRE_INLINE i64 number(u32 place) const {
        const u8* const item = numbers + walk.offset(place);
        return has_long_numbers ? *reinterpret_cast<const i64*>(item) : *reinterpret_cast<const int*>(item);
    }
};

// Returns the slot of the number at `place`, and takes an empty one for it if it has none.
GYRE_INLINE u32* find(const LastRowsParams& p, u32* slots, u32 place, i64 number) {
    const u32 list = place / p.list_length, size = 2 * p.count;
    const unsigned long long key = (unsigned long long)number + ((unsigned long long)list << 32);
    for (u32 slot = u32(__umul64hi(key * 0x9e3779b97f4a7c15ull, size));; slot = slot + 1 == size ? 0 : slot + 1) {
        const u32 held = atomicCAS(slots + slot, 0u, place + 1);
        if (held == 0 || ((held - 1) / p.list_length == list && p.number(held - 1) == number)) return slots + slot;
    }
}

GYRE_KERNEL(THREADS, 1) gyre_last_rows(const LastRowsParams p) {
    __shared__ u32 own_slots[2 * THREADS];
    u32* const slots = gridDim.x == 1 ? own_slots : p.slots;
    begin_kernel();
    const u32 place = blockIdx.x * THREADS + threadIdx.x;
    const i64 number = place < p.count ? p.number(place) : -1;
    for (u32 phase = p.first_phase; phase <= p.last_phase; ++phase) {
        __syncthreads();
        if (place >= p.count) continue;
        if (phase == CLEAR) {
            slots[2 * place] = slots[2 * place + 1] = 0;
            continue;
        }
        const u32 last = number < 0 ? 0 : atomicMax(find(p, slots, place, number), place + 1);
        if (phase != READ) continue;
        const i64 kept = last == place + 1 ? number : -1;
        if (p.has_long_numbers) reinterpret_cast<i64*>(p.results)[place] = kept;
        else reinterpret_cast<int*>(p.results)[place] = int(kept);
    }
}
