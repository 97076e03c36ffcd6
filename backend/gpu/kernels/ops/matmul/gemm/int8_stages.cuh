// What the mainloops of the INT8 GEMM share: how warps divide a K tile, and how they scale integer dot products.
//
// Each warp takes two strips of a tile, and half of each K tile. That halves the activations that it reads for each
// product. It keeps its first strip, and at the end gives the second to the warp with the other half. Its
// four sub-blocks come in two parts, so that registers hold the weights of only two.
#pragma once
#include "formats/int8.cuh"
#include "ops/matmul/gemm/stream_k.cuh"

constexpr int THREADS = TILE_WARPS * WARP;
constexpr int STRIPS = 2;
constexpr int PART_SUB_BLOCKS = BATCH_SUB_BLOCKS / 2;
// Of weights. Row r is in strip r / 2, and in half r % 2 of the tile.
constexpr int LANE_ROWS = STRIPS * Strip::LANE_ROWS;

// A mainloop skips the rows that a tile lacks, so many at a time. Those branches also bound how far the compiler moves
// instructions, and so the registers that it takes.
constexpr int ROW_BATCH = 16;

GYRE_INLINE u32 k_half(u32 thread = threadIdx.x) { return thread / (THREADS / 2); }
// Within each half of the tile.
GYRE_INLINE u32 first_row_of(int strip, u32 thread = threadIdx.x) { return 8 * (thread / WARP % (TILE_WARPS / 2) * STRIPS + (k_half(thread) ^ strip)); }

// On AMD's matrix cores, the one of a part's sub-blocks that the lane decodes.
GYRE_INLINE u32 decoded_sub_block() { return threadIdx.x / 16 % PART_SUB_BLOCKS; }

// The same value, in a register of its own. NVIDIA's compiler would work it out anew in each K tile, or write a constant anew
// for many of its uses.
GYRE_INLINE u32 in_register(u32 value) { return GYRE_HIP ? value : shuffle(per_lane(value), threadIdx.x); }

// For what a lane needs in each K tile. The tallest tile has no registers to spare.
GYRE_INLINE u32 kept(u32 value) { return TILE_M < 128 ? in_register(value) : value; }

// A K tile of weights in shared memory, as they are stored. Each row is as far past a multiple of 16 bytes as in global memory.
struct StagedWeights {
    const u8* stage;
    // The low bits of the first row's address in global memory, and the stride of the rows, which is even.
    u32 address;
    u32 row_stride;
    // From this K tile on.
    int sub_blocks;

    // Whether the row has this one of the warp's sub-blocks. If not, the stage has any bytes there.
    template <class Format>
    GYRE_INLINE bool has(int sub_block) const { return Format::SUB_BLOCKS == K_TILE_SUB_BLOCKS || int(BATCH_SUB_BLOCKS * k_half()) + sub_block < sub_blocks; }
};

// Where a lane's rows of weights start in a stage.
class LaneRows {
    u32 g, starts[STRIPS];

public:
    // The lane has row `g` of a strip's eight.
    GYRE_INLINE explicit LaneRows(u32 g) : g(g), starts{kept((first_row_of(0) + g) * WEIGHT_PITCH), kept((first_row_of(1) + g) * WEIGHT_PITCH)} {}

    template <class Format>
    GYRE_INLINE u32 at(const StagedWeights& staged, int r) const {
        return starts[r / 2] + (Format::BYTES % 16 == 0 ? 0 : (staged.address + g * staged.row_stride) % 16) + r % 2 * HALF_N * WEIGHT_PITCH;
    }
};

// With signed quants, and scales times `factor`.
template <class Format>
GYRE_INLINE SubBlock decode_staged(const u8* row, u32 sub_block, float factor) {
    StoredSubBlock stored;
    load_row_sub_block<Format>(stored, row, sub_block);
    SubBlock decoded{};
    Format::decode(decoded, stored, sub_block % Format::SUB_BLOCKS);
#pragma unroll
    for (int word = 0; word < SUB_BLOCK_WORDS; ++word) decoded.quants[word] = decoded.signed_quants(word, decoded.zero_point != 0), pin_word(decoded.quants[word]);
    decoded.scales[0] *= factor, decoded.scales[1] *= factor;
    return decoded;
}

// Integer dot products that start at START have the bits of a float that grows with them, so they need no conversion. The
// FMA that applies the weights' scale also subtracts the start's share.
//
// With one scale, that float is near 1.5 * 2^23, and the result is exact. With two, the first FMA rounds a sum that still has
// the second's start, which must therefore be small. The float is then subnormal, and the scales make up for part of that.
template <class Format>
struct BiasedDots {
    static constexpr bool HAS_HALVES = Format::FEATURES & HAS_HALF_SCALES;
    static_assert(!(HAS_HALVES && Format::FEATURES & HAS_OFFSETS), "the activations have no sums of half sub-blocks");
    // A fragment reader may move quants to the top of their bytes.
    static constexpr int QUANT_BOUND = USES_MMA && !GYRE_HIP && HAS_FRAGMENT_READER<Format> ? 128 : Format::QUANT_BOUND;
    static constexpr int START = HAS_HALVES ? SUB_BLOCK / 2 * 128 * QUANT_BOUND : 0x4b400000;

    // Of the scales.
    static constexpr float FACTOR = HAS_HALVES ? 0x1p90f : 1.0f;

    // Clears the scales of a sub-block that does not exist, and returns the `correction` for `scaled`. No scale has more than
    // 18 bits, so that is exact.
    static GYRE_INLINE float prepare(float (&scales)[2], bool exists) {
        if (!exists) scales[0] = scales[1] = 0.0f;
        return -__int_as_float(START) * (HAS_HALVES ? scales[0] + scales[1] : scales[0]);
    }

    // `second` counts only with half scales.
    static GYRE_INLINE float scaled(int first, int second, const float (&scales)[2], float correction) {
        const float product = fmaf(__int_as_float(first), scales[0], correction);
        return HAS_HALVES ? fmaf(__int_as_float(second), scales[1], product) : product;
    }

    // Of a sum of what `scaled` gave.
    static GYRE_INLINE float restore(float sum) { return HAS_HALVES ? sum * 0x1p59f : sum; }
};
