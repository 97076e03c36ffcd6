// Grouped W4A8 as a format of the INT8 GEMM on tensor cores. Its nibbles go through the stages as any format's blocks do. Its
// scales and zero points lie in tensors of their own, whose rows may have any alignment, so lanes load them into registers.
#pragma once
#include "ops/matmul/gemm/int8_pipeline.cuh"
#include "ops/matmul/prologue/pack_row.cuh"
#if GYRE_HIP && USES_MMA
#include "ops/matmul/gemm/strip_atoms.cuh"
#endif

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
// Those of four of a warp's sub-blocks in one K tile, as they are stored. Entry r is in strip r / 2. On NVIDIA it is in half
// r % 2, and lane t of the four that share a row has sub-block t. On AMD it is what the lane decodes in part r % 2.
class GroupTerms {
    u32 scales[LANE_ROWS];
    u32 zero_points[LANE_ROWS];

    GYRE_INLINE float scale_of(const GroupTensors& from, int r) const { return (from.has_f16_scales ? low_half(scales[r]) : __uint_as_float(scales[r])) * BiasedDots<W4A8>::FACTOR; }

public:
    // Nothing here waits for a load. What lies past the weights gets a scale of zero.
    GYRE_INLINE void fetch(const GemmParams& p, const GroupTensors& from, const Work& work, int k_tile) {
#if !GYRE_HIP
        const int sub_block = k_tile * K_TILE_SUB_BLOCKS + BATCH_SUB_BLOCKS * k_half() + threadIdx.x % BATCH_SUB_BLOCKS;
        const bool exists = k_tile < work.end_k_tile && sub_block < p.sub_blocks;
#endif
#pragma unroll
        for (int r = 0; r < LANE_ROWS; ++r) {
#if GYRE_HIP
            const int sub_block = k_tile * K_TILE_SUB_BLOCKS + BATCH_SUB_BLOCKS * k_half() + PART_SUB_BLOCKS * (r % 2) + decoded_sub_block();
            const bool exists = k_tile < work.end_k_tile && sub_block < p.sub_blocks;
            const int row = first_row_of(r / 2) + atom_row(), half = atom_half();
#else
            const int row = first_row_of(r / 2) + Strip::first_row(threadIdx.x % WARP), half = r % 2;
#endif
            const u64 group = u64(work.weights[half] + (row * work.row_stride + sub_block * W4A8::BYTES)) / (W4A8_GROUP / 2);
            const bool loads = exists && row < work.columns[half];
            scales[r] = 0, zero_points[r] = 8;
            if (loads && from.has_f16_scales) scales[r] = reinterpret_cast<const u16*>(from.scales)[group];
            if (loads && !from.has_f16_scales) scales[r] = reinterpret_cast<const u32*>(from.scales)[group];
            if (loads && from.zero_points) zero_points[r] = from.zero_points[group];
        }
    }

#if GYRE_HIP
    // The lane's sub-block of a strip, whose K tile is at `row`.
    template <int Part>
    GYRE_INLINE SubBlock decode(const GroupTensors& from, int strip, const u8* row) const {
        u32 nibbles[4];
        load_wide<4>(nibbles, row + (BATCH_SUB_BLOCKS * k_half() + PART_SUB_BLOCKS * Part + decoded_sub_block()) * W4A8::BYTES);
        SubBlock decoded;
        decoded.set_scale(scale_of(from, 2 * strip + Part)), decoded.zero_point = min(zero_points[2 * strip + Part], 16u);
#pragma unroll
        for (int i = 0; i < 4; ++i) decoded.set_nibbles(i, nibbles[i]);
#pragma unroll
        for (int i = 0; i < SUB_BLOCK_WORDS; ++i) decoded.quants[i] = decoded.signed_quants(i, true);
        return decoded;
    }
#else
    // Reads a part of the lane's row `r`, whose K tile is at `row`.
    template <int Part>
    GYRE_INLINE void read(SubBlockFragment (&sub_blocks)[PART_SUB_BLOCKS], const GroupTensors& from, int r, const u8* row) const {
        const u32 t = threadIdx.x % BATCH_SUB_BLOCKS;
        const float scale = scale_of(from, r);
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
#endif
};
#endif
