// How a GEMM packs a small batch itself: a few of its CTAs each take a row, and all wait for those.
//
// A kernel before it would cost a launch, or with PDL hold some SMs, whose CTAs could then not load their weights meanwhile.
#pragma once
#include "ops/matmul/prologue/pack_row.cuh"

struct Packing {
    UnpackedRows unpacked;
    // Null if `gemm_prologue` has packed the rows. Otherwise two words that are zero before and after the kernel. The
    // first counts the rows that are packed and then the CTAs that have seen them all. The second counts the claims.
    u32* counter;
    u32 rows;
    // Whether the weights may be read before the previous kernel ends.
    int is_hazard_free;

#if GYRE_BLOCKS_WAIT
    // The rest is called after the PDL wait.

    // One thread takes the next row for its CTA, which claims until it gets one past the last. No CTA then waits for one
    // that has not started.
    GYRE_INLINE u32 claim_row() const { return atomicInc(counter + 1, last_count()); }

    // The CTA's first `Threads` threads call it, and `sync()` is their barrier. `scratch` is in shared memory.
    template <class Vector, int Threads, class Sync>
    GYRE_INLINE void pack(u32 row, const PackedRows& packed, float2 (&scratch)[Threads / WARP], Sync sync) const {
        pack_row<Vector, 8>(unpacked, unpacked.rows.row(row), packed, Threads, OneUse<Threads, Sync>{int(row), scratch, sync});
        sync();
        if (threadIdx.x == 0) ptx::count_released(counter, last_count());
    }

    // One thread of each CTA calls it.
    GYRE_INLINE void await_rows() const {
        ptx::await_count(counter, rows);
        atomicInc(counter, last_count());
    }

    GYRE_INLINE u32 last_count() const { return rows + gridDim.x - 1; }

    template <int Threads, class Sync>
    struct OneUse {
        int row;
        float2* of_warp;
        Sync sync;

        GYRE_INLINE void reduce(RowStats& stats) const {
            const float2 own = make_float2(lane_max(stats.largest), lane_sum(stats.squares));
            if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = own;
            sync();
            stats = {};
#pragma unroll
            for (int warp = 0; warp < Threads / WARP; ++warp) stats.largest = fmaxf(stats.largest, of_warp[warp].x), stats.squares += of_warp[warp].y;
        }

        GYRE_INLINE int count() const { return 1; }
        GYRE_INLINE int result(int) const { return row; }
        GYRE_INLINE int position(int) const { return row; }
    };
#endif
};
