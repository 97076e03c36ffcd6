// The tiled product of quantized weights, dense or by expert. Weights become signed bytes on their way into shared
// memory, once for all the rows of a tile, and then meet the core of the INT8 product. That is seldom enough for
// one kernel to serve all block formats.
//
// FOLD_RUNS: runs summed as integers before they are scaled, 1 or 2.
#include "ops/matmul/dp4a_params.cuh"
#include "ops/matmul/gemm/simt_tile.cuh"

constexpr int STEP_RUNS = DOT_DEPTH / SUB_BLOCK;
// A chunk is half a run.
constexpr int STEP_CHUNKS = 2 * STEP_RUNS;
constexpr int STAGES = 2;
static_assert(TILE_COLUMNS * STEP_RUNS == DOT_THREADS, "each thread fetches one run of weights a step");

// A format without halves uses only the first chunk of each run in the last three.
struct Stage {
    SharedTile<TILE_ROWS, DOT_DEPTH> quants;
    SharedTile<TILE_COLUMNS, DOT_DEPTH> weights;
    float row_scales[STEP_RUNS][TILE_ROWS];
    float column_scales[STEP_CHUNKS][TILE_COLUMNS];
    float row_sums[STEP_CHUNKS][TILE_ROWS];
    float column_offsets[STEP_CHUNKS][TILE_COLUMNS];
};

// The quants of a half, less the zero point. Setting each byte's top bit first keeps a borrow from crossing bytes.
GYRE_INLINE uint4 signed_half(const SubBlock& run, int which, bool is_signed) {
    const u32 tops = is_signed ? 0 : 0x80808080u, offset = tops - run.zero_point * 0x01010101u;
    const auto centred = [&](int i) { return (run.quants[4 * which + i] + offset) ^ tops; };
    return make_uint4(centred(0), centred(1), centred(2), centred(3));
}

// Adds a stage's products, scaling them after every `Chunks` chunks.
template <int Chunks>
GYRE_INLINE void add_products(float (&totals)[ROWS][COLUMNS], Stage& stage) {
#pragma unroll 1
    for (int first = 0; first < STEP_CHUNKS; first += Chunks) {
        int sums[ROWS][COLUMNS];
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; ++i) sums[i / COLUMNS][i % COLUMNS] = FLOAT_ORIGIN;
#pragma unroll
        for (int chunk = 0; chunk < Chunks; ++chunk) dot_chunk(sums, stage.quants, stage.weights, first + chunk);

        float row_scales[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) row_scales[r] = stage.row_scales[first / 2][dot_row(r)];
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            const float column_scale = stage.column_scales[first][dot_column(c)];
#pragma unroll
            for (int r = 0; r < ROWS; ++r) totals[r][c] = fmaf(from_origin(sums[r][c]), row_scales[r] * column_scale, totals[r][c]);
        }
    }
}

GYRE_INLINE void add_offsets(float (&totals)[ROWS][COLUMNS], const Stage& stage, int chunks) {
#pragma unroll 1
    for (int first = 0; first < STEP_CHUNKS; first += chunks) {
#pragma unroll
        for (int i = 0; i < ROWS * COLUMNS; ++i) {
            float& total = totals[i / COLUMNS][i % COLUMNS];
            total = fmaf(stage.row_sums[first][dot_row(i / COLUMNS)], stage.column_offsets[first][dot_column(i % COLUMNS)], total);
        }
    }
}

GYRE_KERNEL(DOT_THREADS, 1) gyre_gemm_dp4a(const Dp4aParams p) {
    __shared__ Stage ring[STAGES];
    begin_kernel();
    const TileShare share(p.product);
    if (share.expert < 0) return;
    const Matrix matrix(p.product, share.expert);
    const bool is_signed = p.has(SIGNED_QUANTS), has_halves = p.has(HAS_HALF_SCALES), has_offsets = p.has(HAS_OFFSETS);
    const auto first_run = [&](int r) { return input_row(p.product, share.row(p.product, r)) * p.runs; };

    TileLoader<TILE_ROWS, DOT_DEPTH, DOT_THREADS, true> quants([&](int r) { return p.quants + i64(first_run(r)) * SUB_BLOCK; });
    const int own_line = threadIdx.x / STEP_RUNS, own_run = threadIdx.x % STEP_RUNS;
    const WeightRow own_weights(p, matrix, share.column(p.product, own_line));
    const SubBlockTerms* const own_terms = p.terms + first_run(own_line % TILE_ROWS);
    int run;
    StoredSubBlock stored{};
    SubBlockTerms terms;

    float totals[ROWS][COLUMNS] = {};
    run_pipeline<STAGES>(
        matrix.exists ? divide_up(p.runs, STEP_RUNS) : 0,
        [&](int step, int stage) {
            // A run past the end meets activations of zero.
            run = step * STEP_RUNS + own_run;
            quants.fetch(ring[stage].quants, step * DOT_DEPTH, p.runs * SUB_BLOCK);
            own_weights.load<false>(stored, p, min(run, p.runs - 1));
            terms = own_terms[min(run, p.runs - 1)];
        },
        [&](int index) {
            Stage& stage = ring[index];
            const SubBlock weights = p.decode(stored, min(run, p.runs - 1));
            quants.deposit(stage.quants);
            if (own_line < TILE_ROWS) stage.row_scales[own_run][own_line] = terms.scale;
#pragma unroll
            for (int which = 0; which < 2; ++which) {
                const int chunk = 2 * own_run + which;
                stage.weights.at(own_line, chunk) = signed_half(weights, which, is_signed);
                if (which == 1 && !has_halves) continue;
                stage.column_scales[chunk][own_line] = weights.scales[which];
                if (!has_offsets) continue;
                stage.column_offsets[chunk][own_line] = weights.offsets[which];
                const int code_sum = run >= p.runs ? 0 : has_halves ? terms.half_sum(which) : terms.sum();
                if (own_line < TILE_ROWS) stage.row_sums[chunk][own_line] = terms.scale * float(code_sum);
            }
        },
        [](int) {},
        [&](int stage) {
            if (has_halves) add_products<1>(totals, ring[stage]);
            if (!has_halves) add_products<2 * FOLD_RUNS>(totals, ring[stage]);
            if (has_offsets) add_offsets(totals, ring[stage], has_halves ? 1 : 2);
        });
    share.store(p.product, totals, [&](int column) { return p.bias_of(matrix, column); });
}
