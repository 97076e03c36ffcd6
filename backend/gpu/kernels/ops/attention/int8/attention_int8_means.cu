// The means of the columns of F16 keys and values, for INT8 attention. Any shift leaves its exact result as it is, so a
// sample of the rows will do. A CTA takes a KV head, and the grid's x is 1 for the values.
#include "ops/attention/int8/packed.cuh"

constexpr int THREADS = 512, ROW_LANES = HEAD / 8, ROWS_AT_ONCE = THREADS / ROW_LANES, SAMPLES = 256;

GYRE_KERNEL(THREADS, 1) gyre_attention_int8_means(const GYRE_IN_PLACE AttentionInt8Params p) {
    __shared__ float partials[ROWS_AT_ONCE][HEAD];
    const AttentionTensor& cache = blockIdx.x ? p.common.values : p.common.keys;
    const int column = threadIdx.x % ROW_LANES * 8;
    const u8* const head = p.own_head(cache);
    begin_kernel();
    float sums[8] = {};
#pragma unroll
    for (u32 first = 0; first < SAMPLES; first += ROWS_AT_ONCE) {
        // Steps of the golden ratio cover the rows evenly, and fall in with no period of theirs, such as an image's width.
        const u32 fraction = (first + threadIdx.x / ROW_LANES) * 0x9e3779b9u;
        float values[8];
        load_halves(values, head + i64(u64(fraction) * p.common.positions >> 32) * cache.strides[0], column, cache.width);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i] += values[i];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) partials[threadIdx.x / ROW_LANES][column + i] = sums[i];
    __syncthreads();
    if (threadIdx.x >= HEAD) return;
    float sum = 0.0f;
#pragma unroll
    for (const auto& row : partials) sum += row[threadIdx.x];
    p.own_means(blockIdx.x)[threadIdx.x] = sum * (1.0f / SAMPLES);
}
