// Copies consecutive vectors to shared memory in two moves, as a TileLoader does a tile's rows.
#pragma once
#include "arch/primitives.cuh"

// AMD's compiler leaves an array in scratch memory if its vectors are only ever copied whole.
GYRE_INLINE uint4 by_words(const uint4& vector) { return make_uint4(vector.x, vector.y, vector.z, vector.w); }

template <int Count, int Threads>
struct VectorLoader {
    static constexpr int PASSES = (Count + Threads - 1) / Threads;

    uint4 held[PASSES];

    static GYRE_INLINE bool has(int pass) { return (pass + 1) * Threads <= Count || pass * Threads + threadIdx.x < Count; }

    GYRE_INLINE void fetch(uint4* shared, const uint4* global) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
#if GYRE_CP_ASYNC
            if (has(pass)) ptx::cp_async(shared + threadIdx.x + pass * Threads, global + threadIdx.x + pass * Threads, 16);
#else
            if (has(pass)) held[pass] = by_words(in_global(global)[threadIdx.x + pass * Threads]);
#endif
        }
    }

    GYRE_INLINE void deposit(uint4* shared) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            if (!GYRE_CP_ASYNC && has(pass)) shared[threadIdx.x + pass * Threads] = by_words(held[pass]);
        }
    }
};
