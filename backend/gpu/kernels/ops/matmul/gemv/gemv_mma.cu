// A fused linear layer for a few rows, which is bound by reading its weights. They stream through shared memory, and
// start to before the kernel ahead has ended, so that the memory stays busy from one layer to the next.
//
// ROWS: the most rows. For 1, each block norms and quantizes the row itself; else `gemv_prologue` has.
// FORMATS: a bit for the number of each format of weights that it takes.
#include "formats/floats.cuh"
#include "ops/matmul/gemv/mainloop.cuh"
#include "ops/matmul/gemv/weight_pipeline.cuh"

// Shared memory has the ring's state, each warp's sum of squares, each warp's sums for each band of a round, the cells
// and the ring's stages.
GYRE_INLINE float* warp_squares() { return reinterpret_cast<float*>(ptx::dynamic_shared() + RING_STATE_BYTES); }
GYRE_INLINE int tile_values(const GemvMmaParams& p) { return 16 * (ROWS == 1 ? 1 : p.rows); }
GYRE_INLINE float* warp_sums(const GemvMmaParams& p, int round_band, int warp) { return warp_squares() + WARP + (round_band * WARPS + warp) * tile_values(p); }
GYRE_INLINE u8* shared_cells(const GemvMmaParams& p) { return ptx::dynamic_shared() + p.cells_offset; }

// The norm's factor is left to the results, since the quants do not depend on it. A thread has `Pieces` in flight.
template <int Pieces, bool HasNorm>
GYRE_INLINE void make_cells(const GemvMmaParams& p, const float* row) {
    const u32 pieces = p.cells * CELL_PIECES, lane = threadIdx.x % WARP;
    float squares = 0.0f;
#pragma unroll 1
    for (u32 start = threadIdx.x; start - lane < pieces; start += Pieces * MULTIPLIERS) {
        Piece values[Pieces], factors[Pieces];
#pragma unroll
        for (int i = 0; i < Pieces; ++i) {
            const u32 piece = start + i * MULTIPLIERS;
            values[i] = factors[i] = {};
            if (piece < pieces) values[i].load(row, piece);
            if (piece < pieces && HasNorm) factors[i].load(p.norm_weights, piece);
        }
#pragma unroll
        for (int i = 0; i < Pieces; ++i) {
            const u32 piece = start + i * MULTIPLIERS;
            if (HasNorm) squares = values[i].add_squares(squares), values[i].multiply(factors[i]);
            values[i].template store<false>(shared_cells(p) + piece / CELL_PIECES * CELL_BYTES, piece, piece < pieces, p.matrices[0].format == FORMAT_BF16, 1.0f);
        }
    }
    if (HasNorm) squares = lane_sum(squares);
    if (HasNorm && lane == 0) warp_squares()[threadIdx.x / WARP] = squares;
}

GYRE_INLINE void make_cells(const GemvMmaParams& p, const float* row) {
    // Rows of 4096 values take one turn, and longer ones as few as the registers allow.
    constexpr int SHORT = 2, LONG = 7;
    if (p.norm_weights) {
        make_cells<SHORT, true>(p, row);
    } else if (p.cells * CELL_PIECES <= SHORT * MULTIPLIERS) {
        make_cells<SHORT, false>(p, row);
    } else {
        make_cells<LONG, false>(p, row);
    }
}

// How many results a thread may have to finish after a round.
constexpr int THREAD_RESULTS = ROWS > 8 ? 2 : 1;

class Result {
    static constexpr u32 NONE = ~0u;
    u32 index = NONE;
    // The first warp's.
    const float* sums;
    // The bias, and the residual or the second matrix's bias. The round's products hide the wait for them.
    const float *bias_source = nullptr, *addend_source = nullptr;
    float bias = 0.0f, addend = 0.0f;

    // Over the warps that share the tile.
    static GYRE_INLINE float total(const GemvMmaParams& p, const float* sums) {
        float sum = *sums;
#pragma unroll
        for (int warp = 1; warp < WARPS; ++warp) sum += warp < WARPS >> p.tile_shift ? sums[warp * tile_values(p)] : 0.0f;
        return sum;
    }

public:
    // Makes this the round's result `number`, if it has so many.
    GYRE_INLINE void choose(const GemvMmaParams& p, int round_start, u32 number) {
        const u32 place = number & (p.band_columns() - 1), line = number >> (p.tile_shift + (p.is_gated ? 3 : 4));
        const u32 row = ROWS == 1 ? 0 : line % p.rows, round_band = ROWS == 1 ? line : line / p.rows;
        const int band = round_start + round_band * gridDim.x;
        if (round_band >= p.round_bands || band >= p.bands) return;
        const GemvMatrix& weights = p.weights_of(band);
        const int column = p.first_column(weights, band) + place;
        if (column >= weights.columns) return;
        const u32 tile = (place & (p.half_rows() - 1)) / HALF_TILE;
        sums = warp_sums(p, round_band, tile * (WARPS >> p.tile_shift)) + 16 * row + (place >= p.half_rows() ? HALF_TILE : 0) + place % HALF_TILE;
        index = weights.first_result + (blockIdx.z * gridDim.y + blockIdx.y + row) * weights.columns + column;
        if (weights.biases[0]) bias_source = weights.biases[0] + column;
        if (weights.biases[1]) addend_source = weights.biases[1] + column;
        if (p.residual) addend_source = reinterpret_cast<const float*>(p.residual + row * p.residual_stride) + column;
    }

    GYRE_INLINE void load_terms() {
        if (bias_source) bias = *bias_source;
        if (addend_source) addend = *addend_source;
    }

    GYRE_INLINE void finish(const GemvMmaParams& p, bool exists) const {
        if (index == NONE) return;
        float factor = 1.0f;
        if (ROWS == 1 && p.norm_weights) {
            float squares = warp_squares()[0];
#pragma unroll
            for (int warp = 1; warp < WARPS; ++warp) squares += warp_squares()[warp];
            factor = norm_factor(squares, p.cells * CELL, p.epsilon);
        }
        const float first = fmaf(total(p, sums), factor, bias);
        const float value = p.is_gated ? p.gate.of(first) * fmaf(total(p, sums + HALF_TILE), factor, addend) : first + addend;
        p.results[index] = exists ? value : 0.0f;
    }
};

// How far a warp has come.
struct Progress {
    WeightRing ring;
    int band;
    // Where that band's sums go.
    float* sums;
};

// Multiplies the block's bands of `weights` up to `end_band`.
template <class Format>
GYRE_INLINE void multiply_bands(const GemvMmaParams& p, const GemvMatrix& weights, int end_band, Progress& progress) {
    const u32 warp = threadIdx.x / WARP, warps = WARPS >> p.tile_shift;
    const u32 upper = ((warp << p.tile_shift) / WARPS * HALF_TILE + threadIdx.x % WARP / 4) * weights.pitch;
    SlabOperands at{nullptr, {upper, upper + p.half_rows() * weights.pitch}, nullptr, 0, warp & (warps - 1)};
    TileSums sums;
#pragma unroll 1
    do {
        at.cells = shared_cells(p), at.cells_left = p.cells;
        u32 lead = 0;
#pragma unroll 1
        do {
            at.stage = progress.ring.acquire(p);
            if (ROWS > 1 && p.cells_travel) at.cells = at.stage + p.cells_offset;
            // Only cells that travel make for chunks that are no multiple of 16 bytes, and those are one of 8.
            if (ROWS > 1) at.stage += lead, lead = lead + weights.chunk_bytes & 8;
            sums.add<Format>(p, at);
            progress.ring.release(p);
            at.cells += p.chunk_cell_bytes(), at.cells_left -= p.chunk_cells;
        } while (int(at.cells_left) > 0);
        sums.flush(p, progress.sums);
        progress.sums += WARPS * tile_values(p), progress.band += gridDim.x;
    } while (progress.band < end_band);
}

template <bool Value>
struct Flag {
    static constexpr bool VALUE = Value;
};

GYRE_INLINE void multiply_round(const GemvMmaParams& p, Progress& progress) {
    const int round_end = min(p.bands, progress.band + p.round_bands * int(gridDim.x));
    progress.sums = warp_sums(p, 0, threadIdx.x / WARP);
#pragma unroll 1
    while (progress.band < round_end) {
        const GemvMatrix& weights = p.weights_of(progress.band);
        const int end_band = min(round_end, weights.end_band);
#define GYRE_CASE(number, Format)                                                                               \
    case number:                                                                                                \
        if constexpr (FORMATS >> number & 1) multiply_bands<Format>(p, weights, end_band, progress);        \
        break;
        switch (weights.format) {
#if HALF_WEIGHTS
            GYRE_CASE(FORMAT_F16, Flag<false>) GYRE_CASE(FORMAT_BF16, Flag<true>)
#else
            GYRE_BLOCK_FORMATS(GYRE_CASE)
#endif
        }
#undef GYRE_CASE
    }
}

GYRE_KERNEL(THREADS, 1) gyre_gemv_mma(const __grid_constant__ GemvMmaParams p) {
    Progress progress;
    if (!progress.ring.start(p)) return;
    if (p.is_hazard_free) pdl_launch_dependents();
    if (ROWS == 1 && p.norm_weights && threadIdx.x == 0 && blockIdx.y + blockIdx.z == 0) {
#pragma unroll 1
        for (int cell = 4 * blockIdx.x; cell < p.cells; cell += 4 * gridDim.x) prefetch(p.norm_weights + cell * CELL, 4 * CELL * min(p.cells - cell, 4));
    }
    const u32 input = p.routing.ids ? blockIdx.z * p.routing.inputs + blockIdx.y % p.routing.inputs : 0;
    const u8* const activations = p.activations + input * p.activation_stride;
    progress.band = blockIdx.x;
#pragma unroll 1
    do {
        Result results[THREAD_RESULTS];
#pragma unroll
        for (int i = 0; i < THREAD_RESULTS; ++i) results[i].choose(p, progress.band, threadIdx.x + i * MULTIPLIERS);
        // As late as it can be. After the first round it does nothing.
        begin_kernel();
#pragma unroll
        for (Result& result : results) result.load_terms();
        const u32 expert = ROWS == 1 ? p.expert() : 0;
        if (ROWS == 1 && progress.band == blockIdx.x) make_cells(p, reinterpret_cast<const float*>(activations));
        // One row's cells are ready, and the last round's sums have been read.
        sync_multipliers();
        multiply_round(p, progress);
        sync_multipliers();
#pragma unroll
        for (const Result& result : results) result.finish(p, expert < p.experts);
    } while (progress.band < p.bands);
}
