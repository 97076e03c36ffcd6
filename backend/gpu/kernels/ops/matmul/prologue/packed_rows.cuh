// Activations as the tensor-core GEMMs read them: F16, with K in the order in which lanes dequantize weights.
//
// A row is cut into K tiles of 256 values, the last filled with zeros. Lane t of each four dequantizes values 64t to
// 64t + 63 of a K tile, 16 of them for each of its four K subtiles. So a row of a subtile has eight vectors of 16
// bytes, and word t of vectors 2i and 2i + 1 has the even and the odd ones of lane t's values 4i to 4i + 3. Each
// subtile holds all the rows, swizzled as in a `SharedTile`, so any rows from a multiple of eight on reach shared
// memory in one copy. With experts, a row
// lies at its position.
#pragma once
#include "ops/moe/experts.cuh"

constexpr int K_TILE = 256;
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

struct PackedRows {
    u8* subtiles;
    RowInfo* infos;
    // Rows in each subtile.
    i64 capacity;

    GYRE_INLINE u8* at(int subtile, int position) const { return subtiles + (subtile * capacity + position) * SUBTILE_BYTES; }

    // The even or the odd ones of the four values from `first` on.
    GYRE_INLINE u32 pair(int position, u32 first, int is_odd) const {
        const u32 vector = first % 16 / 4 * 2 + is_odd;
        return reinterpret_cast<const u32*>(at(first / K_TILE * K_SUBTILES + first % 64 / 16, position))[(vector ^ position) % SUBTILE_VECTORS * 4 + first % K_TILE / 64];
    }
};
