// Sorts rows into tiles that each belong to one expert, in one block and with no trip to the host.
//
// Rows that name no expert share the number `experts`. The order of an expert's rows varies from run to run, but
// a row's result does not depend on its place.
//
// MAX_EXPERTS: sizes the counters.
#include "ops/matmul/problem.cuh"

struct ExpertTilesParams {
    ExpertIds expert_ids;
    // For each tile its expert, or -1 if it is not needed.
    int* tile_experts;
    // For each place in a needed tile its row, or `rows` if it is empty.
    int* tile_rows;
    int rows;
    int experts;
    int tiles;
    int tile_size;
};

constexpr int THREADS = 1024;

GYRE_KERNEL(THREADS, 1) gyre_expert_tiles(const ExpertTilesParams p) {
    __shared__ int counts[MAX_EXPERTS + 1];
    __shared__ int first_tiles[MAX_EXPERTS + 2];
    begin_kernel();
    const auto expert_of = [&](int row) { return int(min(u32(p.expert_ids.expert(row)), u32(p.experts))); };

    for (int expert = threadIdx.x; expert <= p.experts; expert += THREADS) counts[expert] = 0;
    __syncthreads();
    for (int row = threadIdx.x; row < p.rows; row += THREADS) atomicAdd(&counts[expert_of(row)], 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert <= p.experts; expert += THREADS) first_tiles[expert + 1] = divide_up(counts[expert], p.tile_size);
    __syncthreads();
    if (threadIdx.x == 0) {
        int total = first_tiles[0] = 0;
        for (int expert = 1; expert <= p.experts + 1; ++expert) first_tiles[expert] = total += first_tiles[expert];
    }
    __syncthreads();

    for (int expert = threadIdx.x / WARP; expert <= p.experts; expert += THREADS / WARP) {
        const int first = first_tiles[expert], end = first_tiles[expert + 1], lane = threadIdx.x % WARP;
        for (int tile = first + lane; tile < end; tile += WARP) p.tile_experts[tile] = expert;
        for (int place = first * p.tile_size + counts[expert] + lane; place < end * p.tile_size; place += WARP) p.tile_rows[place] = p.rows;
    }
    for (int tile = first_tiles[p.experts + 1] + threadIdx.x; tile < p.tiles; tile += THREADS) p.tile_experts[tile] = -1;
    __syncthreads();
    for (int row = threadIdx.x; row < p.rows; row += THREADS) {
        const int expert = expert_of(row);
        p.tile_rows[first_tiles[expert] * p.tile_size + atomicAdd(&counts[expert], -1) - 1] = row;
    }
}
