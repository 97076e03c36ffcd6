// Grouped W4A8 as a format of the INT8 GEMM on tensor cores. Its nibbles go through the stages as any format's blocks do. Its
// scales and zero points lie in tensors of their own, whose rows may have any alignment, so lanes load them into registers.
#pragma once
#include "ops/matmul/gemm/int8_pipeline.cuh"
#include "ops/matmul/prologue/pack_row.cuh"

struct W4A8 : Block<SUB_BLOCK / 2, 1, 0, 16> {};

// An F32 scale has no bits to spare, so its product with the start is exact only because that is a power of two. It is
// subnormal, as with half scales.
template <>
struct BiasedDots<W4A8> {
    static constexpr bool HAS_HALVES = false;
    static constexpr int START = PART_SUB_BLOCKS * SUB_BLOCK * 128 * W4A8::QUANT_BOUND;
    static constexpr float FACTOR = 0x1p90f;

    static GYRE_INLINE float prepare(float (&scales)[2], bool) { return -__int_as_float(START) * scales[0]; }
    static GYRE_INLINE float scaled(int dot, int, const float (&scales)[2], float correction) { return fmaf(__int_as_float(dot), scales[0], correction); }
    static GYRE_INLINE float restore(float sum) { return sum * 0x1p59f; }
};

// A scale and a zero point for each group of each row of weights.
struct GroupTensors {
    const u8* scales;
    // Null if they are all 8.
    const u8* zero_points;
    int has_f16_scales;
};

#if W4A8_GROUP
// Those of a lane's rows in one K tile, as they are stored. Lane t of the four that share a row has the warp's sub-block t.
class GroupTerms {
    u32 scales[LANE_ROWS];
    u32 zero_points[LANE_ROWS];

public:
    // Nothing here waits for a load. What lies past the weights gets a scale of zero.
    GYRE_INLINE void fetch(const GemmParams& p, const GroupTensors& from, const Work& work, int k_tile) {
        const int sub_block = k_tile * K_TILE_SUB_BLOCKS + BATCH_SUB_BLOCKS * k_half() + threadIdx.x % BATCH_SUB_BLOCKS;
        const bool exists = k_tile < work.end_k_tile && sub_block < p.sub_blocks;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; ++r) {
            const int row = first_row_of(r / 2) + Strip::first_row(threadIdx.x % WARP);
            const u64 group = u64(work.weights[r % 2] + (row * work.row_stride + sub_block * W4A8::BYTES)) / (W4A8_GROUP / 2);
            const bool loads = exists && row < work.columns[r % 2];
            scales[r] = 0, zero_points[r] = 8;
            if (loads && from.has_f16_scales) scales[r] = reinterpret_cast<const u16*>(from.scales)[group];
            if (loads && !from.has_f16_scales) scales[r] = reinterpret_cast<const u32*>(from.scales)[group];
            if (loads && from.zero_points) zero_points[r] = from.zero_points[group];
        }
    }

    // Reads a part of the lane's row `r`, whose K tile is at `row`.
    template <int Part>
    GYRE_INLINE void read(SubBlockFragment (&sub_blocks)[PART_SUB_BLOCKS], const GroupTensors& from, int r, const u8* row) const {
        const u32 t = threadIdx.x % BATCH_SUB_BLOCKS;
        const float scale = (from.has_f16_scales ? low_half(scales[r]) : __uint_as_float(scales[r])) * BiasedDots<W4A8>::FACTOR;
        // Setting each byte's top bit keeps a borrow from crossing bytes.
        const u32 addend = 0x80808080u - min(zero_points[r], 16u) * 0x01010101u;
        float its_scale = scale;
        u32 its_addend = addend;
#pragma unroll
        for (int i = 0; i < PART_SUB_BLOCKS; ++i) {
            const int own = PART_SUB_BLOCKS * Part + i, owner = threadIdx.x % WARP - t + own;
            // The widest group is all four sub-blocks.
            if (W4A8_GROUP < BATCH_SUB_BLOCKS * SUB_BLOCK && own * SUB_BLOCK % W4A8_GROUP == 0) {
                its_scale = shuffle(scale, owner), its_addend = shuffle(addend, owner);
            }
            const u32 nibbles = reinterpret_cast<const u32*>(row + (BATCH_SUB_BLOCKS * k_half() + own) * W4A8::BYTES)[t];
            sub_blocks[i].scales[0] = its_scale;
#pragma unroll
            for (int half = 0; half < 2; ++half) sub_blocks[i].quants[half] = (nibbles >> 4 * half & 0x0f0f0f0fu) + its_addend ^ 0x80808080u;
        }
    }
};
#endif
