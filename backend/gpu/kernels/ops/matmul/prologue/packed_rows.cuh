// Activations as the matrix cores read them: F16, in the order in which lanes unpack weights.
//
// A row is cut into steps of 256 values, the last filled with zeros. Lane t of each four unpacks values 64t to
// 64t + 63 of a step, and 16 of them for each of the step's four slices. So a row of a slice has eight pieces of 16
// bytes, and word t of pieces 2i and 2i + 1 has the even and the odd ones of lane t's values 4i to 4i + 3. Each slice
// holds all the rows, and their pieces are permuted as in a `SharedTile`, so any rows from a multiple of eight on
// reach shared memory in one copy.
#pragma once
#include "arch/primitives.cuh"

constexpr int STEP = 256;
constexpr int STEP_SLICES = 4;
constexpr int SLICE_BYTES = 128;
constexpr int SLICE_PIECES = SLICE_BYTES / 16;
constexpr int PLACE_GRANULE = 8;

// What is known of a staged row.
struct alignas(8) Place {
    // Multiplies its sums.
    float factor;
    // Its row of results.
    int row;
};

// Places that meet the same weights. `first` is a multiple of PLACE_GRANULE.
struct alignas(16) RowTile {
    int first;
    int count;
    // The number of experts stands for none.
    int expert;
    int unused;
};

struct StagedRows {
    u8* slices;
    Place* places;
    // In each slice.
    i64 place_count;

    GYRE_INLINE u8* at(int slice, int place) const { return slices + (slice * place_count + place) * SLICE_BYTES; }

    // The even or the odd ones of the four values from `first` on.
    GYRE_INLINE u32 pair(int place, u32 first, int is_odd) const {
        const u32 piece = first % 16 / 4 * 2 + is_odd;
        return reinterpret_cast<const u32*>(at(first / STEP * STEP_SLICES + first % 64 / 16, place))[(piece ^ place) % SLICE_PIECES * 4 + first % STEP / 64];
    }
};
