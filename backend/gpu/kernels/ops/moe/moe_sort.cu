// Sorts the rows of results by expert and cuts each expert's rows into tiles, in one CTA and with no trip to the host.
//
// Rows that name no expert share the number `experts`. The order of an expert's rows varies from run to run, but a
// row's result does not depend on its position.
//
// MAX_EXPERTS: sizes the counters.
#include "ops/moe/experts.cuh"

struct MoeSortParams {
    ExpertIds expert_ids;
    SortedRows sorted;
    int rows;
    int experts;
    int tile_size;
};

constexpr int THREADS = 1024;
// Rows whose experts a thread keeps between counting and placing.
constexpr int HELD = 4;

// An exclusive scan: returns `total` plus the values of the earlier lanes, and adds those of all lanes to `total`.
GYRE_INLINE int claim(int value, int& total) {
    int start = total;
#pragma unroll
    for (int mask = 1; mask < WARP; mask *= 2) {
        const int other = shuffle_xor(value, mask);
        if (threadIdx.x & mask) start += other;
        value += other;
    }
    total += value;
    return start;
}

GYRE_KERNEL(THREADS, 1) gyre_moe_sort(const MoeSortParams p) {
    // First each expert's count, and then its next free position.
    __shared__ int counters[MAX_EXPERTS + 1];
    for (int expert = threadIdx.x; expert <= p.experts; expert += THREADS) counters[expert] = 0;
    __syncthreads();
    begin_kernel();

    int held[HELD];
    const auto load = [&](int first) {
#pragma unroll
        for (int i = 0; i < HELD; ++i) held[i] = int(min(u32(p.expert_ids.expert(min(first + i * THREADS, p.rows - 1))), u32(p.experts)));
    };
    const int last_first = (p.rows - 1) / (HELD * THREADS) * (HELD * THREADS) + threadIdx.x;
    for (int first = threadIdx.x; first <= last_first; first += HELD * THREADS) {
        load(first);
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            if (first + i * THREADS < p.rows) atomicAdd(&counters[held[i]], 1);
        }
    }
    __syncthreads();

    if (threadIdx.x < WARP) {
        int all_positions = 0, all_tiles = 0;
        for (int expert = threadIdx.x; expert - int(threadIdx.x) <= p.experts; expert += WARP) {
            const int count = expert <= p.experts ? counters[expert] : 0;
            const int first = claim(divide_up(count, ROW_GRANULE) * ROW_GRANULE, all_positions);
            RowTile* tile = p.sorted.tiles + claim(divide_up(count, p.tile_size), all_tiles);
            if (expert <= p.experts) counters[expert] = first;
            for (int done = 0; done < count; done += p.tile_size) *tile++ = RowTile{first + done, min(count - done, p.tile_size), expert, 0};
        }
        if (threadIdx.x == 0) *p.sorted.tile_count = all_tiles;
    }
    __syncthreads();

    for (int first = last_first; first >= 0; first -= HELD * THREADS) {
        if (first != last_first) load(first);
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            if (first + i * THREADS >= p.rows) continue;
            const int position = atomicAdd(&counters[held[i]], 1);
            p.sorted.positions[first + i * THREADS] = position, p.sorted.rows[position] = first + i * THREADS;
        }
    }
}
