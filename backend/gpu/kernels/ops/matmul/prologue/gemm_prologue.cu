// Packs F32 activations for the tensor-core GEMMs, through an RMS norm if there is one. A CTA takes a row.
//
// A power of two brings each row's largest magnitude just under 2^15, so that nothing overflows F16 and small values
// keep their bits. It goes into the row's factor, with the norm's divisor. Rows are aligned to 16 bytes.
#include "formats/floats.cuh"
#include "ops/matmul/prologue/packed_rows.cuh"
#include "ops/matmul/prologue/row_stats.cuh"

struct GemmPrologueParams {
    FlatRows rows;
    PackedRows packed;
    // Null without a norm.
    const u8* norm_weights;
    // From `moe_sort`, or null without experts.
    const int* row_positions;
    // What must be zeros when the GEMM's stream-K starts. The CTAs after the last row's clear it.
    uint4* cleared;
    float epsilon;
    u32 cleared_vectors;
    u32 row_count;
    int k;
    // As in `ExpertIds`.
    int slots;
    int inputs;
    // Without experts, as `m` in `GemmParams`.
    u32 group_rows;
    // Whether the GEMM may start on its weights while earlier kernels run.
    int is_hazard_free;
};

// Two such blocks have the registers for their rows.
constexpr int MAX_THREADS = 448;
constexpr int K_TILE_VECTORS = K_SUBTILES * SUBTILE_VECTORS;
// Vectors that a thread has in registers.
constexpr int HELD = 4;

// Two neighbouring threads make vectors 2i and 2i + 1. Each loads the values of two lanes, and they trade halves.
struct VectorValues {
    float values[2][4];

    GYRE_INLINE void load(const u8* row, int k, int first) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int at = first + i * (K_TILE / 4);
            unpack_floats(values[i], at < k ? *reinterpret_cast<const uint4*>(row + 4 * at) : make_uint4(0, 0, 0, 0));
        }
    }

    GYRE_INLINE uint4 downcast(float scale) const {
        const bool is_odd = threadIdx.x % 2;
        u32 kept[2], traded[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const u32 even = ptx::pack_pair<false>(values[i][0] * scale, values[i][2] * scale);
            const u32 odd = ptx::pack_pair<false>(values[i][1] * scale, values[i][3] * scale);
            kept[i] = is_odd ? odd : even;
            traded[i] = shuffle_xor(is_odd ? even : odd, 1);
        }
        return is_odd ? make_uint4(traded[0], traded[1], kept[0], kept[1]) : make_uint4(kept[0], kept[1], traded[0], traded[1]);
    }
};

// Loads the thread's vectors from `vector` on, times the norm's weights.
GYRE_INLINE void load(VectorValues (&held)[HELD], RowStats& stats, const GemmPrologueParams& p, const u8* row, u32 vector) {
    const int first = vector / K_TILE_VECTORS * K_TILE + vector % 2 * (K_TILE / 2) + vector % K_TILE_VECTORS / 2 * 4;
    const int stride = blockDim.x / K_TILE_VECTORS * K_TILE;
#pragma unroll
    for (int i = 0; i < HELD; ++i) held[i].load(row, p.k, first + i * stride);
    if (!p.norm_weights) return;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
        VectorValues weights;
        weights.load(p.norm_weights, p.k, first + i * stride);
#pragma unroll
        for (int j = 0; j < 2; ++j) stats.apply_norm_weights(held[i].values[j], weights.values[j]);
    }
}

GYRE_INLINE void clear(const GemmPrologueParams& p) {
    const u32 first = (blockIdx.x - p.row_count) * blockDim.x + threadIdx.x, step = (gridDim.x - p.row_count) * blockDim.x;
#pragma unroll 1
    for (u32 vector = first; vector < p.cleared_vectors; vector += step) p.cleared[vector] = make_uint4(0, 0, 0, 0);
}

GYRE_KERNEL(MAX_THREADS, 2) gyre_gemm_prologue(const GemmPrologueParams p) {
    // The row serves `uses` rows of results, `p.inputs` apart. The positions of the first ones are fetched together
    // with the values.
    __shared__ int first_result, uses, first_positions[WARP];
    if (p.is_hazard_free) pdl_launch_dependents();
    if (blockIdx.x >= p.row_count) return begin_kernel(), clear(p);
    if (p.norm_weights && blockIdx.x + threadIdx.x == 0) prefetch(p.norm_weights, 4 * p.k);
    const int vectors = divide_up(p.k, K_TILE) * K_TILE_VECTORS, round = HELD * blockDim.x, last_start = (vectors - 1) / round * round;
    const u8* const row = p.rows.row(blockIdx.x);
    const int input = blockIdx.x % p.inputs, own_slot = input + threadIdx.x * p.inputs, token_results = blockIdx.x / p.inputs * p.slots;
    if (threadIdx.x == 0) {
        first_result = token_results + input, uses = divide_up(p.slots - input, p.inputs);
        first_positions[0] = blockIdx.x + blockIdx.x / p.group_rows * (-p.group_rows % ROW_GRANULE);
    }
    const auto result_row = [&](int use) { return first_result + use * p.inputs; };
    const auto position_of = [&](int use) { return use < WARP ? first_positions[use] : p.row_positions[result_row(use)]; };
    begin_kernel();
    const int own_position = p.row_positions && threadIdx.x < WARP && own_slot < p.slots ? p.row_positions[token_results + own_slot] : 0;

    // The last round's values stay in registers, and most layers have no other round.
    VectorValues held[HELD];
    RowStats stats;
    for (int start = 0; start <= last_start; start += round) {
        load(held, stats, p, row, start + threadIdx.x);
#pragma unroll
        for (int i = 0; i < 2 * HELD; ++i) stats.measure(held[i / 2].values[i % 2]);
    }
    if (p.row_positions && threadIdx.x < WARP) first_positions[threadIdx.x] = own_position;
    stats.reduce();

    const int shift = max(f16_shift(stats.largest), -126);
    const float scale = exp2_of(-shift);
    for (int start = last_start; start >= 0; start -= round) {
        if (start != last_start) load(held, stats, p, row, start + threadIdx.x);
        uint4 converted[HELD];
#pragma unroll
        for (int i = 0; i < HELD; ++i) converted[i] = held[i].downcast(scale);
#pragma unroll 1
        for (int use = 0; use < uses; ++use) {
            const u32 position = position_of(use), vector = start + threadIdx.x;
            uint4* to = reinterpret_cast<uint4*>(p.packed.at(vector / SUBTILE_VECTORS, position)) + (vector ^ position) % SUBTILE_VECTORS;
#pragma unroll
            for (int i = 0; i < HELD; ++i, to += blockDim.x * p.packed.capacity) {
                if (vector + i * blockDim.x < vectors) *to = converted[i];
            }
        }
    }
    for (int use = threadIdx.x; use < uses; use += blockDim.x) {
        const float divisor = p.norm_weights ? stats.rms(p.k, p.epsilon) : 1.0f;
        p.packed.infos[position_of(use)] = RowInfo{exp2_of(shift) / divisor, result_row(use)};
    }
}
