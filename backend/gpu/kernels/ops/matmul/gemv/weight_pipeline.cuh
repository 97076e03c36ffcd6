// The multistage pipeline that brings a CTA's K tiles of weights into shared memory, and with several rows their
// activation blocks. The consumer warps call `acquire` and `release` around their use of each stage.
#pragma once
#include "ops/matmul/gemv/schedule.cuh"

// What the pipeline keeps at the start of shared memory.
constexpr int PIPELINE_STATE_BYTES = 256;

#if GYRE_TMA
#include "arch/hopper.cuh"

// Producer warps drive TMA: one for each half of a CTA tile, and one for the activations, which must wait for the
// previous kernel.
constexpr int THREADS = CONSUMER_THREADS + (ROWS == 1 ? 2 : 3) * WARP;
constexpr int MAX_STAGES = WARPS;

GYRE_INLINE void sync_consumers() { hopper::sync_named(1, CONSUMER_THREADS); }

// A stage of the pipeline, with its phase.
struct Stage {
    hopper::MBarrier* filled = reinterpret_cast<hopper::MBarrier*>(dynamic_shared());
    u8* memory;
    int stages_left;
    int parity = 0;

    GYRE_INLINE hopper::MBarrier& emptied() const { return filled[MAX_STAGES]; }
    GYRE_INLINE hopper::MBarrier& has_acts() const { return filled[2 * MAX_STAGES]; }

    GYRE_INLINE void advance(const GemvMmaParams& p) {
        ++filled, memory += p.stage_bytes;
        if (--stages_left == 0) stages_left = p.stages, filled -= p.stages, memory -= p.stages * p.stage_bytes, parity ^= 1;
    }
};

class WeightPipeline {
    Stage stage;

    // Calls `move(offset in the half's memory, source, bytes)` for each range of `half`, and returns their total.
    template <class Move>
    static GYRE_INLINE u32 for_each_range(const GemvMmaParams& p, const WeightCursor& half, Move move) {
        const int end = max(half.rows, 0) * half.pitch, row_bytes = half.row_bytes();
        const u8* from = half.data;
        u32 total = 0;
        if (p.has_whole_rows) {
            if (end > 0) move(0, from, total = end);
        } else if (half.rows == HALF_TILE && half.pitch % 16 == 0) {
            const u32 bytes = half.lead + row_bytes + 15 & ~15;
#pragma unroll
            for (int row = 0; row < HALF_TILE; ++row) move(row * half.pitch, from - half.lead + row * half.row_stride, bytes);
            total = HALF_TILE * bytes;
        } else {
#pragma unroll 1
            for (int at = half.lead; at < half.lead + end; at += half.pitch, from += half.row_stride) {
                const u32 misalignment = at & 15, bytes = misalignment + row_bytes + 15 & ~15;
                move(at - misalignment, from - misalignment, bytes), total += bytes;
            }
        }
        return total;
    }

    GYRE_INLINE void load_weights(const GemvMmaParams& p, int which) {
        if (!p.is_hazard_free) pdl_wait();
        pdl_launch_dependents();
        const u32 expert = shuffle(p.expert(), 0);
        if (!hopper::is_elected()) return;
        WeightCursor half(p, which, expert);
        Stage oldest = stage, last;
        int room = p.stages_in_flight;
#pragma unroll 1
        do {
            u8* const to = stage.memory + half.stage_offset(p);
            stage.emptied().wait(stage.parity ^ 1);
            stage.filled->arrive_expecting(for_each_range(p, half, [&](int at, const u8* from, u32 bytes) { hopper::bulk_copy_evict_first(to + at, from, bytes, *stage.filled); }));
            last = stage;
            half.advance(p);
            stage.advance(p);
            if (--room <= 0) oldest.filled->wait(oldest.parity), oldest.advance(p);
        } while (!half.has_ended(p));
        if (which == 0) p.next_weights.prefetch_until([&] { return last.emptied().has_ended(last.parity); });
    }

    GYRE_INLINE void load_acts(const GemvMmaParams& p) {
        if (p.is_hazard_free) pdl_launch_dependents();
        begin_kernel();
        if (!hopper::is_elected()) return;
#pragma unroll 1
        for (ActCursor act_blocks; !act_blocks.has_ended(p); act_blocks.advance(p), stage.advance(p)) {
            stage.emptied().wait(stage.parity ^ 1);
            if (act_blocks.bytes(p) > 0) hopper::bulk_copy(act_blocks.target(p, stage.memory), act_blocks.source(p), act_blocks.bytes(p), stage.has_acts());
            stage.has_acts().arrive_expecting(act_blocks.bytes(p));
        }
    }

public:
    // Returns false to the producers, once their work is done.
    GYRE_INLINE bool start(const GemvMmaParams& p) {
        stage.memory = dynamic_shared() + p.stages_offset, stage.stages_left = p.stages;
        const int warp = shuffle(threadIdx.x / WARP, 0);
        // The lanes of one warp would take turns at this, for most of a microsecond.
        if (hopper::is_elected() && warp < MAX_STAGES) {
            Stage mine;
            mine.filled += warp;
            mine.filled->init(2), mine.emptied().init(WARPS);
            if (ROWS > 1) mine.has_acts().init(1);
            hopper::MBarrier::publish();
        }
        __syncthreads();
        if (warp < WARPS) return true;
        if (ROWS == 1 || warp < WARPS + 2) {
            load_weights(p, warp - WARPS);
        } else {
            load_acts(p);
        }
        return false;
    }

    GYRE_INLINE void fill(const GemvMmaParams&) {}

    GYRE_INLINE const u8* acquire(const GemvMmaParams&) {
        stage.filled->wait(stage.parity);
        if (ROWS > 1) stage.has_acts().wait(stage.parity);
        return stage.memory;
    }

    GYRE_INLINE void release(const GemvMmaParams& p) {
        sync_warp();
        if (threadIdx.x % WARP == 0) stage.emptied().arrive();
        stage.advance(p);
    }
};

#else

constexpr int THREADS = CONSUMER_THREADS;

GYRE_INLINE void sync_consumers() { __syncthreads(); }

// Without TMA, every thread copies a part of one row. With cp.async there are two to four stages, of which all but the one in
// use are in flight. Otherwise there are one or two, and registers hold the K tile that is in flight.
class WeightPipeline {
    static_assert(GYRE_CP_ASYNC || ROWS == 1, "no registers hold activation blocks");
    // A thread's vectors of a K tile, in the widest format and with any misalignment.
    static constexpr int MAX_VECTORS = 9;

    WeightCursor half;
    ActCursor act_blocks;
    // The next to be filled.
    int stage = 0;
    // What the last fetch moves: where in a stage its first vector goes, and how many bytes its row has from there on.
    int target, bytes_left;
    uint4 held[MAX_VECTORS];

    GYRE_INLINE u8* memory(const GemvMmaParams& p) const { return dynamic_shared() + p.stages_offset + stage * p.stage_bytes; }

    // Between a thread's vectors.
    static GYRE_INLINE int step(const GemvMmaParams& p) { return 16 * (THREADS / 2 / HALF_TILE) >> p.tile_shift; }

    GYRE_INLINE void fetch(const GemvMmaParams& p) {
        bytes_left = 0;
        if (half.has_ended(p)) return;
        const int row = (threadIdx.x % (THREADS / 2) << p.tile_shift) / (THREADS / 2 / HALF_TILE), start = row * half.pitch + half.lead;
        const int own = (16 * threadIdx.x & step(p) - 1) - (start & 15);
        const u8* const from = half.data + row * half.row_stride + own;
        target = half.stage_offset(p) + start + own, bytes_left = row < half.rows ? half.row_bytes() - own : 0;
#pragma unroll
        for (int i = 0; i < MAX_VECTORS; ++i) {
#if GYRE_CP_ASYNC
            if (i * step(p) < bytes_left) ptx::cp_async(memory(p) + target + i * step(p), from + i * step(p), 16);
#else
            if (i * step(p) < bytes_left) held[i] = load_once(from + i * step(p));
#endif
        }
#if GYRE_CP_ASYNC
#pragma unroll 2
        for (int at = 16 * threadIdx.x; ROWS > 1 && at < act_blocks.bytes(p); at += 16 * THREADS) ptx::cp_async(act_blocks.target(p, memory(p)) + at, act_blocks.source(p) + at, 16);
#endif
        half.advance(p), act_blocks.advance(p);
    }

    GYRE_INLINE void advance(const GemvMmaParams& p) {
        if (++stage == p.stages) stage = 0;
    }

public:
    GYRE_INLINE bool start(const GemvMmaParams& p) {
        if (ROWS > 1 || !p.is_hazard_free) pdl_wait();
        half = WeightCursor(p, threadIdx.x / (THREADS / 2), p.expert());
        return true;
    }

    // Starts the first loads. Without PDL, any others that the kernel needs first should come before them.
    GYRE_INLINE void fill(const GemvMmaParams& p) {
#if GYRE_CP_ASYNC
#pragma unroll 1
        for (int count = 1; count < p.stages; ++count) fetch(p), ptx::cp_async_commit(), advance(p);
#else
        fetch(p);
#endif
    }

    GYRE_INLINE const u8* acquire(const GemvMmaParams& p) {
#if GYRE_CP_ASYNC
        if (p.stages == 4) ptx::cp_async_wait<2>();
        if (p.stages == 3) ptx::cp_async_wait<1>();
        if (p.stages == 2) ptx::cp_async_wait<0>();
        __syncthreads();
        fetch(p), ptx::cp_async_commit(), advance(p);
#else
        advance(p);
        if (p.stages == 1) __syncthreads();
#pragma unroll
        for (int i = 0; i < MAX_VECTORS; ++i) {
            if (i * step(p) < bytes_left) *reinterpret_cast<uint4*>(memory(p) + target + i * step(p)) = held[i];
        }
        fetch(p);
        __syncthreads();
#endif
        return memory(p);
    }

    GYRE_INLINE void release(const GemvMmaParams&) {}
};

#endif
