// How the GEMMs keep their strips on AMD's atom, whose lanes differ from those of the epilogue.
//
// An atom's 16 rows are a warp's strip: eight of each half of the tile. A wavefront of 64 lanes has an atom for each of its
// two warps.
#pragma once
#include "ops/matmul/gemm/stream_k.cuh"

constexpr int WAVE_WARPS = MmaLayout::LANES / WARP;
// A lane's accumulators for one warp's strip. Those for the wavefront's next warp follow them.
constexpr int STRIP_ACCS = TILE_M / MmaLayout::N * MmaLayout::ACCS;

// The lane's row of a strip is in this half of the tile, and there is this one of the strip's eight.
GYRE_INLINE u32 atom_half() { return threadIdx.x / 8 % 2; }
GYRE_INLINE u32 atom_row() { return threadIdx.x % 8; }
GYRE_INLINE u32 first_warp_of_wave(u32 thread = threadIdx.x) { return thread / MmaLayout::LANES * WAVE_WARPS; }

// Where a strip's values change lanes. An odd number of vectors puts eight rows in different banks.
struct StripBuffer {
    uint4 rows[MmaLayout::M][5];
};

// Moves accumulators from the atoms' layout to that of `Strip`, through a buffer for each of the CTA's warps.
GYRE_INLINE void move_to_strip(Accumulators& strip, const Accumulators& atoms, StripBuffer* buffers) {
    using Layout = MmaLayout;
    const u32 thread = late_thread();
#pragma unroll
    for (int first = 0; first < TILE_M; first += Layout::N) {
        sync_warp();
#pragma unroll
        for (int i = 0; i < WAVE_WARPS * Layout::ACCS; i += 4) {
            const float* const from = atoms + i / Layout::ACCS * STRIP_ACCS + first / Layout::N * Layout::ACCS + i % Layout::ACCS;
            uint4* const row = buffers[first_warp_of_wave(thread) + i / Layout::ACCS].rows[Layout::first_row(thread)];
            reinterpret_cast<float4*>(row)[(Layout::first_column(thread) + i % Layout::ACCS) / 4] = make_float4(from[0], from[1], from[2], from[3]);
        }
        sync_warp();
#pragma unroll
        for (int i = 0; i < Layout::N / Strip::N * Strip::ACCS; ++i) {
            const uint4* const row = buffers[thread / WARP].rows[Strip::first_row(thread % WARP) + Strip::row_offset(Strip::row_of(i))];
            strip[first / Strip::N * Strip::ACCS + i] = reinterpret_cast<const float*>(row)[Strip::first_column(thread) + Strip::column_offset(Strip::column_of(i))];
        }
    }
}
