// How the INT8 GEMM brings K tiles into shared memory. The loads run up to STAGES K tiles ahead of the mainloop, and on
// into the CTA's next tiles.
//
// A stage is refilled in two parts, so that even a single one is loaded while it is multiplied. Its weights and the first
// part of its activations are free halfway through the K tile, and the second part at the end.
#pragma once
#include "ops/matmul/gemm/int8_stages.cuh"

static_assert(GYRE_CP_ASYNC || STAGES == 1, "registers hold the loads of one K tile");

struct Stage {
    uint4 weights[2][HALF_N * WEIGHT_PITCH / 16];
    QuantizedRow<0> first_part[TILE_M];
    QuantizedRow<1> second_part[TILE_M];
};

// A tile, with what its loads need.
struct alignas(16) Work {
    // The first row of each half, and how many it has. Rows count from the first matrix, since the compiler would not know
    // that a pointer here is to global memory.
    i64 weights[2];
    int columns[2];
    int row_stride;
    int k_tile_bytes;
    // A tile of rows that name no expert has one K tile, with nothing in it. After the last tile, `end_k_tile` is 0.
    int first_k_tile;
    int end_k_tile;
    // Of the activations, in whole pairs.
    int first_row;
    int row_count;
    // Among the CTA's tiles. Here it takes no register.
    u32 number;
    Tile tile;

    GYRE_INLINE void set(const GemmParams& p, const Tile& from) {
        const bool is_empty = from.first_k_tile == from.end_k_tile;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const GemmMatrix& matrix = p.matrices[from.matrix(p, half)];
            weights[half] = matrix.weights - p.matrices[0].weights + (from.rows.expert * matrix.columns + from.column(p, half)) * matrix.row_stride;
            columns[half] = is_empty ? 0 : min(matrix.columns - from.column(p, half), HALF_N);
        }
        row_stride = p.matrices[from.first_matrix].row_stride, k_tile_bytes = p.matrices[from.first_matrix].k_tile_bytes;
        first_k_tile = from.first_k_tile - is_empty, end_k_tile = from.end_k_tile;
        first_row = from.rows.first, row_count = is_empty ? 0 : from.rows.count + 1 & ~1;
        tile = from;
    }
};

// The CTA's tiles, which a few threads work out a batch at a time, since with experts that waits for memory.
struct WorkQueue {
    static constexpr int BATCH = STAGES < 4 ? 4 : 8;
    static_assert(BATCH > STAGES, "the loads stay within a batch until its first tile is done");

    Work works[2 * BATCH];
    TileScheduler scheduler;

    GYRE_INLINE const Work& operator[](u32 number) const { return works[number % (2 * BATCH)]; }

    // The first warp calls it. A barrier must follow before the batch is read.
    GYRE_INLINE void plan_batch(const GemmParams& p, u32 first_number) {
        TileScheduler own = first_number == 0 ? TileScheduler::start(p) : scheduler;
        sync_warp();
        const u32 thread = late_thread();
        if (thread >= BATCH) return;
        int index, first, end;
        bool exists = true;
#pragma unroll 1
        for (int i = 0; i <= thread && exists; ++i) exists = own.advance(p, index, first, end);
        Work& work = works[first_number % (2 * BATCH) + thread];
        work.number = first_number + thread;
        if (exists) work.set(p, Tile(p, own.tiles_down, index, first, end));
        else work.first_k_tile = work.end_k_tile = work.columns[0] = work.columns[1] = work.row_count = 0;
        if (thread == BATCH - 1) scheduler = own;
    }
};

// A thread's copies into a part of a stage. Each pass fills `Step` consecutive vectors, and the part has `Vectors`. Without
// cp.async, registers hold them from `fetch` to `deposit`.
template <int Vectors, int Step>
struct Copies {
    static constexpr int PASSES = (Vectors + Step - 1) / Step;
    uint4 held[PASSES];

    GYRE_INLINE void fetch(int pass, uint4* to, const u8* from, bool exists) {
#if GYRE_CP_ASYNC
        if (exists) ptx::cp_async(to + pass * Step, from, 16);
#else
        // If it were left unset, it would take its registers throughout the mainloop.
        held[pass] = exists ? *reinterpret_cast<const uint4*>(from) : make_uint4(0, 0, 0, 0);
#endif
    }

    // The thread has vector `own` of each pass.
    GYRE_INLINE void deposit(void* part, int own) const {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            if (!GYRE_CP_ASYNC && own < min(Step, Vectors - pass * Step)) static_cast<uint4*>(part)[own + pass * Step] = held[pass];
        }
    }
};

// Each half of the threads copies a half of the tile's weights, a few whole rows in each pass.
constexpr bool HAS_WHOLE_VECTORS = ONLY_FORMAT == FORMAT_Q4_K || ONLY_FORMAT == FORMAT_Q5_K;
constexpr int PITCH_VECTORS = WEIGHT_PITCH / 16, FITTING_ROWS = THREADS / 2 / PITCH_VECTORS;
// Rows that are so many apart are equally misaligned.
constexpr int ROW_PERIOD = ONLY_FORMAT == FORMAT_Q8_0 ? 4 : 8;
constexpr int PASS_ROWS = HAS_WHOLE_VECTORS || FITTING_ROWS < 8 ? FITTING_ROWS : FITTING_ROWS / 8 * 8;
using WeightCopies = Copies<HALF_N * PITCH_VECTORS, PASS_ROWS * PITCH_VECTORS>;
template <int Part>
using RowCopies = Copies<TILE_M * sizeof(QuantizedRow<Part>) / 16, THREADS>;

// The K tile that is being loaded.
struct Loader {
    const Work* work;
    int k_tile;
    // The thread's first vector of weights: its row and its byte there, and its offset in a stage. A thread that has none gets a row
    // past the last.
    const u32 own = threadIdx.x % (THREADS / 2);
    const u32 row = kept(own < PASS_ROWS * PITCH_VECTORS ? own / PITCH_VECTORS : HALF_N), byte = kept(own % PITCH_VECTORS * 16);
    const u32 target = kept(k_half() * HALF_N * WEIGHT_PITCH + 16 * own);

    // What the thread needs of `work`.
    struct Source {
        // The first row of its half.
        const u8* weights;
        u32 row_stride, k_tile_bytes;
        int rows_left, first_row, row_count, end_k_tile;
    };
    // Only the shortest tile has the registers for it, and too few MMAs to hide the loads from shared memory.
    static constexpr bool KEEPS_SOURCE = TILE_M == 16;
    Source kept_source;

    GYRE_INLINE Source read_source(const GemmParams& p) const {
        return {in_global(p.matrices[0].weights) + work->weights[k_half()], u32(work->row_stride), u32(work->k_tile_bytes),
                work->columns[k_half()] - int(row), work->first_row, work->row_count, work->end_k_tile};
    }

    GYRE_INLINE Source source(const GemmParams& p) const { return KEEPS_SOURCE ? kept_source : read_source(p); }

    GYRE_INLINE void enter(const GemmParams& p, const Work& next) { work = &next, k_tile = next.first_k_tile, kept_source = read_source(p); }

    GYRE_INLINE Loader(const GemmParams& p, const WorkQueue& queue) { enter(p, queue[0]); }

    GYRE_INLINE void advance(const GemmParams& p, const WorkQueue& queue) {
        if (++k_tile == source(p).end_k_tile) enter(p, queue[work->number + 1]);
    }

    GYRE_INLINE void fetch_weights(const GemmParams& p, Stage& stage, WeightCopies& copies) const {
        const Source from = source(p);
        const u8* const first = from.weights + (k_tile * from.k_tile_bytes + row * from.row_stride + byte);
        const u32 bytes = from.k_tile_bytes * min(p.sub_blocks - k_tile * K_TILE_SUB_BLOCKS, K_TILE_SUB_BLOCKS) / K_TILE_SUB_BLOCKS;
#pragma unroll
        for (int pass = 0; pass < copies.PASSES; ++pass) {
            const int phase = HAS_WHOLE_VECTORS ? 0 : pass * PASS_ROWS % ROW_PERIOD;
            const u8* const start = first + from.row_stride * phase;
            const u32 lead = HAS_WHOLE_VECTORS ? 0 : reinterpret_cast<u64>(start) % 16;
            const int rows_left = HAS_WHOLE_VECTORS || byte < lead + bytes ? from.rows_left : 0;
            uint4* const to = reinterpret_cast<uint4*>(reinterpret_cast<u8*>(stage.weights) + target);
            copies.fetch(pass, to, start - lead + u64(from.row_stride) * (pass * PASS_ROWS - phase), pass * PASS_ROWS < rows_left);
        }
    }

    template <int Part>
    GYRE_INLINE void fetch_rows(const GemmParams& p, QuantizedRow<Part>* to, RowCopies<Part>& copies) const {
        const u32 thread = late_thread();
        const u8* const first = in_global(p.packed.subtiles) + (p.packed.quantized_offset<Part>(k_tile, source(p).first_row) + 16 * thread);
        const int vectors_left = source(p).row_count * int(sizeof *to / 16) - int(thread);
#pragma unroll
        for (int pass = 0; pass < copies.PASSES; ++pass) copies.fetch(pass, reinterpret_cast<uint4*>(to) + threadIdx.x, first + pass * THREADS * 16, pass * THREADS < vectors_left);
    }
};

// Ends a group of copies, of which each part of a stage has one.
GYRE_INLINE void commit_part() {
#if GYRE_CP_ASYNC
    ptx::cp_async_commit();
#endif
}

// The oldest part that is loading has then arrived, and every thread is done with the part before it.
GYRE_INLINE void await_part() {
#if GYRE_CP_ASYNC
    ptx::cp_async_wait<2 * (STAGES - 1)>();
#endif
    __syncthreads();
}
