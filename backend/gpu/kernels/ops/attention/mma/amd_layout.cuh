// Which lane holds which of a warp's scores on AMD. Only online_softmax.cuh includes it.
#pragma once

#if GYRE_MMA
using AtomLayout = MmaLayout;
#else
// For `dot2`. The lanes of a row are near enough for DPP.
struct AtomLayout {
    static constexpr int ROW_LANES = 8, ROW_LANE_STEP = 1, LANE_COLUMNS = 2, ADJACENT_COLUMNS = 2;
    static constexpr int LANES = GYRE_WAVE, M = LANES / ROW_LANES, N = ROW_LANES * LANE_COLUMNS;

    static GYRE_INLINE u32 first_row(u32 lane) { return lane / ROW_LANES; }
    static GYRE_INLINE u32 first_column(u32 lane) { return lane % ROW_LANES * LANE_COLUMNS; }
    static constexpr GYRE_INLINE int row_offset(int r) { return M * r; }
    static constexpr GYRE_INLINE int column_offset(int c) { return c / LANE_COLUMNS * N + c % LANE_COLUMNS; }
};
#endif

// Atoms one below the other, which share each load of B. It has the members of `Accumulators16x8`.
struct Layout : AtomLayout {
    static constexpr int M = WARP_ROWS, LANE_ROWS = M / AtomLayout::M, ACCS = LANE_ROWS * LANE_COLUMNS;

    static constexpr GYRE_INLINE int row_of(int i) { return i / LANE_COLUMNS % LANE_ROWS; }
    static constexpr GYRE_INLINE int column_of(int i) { return i / ACCS * LANE_COLUMNS + i % LANE_COLUMNS; }
    static constexpr GYRE_INLINE int index(int r, int c) { return c / LANE_COLUMNS * ACCS + r * LANE_COLUMNS + c % LANE_COLUMNS; }
};

constexpr bool KEEPS_SUBNORMALS = GYRE_MMA && GYRE_MMA != GYRE_MMA_CDNA2;
