// `gyre_ops::RopeCache`. Each warp has one role for one token: it copies part of V to the cache, or it rotates one slot
// per lane in several Q or K heads, which amortizes the cost of the angles.
#include "formats/elements.cuh"
#include "ops/rope/angles.cuh"

constexpr int THREADS = 128;
// Values of V that a lane copies.
constexpr int LANE_VALUES = 8;
// Heads whose loads are in flight together.
constexpr int BATCH = 4;

struct KvCache {
    u8* rows;
    const u8* indices;
    i64 height, stride;
    u32 dtype, has_i64_indices;

    // Null if the token's row index is out of range.
    GYRE_INLINE u8* row(int token) const {
        const i64 index = has_i64_indices ? reinterpret_cast<const i64*>(indices)[token] : reinterpret_cast<const int*>(indices)[token];
        return index >= 0 && index < height ? rows + index * stride : nullptr;
    }
};

struct RopeHeads {
    const u8* data;
    // May be null.
    const float* norm_weights;
    // In bytes.
    i64 head_stride, token_stride;
    int count, warps;
};

struct RopeCacheParams {
    RopeAngles angles;
    RopeHeads queries, keys;
    KvCache key_cache, value_cache;
    const u8* values;
    i64 value_stride;
    float* results;
    int width, value_width;
    // Warps per token, heads per warp (up to BATCH, or a multiple of it), and warps per such group of heads.
    int warps, warp_heads, chunks;
    float epsilon;
};

GYRE_INLINE void store(u32 dtype, u8* row, int column, float value) {
    if (dtype == element::F32) {
        reinterpret_cast<float*>(row)[column] = value;
    } else {
        reinterpret_cast<u16*>(row)[column] = element::downcast(dtype, value);
    }
}

// Two stores would each write half of every sector.
GYRE_INLINE void store_pair(u32 dtype, u8* row, int column, float first, float second) {
    if (dtype == element::F32) {
        reinterpret_cast<float2*>(row)[column / 2] = make_float2(first, second);
    } else {
        reinterpret_cast<u32*>(row)[column / 2] = element::downcast(dtype, first) | u32(element::downcast(dtype, second)) << 16;
    }
}

GYRE_INLINE void copy_values(const RopeCacheParams& p, int token, int part) {
    const float* from = reinterpret_cast<const float*>(p.values + token * p.value_stride);
    const int first = part * LANE_VALUES * WARP + threadIdx.x % WARP;
    float loaded[LANE_VALUES];
#pragma unroll
    for (int i = 0; i < LANE_VALUES; ++i) loaded[i] = from[min(first + i * WARP, p.value_width - 1)];
    u8* const to = p.value_cache.row(token);
#pragma unroll
    for (int i = 0; i < LANE_VALUES; ++i) {
        if (to && first + i * WARP < p.value_width) store(p.value_cache.dtype, to, first + i * WARP, loaded[i]);
    }
}

GYRE_KERNEL(THREADS, 4) gyre_rope_cache(const RopeCacheParams p) {
    pdl_launch_dependents();
    // Each role has an even number of warps, so both warps of a 64-lane wave have the same role and reach the same
    // shuffles.
    const int index = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int token = index / p.warps;
    const int warp = index % p.warps;
    if (token >= p.angles.tokens) return pdl_wait();
    if (warp >= p.queries.warps + p.keys.warps) return pdl_wait(), copy_values(p, token, warp - p.queries.warps - p.keys.warps);

    const bool are_keys = warp >= p.queries.warps;
    const RopeHeads heads = are_keys ? p.keys : p.queries;
    const int role_warp = are_keys ? warp - p.queries.warps : warp, first = role_warp / p.chunks * p.warp_heads;
    const int slots = p.width - p.angles.pairs, lane_slot = role_warp % p.chunks * WARP + lane;
    const RopeSlot slot(p.angles, min(lane_slot, slots - 1));
    const auto head_at = [&](int head) {
        return reinterpret_cast<const float*>(heads.data + token * heads.token_stride + min(head, heads.count - 1) * heads.head_stride);
    };
    const auto pair_of = [&](const float* head) { return make_float2(head[slot.column], head[slot.column + slot.partner]); };

    if (heads.norm_weights && token + role_warp + lane == 0) prefetch(heads.norm_weights, 4 * p.width);
    pdl_wait();

    // The loads are issued before the angle is computed, to hide their latency.
    float2 pairs[BATCH];
    const auto load_pairs = [&](int top) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) pairs[i] = i < p.warp_heads ? pair_of(head_at(top + i)) : make_float2(0.0f, 0.0f);
    };
    load_pairs(first);
    const float2 weights = heads.norm_weights ? pair_of(heads.norm_weights) : make_float2(1.0f, 1.0f);
    const u32 dtype = are_keys ? p.key_cache.dtype : u32(element::F32);
    u8* const to = are_keys ? p.key_cache.row(token) : reinterpret_cast<u8*>(p.results + i64(token) * heads.count * p.width);
    const bool is_paired = slot.partner == 1 && (slot.column | p.width) % 2 == 0 && reinterpret_cast<u64>(to) % sizeof(float2) == 0;
    const Rotation rotation(p.angles, lane_slot, token);
#pragma unroll 1
    for (int top = first; top < first + p.warp_heads; top += BATCH) {
        if (top > first) load_pairs(top);
        float squares[BATCH] = {};
#pragma unroll 4
        for (int column = lane; heads.norm_weights && column < p.width; column += WARP) {
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const float value = i < p.warp_heads ? head_at(top + i)[column] : 0.0f;
                squares[i] = fmaf(value, value, squares[i]);
            }
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            if (i >= p.warp_heads) break;
            const float factor = heads.norm_weights ? 1.0f / sqrtf(lane_sum(squares[i]) / float(p.width) + p.epsilon) : 1.0f;
            if (!to || top + i >= heads.count || lane_slot >= slots) continue;
            const float x = pairs[i].x * factor * weights.x, y = slot.partner ? pairs[i].y * factor * weights.y : 0.0f;
            const int column = (top + i) * p.width + slot.column;
            if (is_paired) {
                store_pair(dtype, to, column, rotation.first(x, y), rotation.second(x, y));
                continue;
            }
            store(dtype, to, column, rotation.first(x, y));
            if (slot.partner) store(dtype, to, column + slot.partner, rotation.second(x, y));
        }
    }
}
