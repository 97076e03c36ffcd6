// How attention_mma.cu divides a tile among its warps. Here a warp is the lanes of an atom, which on gfx9 are 64.
#pragma once
#include "ops/attention/online_softmax.cuh"

constexpr int LANES = Layout::LANES;
constexpr int COLUMN_WARPS = (VALUE_HEAD + 127) / 128;
// A group is the warps that share their keys.
constexpr int GROUP_WARPS = ROW_WARPS * COLUMN_WARPS, GROUP = GROUP_WARPS * LANES;
constexpr int THREADS = KEY_WARPS * GROUP;
constexpr int ROWS = ROW_WARPS * Layout::M;
constexpr int TILE_KEYS = KEY_WARPS * WARP_KEYS;
// A warp's columns.
constexpr int KEY_COLUMNS = KEY_HEAD / COLUMN_WARPS, VALUE_COLUMNS = VALUE_HEAD / COLUMN_WARPS;
// The atoms across a warp's scores.
constexpr int SCORE_ATOMS = WARP_KEYS / Layout::N;
constexpr int SCORES = LANE_ACCS<WARP_KEYS>, ACCS = LANE_ACCS<VALUE_COLUMNS>;
constexpr bool MAY_BE_BFLOAT = ANY_TYPES && GYRE_MMA >= GYRE_MMA_AMPERE;

// A group's part of one KV tile.
struct KvTile {
    // Negative after the last tile.
    int first_key;
    bool needs_mask;
    // A bit for each key that is in the cache and in the range of some row of the CTA.
    u32 present;
    // The cache row of the lane's key, or negative.
    int own_row;
};

GYRE_INLINE u32 column_warp() { return wave_uniform(threadIdx.x / LANES % COLUMN_WARPS); }

// `else`, for a flag that a warp shares. AMD's compiler would keep whatever both branches write twice.
#if GYRE_HIP
#define GYRE_ELSE(flag) if (!amdgcn::hide_flag(flag))
#else
#define GYRE_ELSE(flag) else
#endif

template <class T>
GYRE_INLINE T pinned(T value) {
    pin_register(value);
    return value;
}

GYRE_INLINE bool is_bfloat(const AttentionTensor& cache) { return MAY_BE_BFLOAT && cache.values.format == FORMAT_BF16; }

GYRE_INLINE void sync_group() {
    if constexpr (GROUP_WARPS == 1) sync_warp(); else sync_shared();
}
