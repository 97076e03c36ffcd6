// Attention for one decoding step over a short F16 cache on Hopper, where the time is that of the longest chain of
// instructions. So it has no loop over the keys, finds every address before its inputs are ready, and loads the
// matrix cores' operands straight into registers.
//
// A warp takes 16 keys for a tile of 8 rows. A block joins its warps and sends each row to one block
// of its cluster, which joins the blocks. The grid's axes are the tiles of rows and the cluster.
//
// HEAD: the values in a key and in a value.
#include "arch/hopper.cuh"
#include "ops/attention/online_softmax.cuh"

using namespace hopper;

constexpr int ROWS = 8;
constexpr int MAX_WARPS = 16;
constexpr int MAX_CLUSTER = 8;
// A block's warps are a multiple of this many.
constexpr int BATCH = 4;
constexpr int QUADS = HEAD / 4;

// A row over some of its keys. The statistics also put the rows in different banks.
struct Part {
    float4 sums[QUADS];
    float2 statistics;

    GYRE_INLINE Partial at(int quad) const { return {sums[quad], statistics}; }
};

// Row r is joined by block r % blocks, from the parts that start at `slot`.
struct alignas(16) Destination {
    float4* results;
    u32 block;
    u32 slot;
};

struct Shared {
    MBarrier received;
    MBarrier open;
    float sinks[ROWS];
    Destination destinations[ROWS];
    Part from_blocks[ROWS + MAX_CLUSTER];
    // As many as there are warps.
    Part from_warps[MAX_WARPS][ROWS];
};

// A lane has 8 columns of each 32, of its query as of its keys. The first four of them go in the upper half of a
// left operand, and the others in the lower half.
GYRE_INLINE float narrow_query(const float4 (&wide)[HEAD / 16], float scale, u32 (&operands)[HEAD / 32][4]) {
    float tops[2] = {};
#pragma unroll
    for (int k = 0; k < HEAD / 16; ++k) {
        tops[k % 2] = fmaxf(tops[k % 2], fmaxf(fmaxf(fabsf(wide[k].x), fabsf(wide[k].y)), fmaxf(fabsf(wide[k].z), fabsf(wide[k].w))));
    }
    const QueryScale scaled(fmaxf(tops[0], tops[1]), scale);
#pragma unroll
    for (int k = 0; k < HEAD / 16; ++k) {
        operands[k / 2][k % 2] = scaled.narrow<false>(wide[k].x, wide[k].y);
        operands[k / 2][k % 2 + 2] = scaled.narrow<false>(wide[k].z, wide[k].w);
    }
    return scaled.factor;
}

// The values are the left operand, so a lane sums the columns that it loaded, for rows 2 (lane % 4) and the next.
// A weight of zero does not cancel a NaN, so only the `kept` keys' values count.
GYRE_INLINE void store_sums(Part (&parts)[ROWS], const float (&weights)[4], const uint4 (&values)[HEAD / 64][4], const u32 (&kept)[2]) {
    const u32 lane = threadIdx.x % WARP;
    const u32 narrow[2] = {ptx::pack_pair<false>(weights[0], weights[1]), ptx::pack_pair<false>(weights[2], weights[3])};
#pragma unroll
    for (int half = 0; half < HEAD / 64; ++half) {
        float sums[4][4] = {};
#pragma unroll
        for (int w = 0; w < 4; ++w) {
            const auto word = [&](const uint4& chunk) { return w == 0 ? chunk.x : w == 1 ? chunk.y : w == 2 ? chunk.z : chunk.w; };
            const auto pair = [&](int i, u32 bytes) { return __byte_perm(word(values[half][2 * i]), word(values[half][2 * i + 1]), bytes) & kept[i]; };
            mma_16x8x16<false>(sums[w], {pair(0, 0x5410), pair(0, 0x7632), pair(1, 0x5410), pair(1, 0x7632)}, narrow[0], narrow[1]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int r = i % 2, w = i / 2 * 2;
            parts[lane % 4 * 2 + r].sums[16 * half + lane / 4 * 2 + i / 2] = make_float4(sums[w][r], sums[w][r + 2], sums[w + 1][r], sums[w + 1][r + 2]);
        }
    }
}

// Joins the warps' parts of each row, and then the blocks'.
GYRE_INLINE void conclude(Shared& shared, u32 rows) {
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP, quad = lane % QUADS;
#pragma unroll 1
    for (u32 row = warp; row < rows; row += warps) {
        const Destination to = shared.destinations[row];
        Partial parts[1 + BATCH] = {Partial::none()};
        parts[0].statistics = make_float2(shared.sinks[row], 1.0f);
        u32 first = 0;
#pragma unroll 1
        do {
#pragma unroll
            for (int i = 0; i < BATCH; ++i) parts[1 + i] = shared.from_warps[first + i][row].at(quad);
            parts[0] = Partial::join(parts);
        } while ((first += BATCH) < warps);
        Part& part = shared.from_blocks[to.slot + blockIdx.y];
        if (lane < QUADS) send_to_block(to.block, part.sums[quad], parts[0].sums, shared.received);
        if (lane == 0) send_to_block(to.block, part.statistics, parts[0].statistics, shared.received);
    }
#pragma unroll 1
    for (u32 slot = warp * gridDim.y; slot + blockIdx.y < rows; slot += warps * gridDim.y) {
        float4* const results = shared.destinations[slot + blockIdx.y].results;
        Partial parts[MAX_CLUSTER];
        shared.received.wait(0);
#pragma unroll
        for (u32 i = 0; i < MAX_CLUSTER; ++i) {
            parts[i] = shared.from_blocks[slot + min(i, gridDim.y - 1)].at(quad);
            // A repeat of the last part gets no weight.
            if (i >= gridDim.y) parts[i].statistics.x = minus_infinity();
        }
        const Partial whole = Partial::join(parts);
        if (lane < QUADS) results[quad] = whole.scaled(normalizer(whole.statistics.y));
    }
}

GYRE_KERNEL(MAX_WARPS * WARP, 1) gyre_attention_decode(const AttentionParams p) {
    Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, row = lane / 4, blocks = gridDim.y, rank = blockIdx.y;
    const Place place(p, blockIdx.x / u32(p.row_tiles), blockIdx.x % u32(p.row_tiles), ROWS);
    if (threadIdx.x == 0) {
        shared.open.init(1);
        shared.received.init(1);
        shared.received.arrive_expecting((place.rows + blocks - 1 - rank) / blocks * blocks * (QUADS * sizeof(float4) + sizeof(float2)));
        MBarrier::publish();
    }
    enter_cluster_barrier();

    const int first_key = (rank * (blockDim.x / WARP) + warp) * 16;
    const auto own_key = [&](int i) { return first_key + int(lane % 4) * 2 + i / 2 * 8 + i % 2; };
    const auto cache_row = [&](const AttentionTensor& cache, int key) {
        return reinterpret_cast<const uint4*>(cache.head(place.cache_head, place.cache(p)) + min(key, p.positions - 1) * cache.strides[0]);
    };
    const uint4* const key_rows[2] = {cache_row(p.keys, first_key + row) + lane % 4, cache_row(p.keys, first_key + row + 8) + lane % 4};
    const uint4* value_rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) value_rows[i] = cache_row(p.values, own_key(i)) + row;
    const auto key_chunk = [&](int i) { return key_rows[i % 2] + i / 2 * 4; };
    const auto value_chunk = [&](int i) { return value_rows[i % 4] + i / 4 * 8; };
    const float4* const query_row = reinterpret_cast<const float4*>(place.query_row(p, row)) + lane % 4 * 2;
    const u16* const mask_row = place.mask_row(p, row) + own_key(0);
    // These also keep the compiler from putting the addresses off until after the wait.
#pragma unroll
    for (int i = 0; i < HEAD / 16; ++i) ptx::prefetch_line(key_chunk(i)), ptx::prefetch_line(value_chunk(i));
    ptx::prefetch_line(query_row);
    if (p.mask && own_key(0) < p.positions) ptx::prefetch_line(mask_row);
    if (threadIdx.x < 4 * ROWS) {
        shared.destinations[row] = {reinterpret_cast<float4*>(p.results + place.result(p, row) * HEAD), row % blocks, row / blocks * blocks};
    }
    leave_cluster_barrier();
    begin_kernel();

    float4 wide[HEAD / 16];
    uint4 keys[HEAD / 32][2], values[HEAD / 64][4];
    u16 entries[4];
#pragma unroll
    for (int i = 0; i < HEAD / 16; ++i) wide[i] = query_row[i / 2 * 8 + i % 2];
#pragma unroll
    for (int i = 0; i < HEAD / 16; ++i) keys[i / 2][i % 2] = load_once(key_chunk(i));
#pragma unroll
    for (int i = 0; i < 4; ++i) entries[i] = own_key(i) >= p.positions ? HIDDEN_BY_MASK : p.mask ? mask_row[i / 2 * 8 + i % 2] : u16(0);
#pragma unroll
    for (int i = 0; i < HEAD / 16; ++i) values[i / 4][i % 4] = load_once(value_chunk(i));
    float sink = minus_infinity();
    if (p.sinks && rank == 0) sink = p.sinks[place.head(p, row)];
    // This wait ends at once. Without it, the compiler starts the last loads only when the first have been used.
    shared.open.wait(1);

    u32 query[HEAD / 32][4];
    const float factor = narrow_query(wide, p.scale * LOG2_E, query);
    // Of each product only one half counts: the one whose columns the keys' words have.
    float uppers[2][4] = {}, lowers[2][4] = {};
#pragma unroll
    for (int i = 0; i < HEAD / 16; ++i) {
        const uint4& key = keys[i / 2][i % 2];
        mma_16x8x16<false>(uppers[i % 2], query[i / 2], key.x, key.y);
        mma_16x8x16<false>(lowers[i % 2], query[i / 2], key.z, key.w);
    }
    float scores[4], base = LOWEST;
    u32 kept[2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const bool is_seen = entries[i] != HIDDEN_BY_MASK;
        if (__ballot_sync(0xffffffffu, is_seen) & 0x11111111u << lane % 4) kept[i / 2] |= 0xffffu << i % 2 * 16;
        scores[i] = is_seen ? fmaf(uppers[i / 2][i % 2] + lowers[i / 2][2 + i % 2], factor, half_to_float(entries[i]) * LOG2_E) : minus_infinity();
        base = fmaxf(base, scores[i]);
    }
    base = lane_max(base, 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = power_of_two(scores[i] - base);
    shared.from_warps[warp][row].statistics = make_float2(base, lane_sum((scores[0] + scores[1]) + (scores[2] + scores[3]), 4));
    store_sums(shared.from_warps[warp], scores, values, kept);
    if (warp == 0) shared.sinks[row] = sink * LOG2_E;
    __syncthreads();
    conclude(shared, place.rows);
}
