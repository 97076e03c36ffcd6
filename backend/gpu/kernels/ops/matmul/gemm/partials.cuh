// A lane's accumulators in global memory, and the ways in which stream-K passes them between CTAs.
#pragma once
#include "formats/dispatch.cuh"

// Short tiles serve small batches, whose time goes mostly to latencies.
constexpr bool IS_SHORT = TILE_M <= 32;

// A strip of the atom's tiles. Their two rows are the tile's halves, and their columns are packed rows of activations.
using Accumulators = float[TILE_M / 2];

struct StoredAccumulators {
    static constexpr int VECTORS = TILE_M / 8;

    float4* vectors;

    // `all` has a slot for each warp of each block.
    GYRE_INLINE StoredAccumulators(float4* all, u32 slot) : vectors(in_global(all) + slot * (VECTORS * WARP) + late_thread() % WARP) {}

    GYRE_INLINE void set(const Accumulators& acc) const {
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) vectors[i * WARP] = make_float4(acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]);
    }

    GYRE_INLINE void add_to(Accumulators& acc, bool exists = true) const {
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            // Left alone, the compiler starts more loads than it has registers for, above all in a kernel for many formats.
            if (MIXES_FORMATS ? VECTORS > 8 && i % 8 == 0 : i == 16) sync_warp();
            const float4 vector = exists ? vectors[i * WARP] : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
            acc[4 * i] += vector.x, acc[4 * i + 1] += vector.y, acc[4 * i + 2] += vector.z, acc[4 * i + 3] += vector.w;
        }
    }
};

// What shows that a partial has arrived is zero before the kernel, and again after it.
//
// Where blocks may wait, a whole warp calls `send` with its slot, or `receive` to add those of `count` peers, which lie
// `step` slots apart before its own. As many peers' loads are in flight together as the registers allow.
struct Partials {
    float4* values;
    // One for each slot.
    u32* flags;

#if !GYRE_BLOCKS_WAIT
    // A tile's `count` slots lie `step` apart from `first` on, and a whole warp calls this for number `own` of them. The
    // last to do so gets true, with the sum in `acc`. A slot may be the first of one tile and a later one of another, so it
    // has room for two partials.
    GYRE_INLINE bool reduce(u32 first, int step, int count, int own, Accumulators& acc) const {
        const auto partial = [&](int number) { return StoredAccumulators(values, 2 * (first + number * step) + (number > 0)); };
        partial(own).set(acc);
        __threadfence();
        sync_warp();
        const u32 earlier = threadIdx.x % WARP == 0 ? atomicInc(flags + first, count - 1) : 0;
        if (shuffle(earlier, 0) != count - 1) return false;
        __threadfence();
#pragma unroll
        for (float& sum : acc) sum = 0.0f;
#pragma unroll 1
        for (int number = 0; number < count; ++number) partial(number).add_to(acc);
        return true;
    }
#elif TILE_M > 32
    GYRE_INLINE void send(u32 slot, const Accumulators& acc) const {
        StoredAccumulators(values, slot).set(acc);
        sync_warp();
        if (threadIdx.x % WARP == 0) ptx::raise_flag(flags + slot);
    }

    GYRE_INLINE void receive(u32 slot, int step, int count, Accumulators& acc) const {
        constexpr int BATCH = GYRE_WGMMA && TILE_M <= 64 ? 3 : 1;
        for (int peer = 1 + threadIdx.x % WARP; peer <= count; peer += WARP) ptx::await_flag(flags + (slot - peer * step)), flags[slot - peer * step] = 0;
        sync_warp();
#pragma unroll 1
        for (int peer = 1; peer <= count; peer += BATCH) {
#pragma unroll
            for (int i = 0; i < BATCH; ++i) StoredAccumulators(values, slot - (peer + i) * step).add_to(acc, i == 0 || peer + i <= count);
        }
    }
#else
    // A flag would take two more trips to memory. Instead the values show it themselves, and a zero is sent as -0.
    static constexpr u32 MINUS_ZERO = 0x80000000u;

    GYRE_INLINE void send(u32 slot, const Accumulators& acc) const {
        const auto marked = [&](int i) { return acc[i] == 0.0f ? __uint_as_float(MINUS_ZERO) : acc[i]; };
#pragma unroll
        for (int i = 0; i < StoredAccumulators::VECTORS; ++i) {
            ptx::store_relaxed(StoredAccumulators(values, slot).vectors + i * WARP, make_float4(marked(4 * i), marked(4 * i + 1), marked(4 * i + 2), marked(4 * i + 3)));
        }
    }

    GYRE_INLINE void receive(u32 slot, int step, int count, Accumulators& acc) const {
        constexpr int VECTORS = StoredAccumulators::VECTORS, LOADS = 12;
#pragma unroll 1
        for (int first = 1; first <= count; first += LOADS / VECTORS) {
            uint4 bits[LOADS];
            for (u32 least = 0; least == 0;) {
#pragma unroll
                for (int i = 0; i < LOADS; ++i) {
                    const int peer = first + i / VECTORS;
                    bits[i] = make_uint4(MINUS_ZERO, MINUS_ZERO, MINUS_ZERO, MINUS_ZERO);
                    if (peer <= count) bits[i] = ptx::load_relaxed(StoredAccumulators(values, slot - peer * step).vectors + i % VECTORS * WARP);
                }
                least = ~0u;
#pragma unroll
                for (const uint4& vector : bits) least = min(min(min(least, vector.x), vector.y), min(vector.z, vector.w));
            }
#pragma unroll
            for (int i = 0; i < LOADS; ++i) {
                const int peer = first + i / VECTORS;
                if (peer <= count) StoredAccumulators(values, slot - peer * step).vectors[i % VECTORS * WARP] = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
                float* const to = acc + i % VECTORS * 4;
                to[0] += __uint_as_float(bits[i].x), to[1] += __uint_as_float(bits[i].y), to[2] += __uint_as_float(bits[i].z), to[3] += __uint_as_float(bits[i].w);
            }
        }
        sync_warp();
    }
#endif
};
