// The INT8 GEMV on tensor cores: a fused layer for a few rows of quants. The weights stream through the pipeline of
// `gemv_mma`, in CTA tiles of two MMA tiles.
//
// Each warp multiplies the whole CTA tile by its own part of a K tile. No two warps need the same quants, so those go
// from the L2 cache straight to registers, one K tile ahead. The warps add up their sums in shared memory, in any order,
// which changes no integer.
#define ROWS 1
#define FLOAT16_WEIGHTS 0
#include "arch/mma.cuh"
#include "ops/matmul/gemv/weight_pipeline.cuh"
#include "ops/matmul/int8/problem.cuh"

struct Int8GemvMmaParams {
    // Only its weights and their tiling are used.
    GemvMmaParams gemv;
    Int8Params gemm;
};

using Atom = Mma<Int8>;
static_assert(Atom::M == 2 * HALF_TILE && Atom::N == 8 && Atom::ROW_LANES == 4 && Atom::K == 32, "lanes load their fragments themselves");

constexpr int MAX_M = 24;
constexpr int GROUPS = MAX_M / Atom::N;
// Each half of a CTA tile is an MMA tile.
constexpr int TILE_ROWS = 2 * Atom::M;
constexpr int K_TILE = 1024;
// A lane reads a vector of each of its warp's activation blocks, since any order of K gives the same dot product.
constexpr int WARP_BLOCKS = K_TILE / WARPS / ACT_BLOCK;
constexpr int THREAD_RESULTS = MAX_M * TILE_ROWS / CONSUMER_THREADS;

// Shared memory holds the pipeline's state, the sums of two CTA tiles in turn, and the stages.
struct Sums {
    // The padding spreads a warp's accumulators over the banks.
    int of[MAX_M][TILE_ROWS + 4];
};

// A lane's B fragments for one K tile of a group of rows. They are zero past the last row and past K.
struct Quants {
    uint4 vectors[WARP_BLOCKS];

    GYRE_INLINE void load(const Int8Params& p, int group, int start) {
        const int lane = threadIdx.x % WARP, row = Atom::N * group + Atom::first_row(lane);
#pragma unroll
        for (int i = 0; i < WARP_BLOCKS; ++i) {
            const int at = start + threadIdx.x / WARP * (K_TILE / WARPS) + i * ACT_BLOCK + 16 * (lane % Atom::ROW_LANES);
            vectors[i] = row < p.m && at < p.k ? *reinterpret_cast<const uint4*>(p.quants + (row * p.k + at)) : make_uint4(0, 0, 0, 0);
        }
    }
};

// The lane's first row of an MMA tile. Rows that are four apart lie in different banks, and are read together.
GYRE_INLINE int own_row() {
    const int g = Atom::first_row(threadIdx.x % WARP);
    return g / 2 + g % 2 * 4;
}

// Multiplies one K tile, and starts to load the `quants` of the one from `next` on.
GYRE_INLINE void multiply(const Int8Params& p, int (&acc)[GROUPS][2][Atom::ACCS], const u8* stage, int pitch, Quants (&quants)[GROUPS], int next) {
    const u8* const first = stage + (own_row() * pitch + threadIdx.x / WARP * (K_TILE / WARPS) + 16 * (threadIdx.x % Atom::ROW_LANES));
    uint4 weights[WARP_BLOCKS][4];
#pragma unroll
    for (int i = 0; i < 4 * WARP_BLOCKS; ++i) weights[i / 4][i % 4] = *reinterpret_cast<const uint4*>(first + i % 4 * HALF_TILE * pitch + i / 4 * ACT_BLOCK);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
        if (group > 0 && Atom::N * group >= p.m) break;
#pragma unroll
        for (int i = 0; i < 2 * WARP_BLOCKS; ++i) {
            const uint4 &upper = weights[i / 2][i % 2 * 2], &lower = weights[i / 2][i % 2 * 2 + 1], &row = quants[group].vectors[i / 2];
            const u32 a[2][Atom::A_WORDS] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}}, b[4] = {row.x, row.y, row.z, row.w};
            Atom::multiply(acc[group][i % 2], a[0], b);
            Atom::multiply(acc[group][i % 2], a[1], b + Atom::B_WORDS);
        }
        quants[group].load(p, group, next);
    }
}

// A thread's results of one CTA tile, which are in one column. The tile's MMAs hide the latency of their terms.
class Results {
    const Int8Params& p;
    const int place;
    const int first_row;
    const int row_step;
    const Int8Matrix& matrix;
    const int column;
    // The second is for up.
    const ColumnTerms terms[2];
    const ColumnEpilogue epilogue;
    float scales[THREAD_RESULTS], residuals[THREAD_RESULTS];

public:
    GYRE_INLINE Results(const GemvMmaParams& tiling, const Int8Params& p, int cta_tile)
        : p(p), place(threadIdx.x & (tiling.cta_columns() - 1)), first_row(p.has_glu ? threadIdx.x / Atom::M : threadIdx.x / TILE_ROWS),
          row_step(CONSUMER_THREADS / TILE_ROWS << p.has_glu), matrix(p.matrices[&tiling.weights_of(cta_tile) - tiling.matrices]),
          column(tiling.first_column(tiling.weights_of(cta_tile), cta_tile) + place),
          terms{column_terms(matrix, column), p.has_glu ? column_terms(p.matrices[1], column) : ColumnTerms{}}, epilogue(p, column) {
#pragma unroll
        for (int i = 0; i < THREAD_RESULTS; ++i) {
            const int row = first_row + i * row_step;
            scales[i] = row_scale(p, row);
            residuals[i] = p.residual && row < p.m && column < matrix.n ? p.residual[i64(row) * matrix.n + column] : -0.0f;
        }
    }

    // Leaves the sums zero.
    GYRE_INLINE void finish(Sums& sums) const {
#pragma unroll
        for (int i = 0; i < THREAD_RESULTS; ++i) {
            const int row = first_row + i * row_step;
            if (row >= p.m) break;
            const auto take = [&](int half) {
                int& sum = sums.of[row][place + half * Atom::M];
                const float result = dequantize(sum, scales[i], terms[half]);
                sum = 0;
                return result;
            };
            const float first = take(0), result = p.has_glu ? p.glu.of(first) * take(1) : epilogue.of(p, first) + residuals[i];
            if (column < matrix.n) matrix.results[i64(row) * matrix.n + column] = result;
        }
    }
};

// The bound leaves registers for a block of `convrot_quantize`, so that each kernel can start beside the one before it.
GYRE_KERNEL(THREADS + 3 * WARP, 1) gyre_int8_gemv_mma(const __grid_constant__ Int8GemvMmaParams params) {
    const GemvMmaParams& tiling = params.gemv;
    const Int8Params& p = params.gemm;
    WeightPipeline pipeline;
    if (!pipeline.start(tiling)) return;
    pipeline.fill(tiling);
    if (tiling.is_hazard_free) pdl_launch_dependents();
    Sums* const sums = reinterpret_cast<Sums*>(dynamic_shared() + PIPELINE_STATE_BYTES);
    for (int i = threadIdx.x; i < 2 * sizeof(Sums) / sizeof(int); i += CONSUMER_THREADS) reinterpret_cast<int*>(sums)[i] = 0;
    sync_consumers();
    begin_kernel();

    Quants quants[GROUPS];
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) quants[group].load(p, group, 0);
#pragma unroll 1
    for (int cta_tile = blockIdx.x, turn = 0; cta_tile < tiling.cta_tiles; cta_tile += gridDim.x, turn ^= 1) {
        const Results results(tiling, p, cta_tile);
        int acc[GROUPS][2][Atom::ACCS] = {};
#pragma unroll 1
        for (int start = 0; start < p.k; start += K_TILE) {
            multiply(p, acc, pipeline.acquire(tiling), tiling.matrices[0].pitch, quants, start + K_TILE < p.k ? start + K_TILE : 0);
            pipeline.release(tiling);
        }
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            if (group > 0 && Atom::N * group >= p.m) break;
#pragma unroll
            for (int i = 0; i < 2 * Atom::ACCS; ++i) {
                const int half = i / Atom::ACCS, index = i % Atom::ACCS;
                const int row = Atom::N * group + Atom::first_column(threadIdx.x % WARP) + Atom::column_of(index);
                atomicAdd(&sums[turn].of[row][half * Atom::M + Atom::row_offset(Atom::row_of(index)) + own_row()], acc[group][half][index]);
            }
        }
        // This also parts the last tile's `finish` from the next tile's sums.
        sync_consumers();
        results.finish(sums[turn]);
    }
}
