// Activations as the fused GEMMs read them. A row is cut into K tiles of 256 values, the last filled with zeros. With
// experts, a row lies at its position.
//
// For the INT8 GEMM, each K tile has every position's `QuantizedRow<0>`, and then every `QuantizedRow<1>`.
//
// F16 values have K in the order in which lanes dequantize weights. A lane dequantizes quarter t of a K tile, values 64t to
// 64t + 63, 16 of them for each of the four K subtiles. So a row of a subtile has eight vectors of 16 bytes. A word has
// the even or the odd ones of a quarter's values 4i to 4i + 3. On NVIDIA those two are word t of vectors 2i and 2i + 1, and
// on AMD words 2i and 2i + 1 of the quarter's two vectors. Each
// subtile holds all the rows, swizzled as in a `SharedTile`, so any rows from a multiple of eight on reach shared
// memory in one copy.
#pragma once
#include "ops/moe/experts.cuh"

constexpr int K_TILE = 256;
constexpr int K_TILE_SUB_BLOCKS = 8;
constexpr int K_SUBTILES = 4;
constexpr int SUBTILE_BYTES = 128;
constexpr int SUBTILE_VECTORS = SUBTILE_BYTES / 16;

// What is known of a packed row.
struct alignas(8) RowInfo {
    // Multiplies its accumulators.
    float factor;
    // Its row of results.
    int row;
};

// Part `Part` of a K tile of one row: sub-blocks 2 * Part and the next, of each half of the K tile. Its odd number of
// vectors puts eight rows in different banks.
template <int Part>
struct alignas(16) QuantizedRow {
    i8 quants[2][64];
    // For two rows from an even one on, the first has both rows' scales in the first half, and the second in the other.
    float scales[2][2];
};

template <>
struct QuantizedRow<1> : QuantizedRow<0> {
    // For all of the K tile's sub-blocks: the sum of the quants, times their scale. For mma.sync that is the sum of
    // two F16 numbers, and otherwise an F32.
    u32 sums[K_TILE_SUB_BLOCKS];
};

constexpr int QUANTIZED_K_TILE_BYTES = sizeof(QuantizedRow<0>) + sizeof(QuantizedRow<1>);

struct PackedRows {
    u8* subtiles;
    RowInfo* infos;
    // Rows in each subtile.
    i64 capacity;

    GYRE_INLINE u8* at(int subtile, int position) const { return subtiles + (subtile * capacity + position) * SUBTILE_BYTES; }

    // These stay below 4 GiB.
    template <int Part>
    GYRE_INLINE u32 quantized_offset(int k_tile, int position) const {
        return (k_tile * QUANTIZED_K_TILE_BYTES + Part * u32(sizeof(QuantizedRow<0>))) * u32(capacity) + position * u32(sizeof(QuantizedRow<Part>));
    }

    // The even or the odd ones of the four values from `first` on.
    GYRE_INLINE u32 pair(int position, u32 first, int is_odd) const {
        const u32 word = first % 16 / 4 * 2 + is_odd, vector = GYRE_HIP ? first % K_TILE / 64 * 2 + word / 4 : word;
        return reinterpret_cast<const u32*>(at(first / K_TILE * K_SUBTILES + first % 64 / 16, position))[(vector ^ position) % SUBTILE_VECTORS * 4 + (GYRE_HIP ? word % 4 : first % K_TILE / 64)];
    }
};
