// Sorts the rows of results by expert and cuts each expert's rows into tiles, in one CTA and with no trip to the host.
//
// Rows that name no expert share the number `experts`. The order of an expert's rows varies from run to run, but a
// row's result does not depend on its position.
#include "ops/moe/experts.cuh"
#include "tile/reduce.cuh"

struct MoeSortParams {
    ExpertIds expert_ids;
    SortedRows sorted;
    int rows;
    int experts;
    int tile_size;
    // Whether to write `sorted.rows`, whose scattered stores take a third of the time.
    int has_rows;
};

// A round sorts the rows of as many experts as the CTA has threads.
constexpr int MAX_THREADS = 1024;
// Rows whose experts a thread keeps between counting and placing.
constexpr int HELD = 4;

GYRE_KERNEL(MAX_THREADS, 1) gyre_moe_sort(const MoeSortParams p) {
    // First each expert's count, and then its next free position.
    __shared__ int counters[MAX_THREADS];
    __shared__ CtaScan<int> position_scan, tile_scan;
    const int threads = blockDim.x, last_first = (p.rows - 1) / (HELD * threads) * (HELD * threads) + threadIdx.x;
    int held[HELD] = {}, held_first = -1, all_positions = 0, all_tiles = 0;
    const auto hold = [&](int first) {
        if (first == held_first) return;
        held_first = first;
#pragma unroll
        for (int i = 0; i < HELD; ++i) held[i] = int(min(u32(p.expert_ids.expert(min(first + i * threads, p.rows - 1))), u32(p.experts)));
    };
    begin_kernel();

#pragma unroll 1
    for (int first_expert = 0; first_expert <= p.experts; first_expert += threads) {
        const auto is_in_round = [&](int i) { return held_first + i * threads < p.rows && u32(held[i] - first_expert) < u32(threads); };
        counters[threadIdx.x] = 0;
        __syncthreads();
#pragma unroll 1
        for (int first = threadIdx.x; first <= last_first; first += HELD * threads) {
            hold(first);
#pragma unroll
            for (int i = 0; i < HELD; ++i) {
                if (is_in_round(i)) atomicAdd(&counters[held[i] - first_expert], 1);
            }
        }
        __syncthreads();

        const int count = counters[threadIdx.x];
        const int start = position_scan.exclusive(divide_up(count, ROW_GRANULE) * ROW_GRANULE, all_positions);
        counters[threadIdx.x] = start;
        // Its barrier also publishes the counters.
        RowTile* tile = p.sorted.tiles + tile_scan.exclusive(divide_up(count, p.tile_size), all_tiles);
        for (int done = 0; done < count; done += p.tile_size) *tile++ = RowTile{start + done, min(count - done, p.tile_size), first_expert + int(threadIdx.x), 0};

#pragma unroll 1
        for (int first = last_first; first >= 0; first -= HELD * threads) {
            hold(first);
#pragma unroll
            for (int i = 0; i < HELD; ++i) {
                if (!is_in_round(i)) continue;
                const int position = atomicAdd(&counters[held[i] - first_expert], 1), row = first + i * threads;
                p.sorted.positions[row] = position;
                if (p.has_rows) p.sorted.rows[position] = row;
            }
        }
        __syncthreads();
    }
    if (threadIdx.x == 0) *p.sorted.tile_count = all_tiles;
}
