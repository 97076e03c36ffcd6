// Decode attention over a short F16 cache, where the time is that of the longest dependency chain. So it has no loop
// over the keys, computes every address before the PDL wait, and loads MMA fragments straight from global memory. Needs
// clusters and mbarriers.
//
// A warp takes 16 keys for a query tile of 8 rows. A head of over 128 is divided into parts, whose warps add up their
// scores through shared memory. A CTA merges its warps' partials and sends each part of a row to one CTA of its cluster,
// which merges the CTAs' partials. The grid's axes are the query tiles and the cluster.
//
// HEAD: the head size of K and of V. With 512, the keys may have 64 more columns, as MLA's do. ROW_LIST: whether there is one.
#include "arch/hopper.cuh"
#include "ops/attention/online_softmax.cuh"

using namespace hopper;

using Atom = Mma<Float16<false>>;
static_assert(Atom::M == 16 && Atom::N == 8 && Atom::K == 16 && Atom::ROW_LANES == 4, "fragments are assembled by hand for this shape");

constexpr int ROWS = Atom::N;
constexpr int MAX_WARPS = 16;
constexpr int MAX_CLUSTER = 8;
// The parts of a head, and the columns of one.
constexpr int PARTS = (HEAD + 127) / 128, COLUMNS = HEAD / PARTS;
// A CTA's warps for each part are a multiple of this many.
constexpr int BATCH = PARTS > 1 ? 2 : 4;
constexpr int ROW_VECTORS = COLUMNS / 4;
// Row parts count through the parts of a row first.
constexpr int ROW_PARTS = ROWS * PARTS;

// A row part's partial over some of its keys. The statistics also pad the rows into different banks.
struct RowPartial {
    float4 acc[ROW_VECTORS];
    float2 statistics;

    GYRE_INLINE Partial at(int vector) const { return {acc[vector], statistics}; }
};

// CTA r % blocks merges row part r, from the partials that start at `slot`.
struct alignas(16) Destination {
    float4* results;
    u32 block;
    u32 slot;
};

struct Shared {
    MBarrier received;
    MBarrier dummy;
    float sinks[ROWS];
    Destination destinations[ROW_PARTS];
#if HEAD > 128
    float4 scores[MAX_WARPS][WARP];
#endif
    RowPartial from_blocks[ROW_PARTS + MAX_CLUSTER];
    // As many as there are warps.
    RowPartial from_warps[MAX_WARPS][ROWS];
};

// A lane has 8 of every 32 columns, of its query and of its keys alike. The first four go in the upper eight rows of an
// A fragment, and the others in the lower eight. It also has four of the columns past HEAD, its `tail`.
GYRE_INLINE float downcast_query(const float4 (&q)[COLUMNS / 16], const float4& tail, float scale, u32 (&fragments)[COLUMNS / 32][4], u32 (&tail_fragment)[4]) {
    float maxima[2] = {};
    if (HEAD == 512) maxima[0] = fmaxf(fabsf(tail.x), fabsf(tail.y)), maxima[1] = fmaxf(fabsf(tail.z), fabsf(tail.w));
#pragma unroll
    for (int k = 0; k < COLUMNS / 16; ++k) {
        maxima[k % 2] = fmaxf(maxima[k % 2], fmaxf(fmaxf(fabsf(q[k].x), fabsf(q[k].y)), fmaxf(fabsf(q[k].z), fabsf(q[k].w))));
    }
    const QueryScale scaled(fmaxf(maxima[0], maxima[1]), scale);
#pragma unroll
    for (int k = 0; k < COLUMNS / 16; ++k) {
        fragments[k / 2][k % 2] = scaled.downcast<false>(q[k].x, q[k].y);
        fragments[k / 2][k % 2 + 2] = scaled.downcast<false>(q[k].z, q[k].w);
    }
    tail_fragment[0] = scaled.downcast<false>(tail.x, tail.y);
    tail_fragment[2] = scaled.downcast<false>(tail.z, tail.w);
    return scaled.factor;
}

// V is the A operand, so a lane accumulates the columns that it loaded, for the query rows that are its columns of the
// atom. A probability of zero does not cancel a NaN, so `value_masks` zeroes the values of masked keys.
GYRE_INLINE void store_pv(RowPartial (&parts)[ROWS], const float (&probs)[4], const uint4 (&values)[COLUMNS / 64][4], const u32 (&value_masks)[2]) {
    const u32 lane = threadIdx.x % WARP;
    const u32 b[2] = {pack_pair<false>(probs[0], probs[1]), pack_pair<false>(probs[2], probs[3])};
#pragma unroll
    for (int half = 0; half < COLUMNS / 64; ++half) {
        float acc[4][4] = {};
#pragma unroll
        for (int w = 0; w < 4; ++w) {
            const auto word = [&](const uint4& vector) { return w == 0 ? vector.x : w == 1 ? vector.y : w == 2 ? vector.z : vector.w; };
            const auto pair = [&](int i, u32 bytes) { return __byte_perm(word(values[half][2 * i]), word(values[half][2 * i + 1]), bytes) & value_masks[i]; };
            Atom::multiply(acc[w], {pair(0, 0x5410), pair(0, 0x7632), pair(1, 0x5410), pair(1, 0x7632)}, b);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int r = i % 2, w = i / 2 * 2;
            parts[lane % Atom::ROW_LANES * 2 + r].acc[16 * half + lane / Atom::ROW_LANES * 2 + i / 2] =
                make_float4(acc[w][r], acc[w][r + 2], acc[w + 1][r], acc[w + 1][r + 2]);
        }
    }
}

// Merges the warps' partials of each row part, and then the CTAs'.
GYRE_INLINE void merge_partials(Shared& shared, u32 row_parts) {
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP, vector = lane % ROW_VECTORS;
#pragma unroll 1
    for (u32 row_part = warp; row_part < row_parts; row_part += warps) {
        const u32 row = row_part / PARTS;
        const Destination to = shared.destinations[row_part];
        Partial parts[1 + BATCH] = {Partial::none()};
        parts[0].statistics = make_float2(shared.sinks[row], 1.0f);
        u32 first = row_part % PARTS;
#pragma unroll 1
        do {
#pragma unroll
            for (int i = 0; i < BATCH; ++i) parts[1 + i] = shared.from_warps[first + i * PARTS][row].at(vector);
            parts[0] = Partial::merge(parts);
        } while ((first += BATCH * PARTS) < warps);
        RowPartial& part = shared.from_blocks[to.slot + blockIdx.y];
        if (lane < ROW_VECTORS) send_to_block(to.block, part.acc[vector], parts[0].acc, shared.received);
        if (lane == 0) send_to_block(to.block, part.statistics, parts[0].statistics, shared.received);
    }
#pragma unroll 1
    for (u32 slot = warp * gridDim.y; slot + blockIdx.y < row_parts; slot += warps * gridDim.y) {
        float4* const results = shared.destinations[slot + blockIdx.y].results;
        Partial parts[MAX_CLUSTER];
        shared.received.wait(0);
#pragma unroll
        for (u32 i = 0; i < MAX_CLUSTER; ++i) {
            parts[i] = shared.from_blocks[slot + min(i, gridDim.y - 1)].at(vector);
            // A repeat of the last part gets no weight.
            if (i >= gridDim.y) parts[i].statistics.x = minus_infinity();
        }
        const Partial merged = Partial::merge(parts);
        if (lane < ROW_VECTORS) results[vector] = merged.scaled(normalizer(merged.statistics.y));
    }
}

GYRE_KERNEL(MAX_WARPS * WARP, 1) gyre_attention_decode(const AttentionParams p) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, row = Atom::first_row(lane), blocks = gridDim.y, rank = blockIdx.y;
    const u32 lane_in_row = lane % Atom::ROW_LANES, part = warp % PARTS;
    const QueryTile q_tile(p, blockIdx.x / u32(p.row_tiles), blockIdx.x % u32(p.row_tiles), ROWS);
    if (threadIdx.x == 0) {
        shared.dummy.init(1);
        shared.received.init(1);
        shared.received.arrive_expecting((q_tile.rows * PARTS + blocks - 1 - rank) / blocks * blocks * (ROW_VECTORS * sizeof(float4) + sizeof(float2)));
        MBarrier::publish();
    }
    enter_cluster_barrier();

    const int first_key = (rank * (blockDim.x / WARP) + warp) / PARTS * 16;
    const auto own_key = [&](int i) { return first_key + int(Atom::first_column(lane)) + i / 2 * Atom::N + i % 2; };
    if (ROW_LIST && !p.is_table_ready) pdl_wait();
    const auto is_present = [&](int key) { return ROW_LIST ? p.listed_row(q_tile.sequence, key) >= 0 : key < p.positions; };
    // A key that is not present reads some other row, and is masked.
    const auto cache_row = [&](const AttentionTensor& cache, int key) {
        const int at = ROW_LIST ? max(p.listed_row(q_tile.sequence, key), 0) : min(key, p.positions - 1);
        return reinterpret_cast<const uint4*>(cache.head(q_tile.cache_head, q_tile.cache(p)) + at * cache.strides[0]) + part * (COLUMNS / 8);
    };
    const uint4* const key_rows[2] = {cache_row(p.keys, first_key + row) + lane_in_row, cache_row(p.keys, first_key + row + Atom::N) + lane_in_row};
    const uint4* value_rows[4];
    bool are_present[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) value_rows[i] = cache_row(p.values, own_key(i)) + row, are_present[i] = is_present(own_key(i));
    const auto key_vector = [&](int i) { return key_rows[i % 2] + i / 2 * 4; };
    const auto value_vector = [&](int i) { return value_rows[i % 4] + i / 4 * 8; };
    const float4* const query_row = reinterpret_cast<const float4*>(q_tile.query_row(p, row)) + part * (COLUMNS / 4) + lane_in_row * 2;
    // How many runs of four columns the lane's tail is past its first column.
    const u32 to_tail = (HEAD - part * (COLUMNS - 16)) / 4 - lane_in_row;
    const bool has_tail = HEAD == 512 && p.keys.width > HEAD;
    const u16* const mask_row = q_tile.mask_row(p, row) + own_key(0);
    // The prefetches also keep the compiler from sinking the address arithmetic below the PDL wait.
#pragma unroll
    for (int i = 0; i < COLUMNS / 16; ++i) ptx::prefetch_line(key_vector(i)), ptx::prefetch_line(value_vector(i));
    ptx::prefetch_line(query_row);
    if (p.mask && own_key(0) < p.positions) ptx::prefetch_line(mask_row);
    if (has_tail) ptx::prefetch_line(reinterpret_cast<const uint2*>(lane % 2 ? key_rows[1] : key_rows[0]) + to_tail);
    if (warp < PARTS) {
        const u32 row_part = row * PARTS + part;
        float* const results = p.results + q_tile.result(p, row) * HEAD + part * COLUMNS;
        shared.destinations[row_part] = {reinterpret_cast<float4*>(results), row_part % blocks, row_part / blocks * blocks};
    }
    leave_cluster_barrier();
    begin_kernel();

    float4 q[COLUMNS / 16];
    uint4 keys[COLUMNS / 32][2], values[COLUMNS / 64][4];
    uint2 key_tails[2];
    u16 mask_values[4];
#pragma unroll
    for (int i = 0; i < COLUMNS / 16; ++i) q[i] = query_row[i / 2 * 8 + i % 2];
#pragma unroll
    for (int i = 0; i < COLUMNS / 16; ++i) keys[i / 2][i % 2] = load_once(key_vector(i));
#pragma unroll
    for (int i = 0; i < 2; ++i) key_tails[i] = has_tail ? reinterpret_cast<const uint2*>(key_rows[i])[to_tail] : make_uint2(0, 0);
    const float4 query_tail = has_tail ? query_row[to_tail] : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
#pragma unroll
    for (int i = 0; i < 4; ++i) mask_values[i] = !are_present[i] ? MASKED_F16 : p.mask ? mask_row[Atom::column_offset(i)] : u16(0);
#pragma unroll
    for (int i = 0; i < COLUMNS / 16; ++i) values[i / 4][i % 4] = load_once(value_vector(i));
    float sink = minus_infinity();
    if (p.sinks && rank == 0) sink = p.sinks[q_tile.head(p, row)];
    // This wait returns at once. Without it, the compiler issues the last loads only after the first have been used.
    shared.dummy.wait(1);

    u32 query[COLUMNS / 32][4], tail_fragment[4] = {};
    const float factor = downcast_query(q, query_tail, p.scale * LOG2_E, query, tail_fragment);
    // Only half the rows of each MMA are used: those that hold the same columns as the key's words.
    float uppers[2][4] = {}, lowers[2][4] = {};
#pragma unroll
    for (int i = 0; i < COLUMNS / 16; ++i) {
        const uint4& key = keys[i / 2][i % 2];
        const u32 b[] = {key.x, key.y, key.z, key.w};
        Atom::multiply(uppers[i % 2], query[i / 2], b);
        Atom::multiply(lowers[i % 2], query[i / 2], b + Atom::B_WORDS);
    }
#pragma unroll
    for (int i = 0; i < (HEAD == 512 ? 2 : 0); ++i) {
        const u32 b[] = {key_tails[i].x, key_tails[i].y};
        Atom::multiply(uppers[i], tail_fragment, b);
    }
    float scores[4], row_max = LOWEST;
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = (uppers[i / 2][i % 2] + lowers[i / 2][2 + i % 2]) * factor;
#if HEAD > 128
    shared.scores[warp][lane] = make_float4(scores[0], scores[1], scores[2], scores[3]);
    __syncthreads();
    float4 sum = shared.scores[warp - part][lane];
#pragma unroll
    for (int other = 1; other < PARTS; ++other) sum = scale_add(1.0f, shared.scores[warp - part + other][lane], sum);
    scores[0] = sum.x, scores[1] = sum.y, scores[2] = sum.z, scores[3] = sum.w;
#endif
    u32 value_masks[2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const bool is_visible = mask_values[i] != MASKED_F16;
        if (ballot(is_visible) & 0x11111111u << lane_in_row) value_masks[i / 2] |= 0xffffu << i % 2 * 16;
        scores[i] = is_visible ? scores[i] + half_to_float(mask_values[i]) * LOG2_E : minus_infinity();
        row_max = fmaxf(row_max, scores[i]);
    }
    row_max = lane_max(row_max, Atom::ROW_LANES);
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = power_of_two(scores[i] - row_max);
    shared.from_warps[warp][row].statistics = make_float2(row_max, lane_sum((scores[0] + scores[1]) + (scores[2] + scores[3]), Atom::ROW_LANES));
    store_pv(shared.from_warps[warp], scores, values, value_masks);
    if (warp == 0) shared.sinks[row] = sink * LOG2_E;
    __syncthreads();
    merge_partials(shared, q_tile.rows * PARTS);
}
