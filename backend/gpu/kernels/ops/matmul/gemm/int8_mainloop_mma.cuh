// The INT8 GEMM's mainloop on tensor cores. An MMA covers one sub-block, and its dot products take two FMAs each: one
// converts them and applies the weights' scale, and one applies the activations'. Half scales take a third. The offsets of
// four sub-blocks meet the activations' sums in one F16 MMA. Where a part's two sub-blocks share both scales, their
// MMAs add up before the FMAs.
#pragma once
#include "formats/q4_k.cuh"
#include "ops/matmul/gemm/int8_w4a8.cuh"
#include "tile/pipeline.cuh"

using Atom = Mma<Int8>;
static_assert(Atom::ROW_LANES == BATCH_SUB_BLOCKS && Atom::A_WORDS == 4, "the formats' readers make this A fragment, and the activations this B fragment");

// A strip's part of a K tile, for the formats with no reader of their own. Each lane decodes a whole sub-block, and the
// words change lanes in shared memory.
template <class Format>
GYRE_INLINE void decode_fragments(SubBlockFragment (*rows)[PART_SUB_BLOCKS], const u8* upper, int part) {
    __shared__ SharedTile<8, BATCH_SUB_BLOCKS * SUB_BLOCK> transposes[TILE_WARPS];
    auto& transposed = transposes[threadIdx.x / WARP];
    const u32 lane = threadIdx.x % WARP, g = Atom::first_row(lane), t = lane % Atom::ROW_LANES;
    const SubBlock own = decode_staged<Format>(upper + t / 2 * HALF_N * WEIGHT_PITCH, BATCH_SUB_BLOCKS * k_half() + PART_SUB_BLOCKS * part + t % 2, BiasedDots<Format>::FACTOR);
    sync_warp();
#pragma unroll
    for (int half = 0; half < 2; ++half) transposed.at(g, 2 * t + half) = own.half(half);
    sync_warp();
#pragma unroll
    for (int sub_block = 0; sub_block < PART_SUB_BLOCKS; ++sub_block) {
        // In the order of an A fragment.
        u32 words[Atom::A_WORDS];
        Atom::load_a(words, lane, [&](u32 row, u32 half) { return &transposed.at(row % 8, row / 8 * 4 + 2 * sub_block + half); });
#pragma unroll
        for (int i = 0; i < Atom::A_WORDS; ++i) {
            SubBlockFragment& to = rows[i % 2][sub_block];
            to.quants[i / 2] = words[i];
            if (i < 2 || Format::FEATURES & HAS_HALF_SCALES) to.scales[i / 2] = shuffle(own.scales[i / 2], lane - t + i % 2 * 2 + sub_block);
        }
    }
}

template <class Format>
class WarpMainloop {
    using Dots = BiasedDots<Format>;
    static constexpr bool SHARES_SCALES = W4A8_GROUP >= PART_SUB_BLOCKS * SUB_BLOCK;

    // Where the lane reads in eight rows of a part.
    template <int Part>
    struct Offsets {
        static constexpr u32 PITCH = sizeof(QuantizedRow<Part>);
        const u32 quants = kept(threadIdx.x % 8 * PITCH + k_half() * PART_SUB_BLOCKS * SUB_BLOCK + threadIdx.x % WARP / 8 * 16);
        const u32 scales = kept((Atom::first_column(threadIdx.x) + k_half()) * PITCH);
        const u32 sums = kept(Atom::first_row(threadIdx.x % WARP) * PITCH + 4 * (BATCH_SUB_BLOCKS * k_half() + threadIdx.x % Atom::ROW_LANES));
    };

    const u32 t = kept(threadIdx.x % Atom::ROW_LANES), batch = kept(k_half());
    const LaneRows lane_rows{Atom::first_row(threadIdx.x % WARP)};
    const Offsets<0> first_offsets;
    const Offsets<1> second_offsets;
    // By the lane's row.
    SubBlockFragment weights[LANE_ROWS][PART_SUB_BLOCKS];
    float corrections[LANE_ROWS][PART_SUB_BLOCKS];
    FactoredOffset offsets[LANE_ROWS];
    int starts[Atom::ACCS];
    Accumulators acc[STRIPS] = {};

    // The lane's share of eight rows.
    struct Activations {
        u32 quants[PART_SUB_BLOCKS * Atom::B_WORDS];
        float scales[Atom::LANE_COLUMNS * PART_SUB_BLOCKS];
        u32 sums;
    };

    template <int Part>
    GYRE_INLINE Activations load(const QuantizedRow<Part>* rows) const {
        Activations own = {};
        ptx::ldmatrix(own.quants, rows->quants[0] + (Part == 0 ? first_offsets.quants : second_offsets.quants));
        unpack_floats(own.scales, *reinterpret_cast<const uint4*>(reinterpret_cast<const u8*>(rows->scales) + (Part == 0 ? first_offsets.scales : second_offsets.scales)));
        if constexpr (Part == 1) own.sums = *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(rows->sums) + second_offsets.sums);
        return own;
    }

    // These two take the tile's rows from `first` on.
    GYRE_INLINE void add_products(const Activations& rows, int first) {
#pragma unroll
        for (int step = 0; step < PART_SUB_BLOCKS * STRIPS; ++step) {
            const int sub_block = step / STRIPS, strip = step % STRIPS;
            if (SHARES_SCALES && sub_block > 0) break;
            const u32 *const upper = weights[2 * strip][sub_block].quants, *const lower = weights[2 * strip + 1][sub_block].quants;
            const u32* const b = rows.quants + sub_block * Atom::B_WORDS;
            int dots[2][Atom::ACCS];
#pragma unroll
            for (int i = 0; i < 2 * Atom::ACCS; ++i) dots[i % 2][i / 2] = starts[i / 2];
            if constexpr (Dots::HAS_HALVES) Atom::multiply_half(dots[0], upper[0], lower[0], b[0]), Atom::multiply_half(dots[1], upper[1], lower[1], b[1]);
            else Atom::multiply(dots[0], {upper[0], lower[0], upper[1], lower[1]}, b);
            if constexpr (SHARES_SCALES) {
                const u32 *const next_upper = weights[2 * strip][1].quants, *const next_lower = weights[2 * strip + 1][1].quants;
                Atom::multiply(dots[0], {next_upper[0], next_lower[0], next_upper[1], next_lower[1]}, b + Atom::B_WORDS);
            }
#pragma unroll
            for (int i = 0; i < Atom::ACCS; ++i) {
                const int r = 2 * strip + Atom::row_of(i);
                float& total = acc[strip][first / Atom::N * Atom::ACCS + i];
                total = fmaf(Dots::scaled(dots[0][i], dots[1][i], weights[r][sub_block].scales, corrections[r][sub_block]), rows.scales[2 * Atom::column_of(i) + sub_block], total);
            }
        }
    }

    GYRE_INLINE void add_offsets(u32 sums, int first) {
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip) {
            float products[Atom::ACCS] = {};
            Mma<Float16<false>>::multiply_half(products, offsets[2 * strip].pair, offsets[2 * strip + 1].pair, sums);
#pragma unroll
            for (int i = 0; i < Atom::ACCS; ++i) {
                float& total = acc[strip][first / Atom::N * Atom::ACCS + i];
                total = fmaf(products[i], offsets[2 * strip + Atom::row_of(i)].factor, total);
            }
        }
    }

    static constexpr bool IS_TALLEST = TILE_M == 128;
    // The tallest tile's batches are as long as they can be without spilling. RTX 50's code takes more registers, and so
    // does A100's for every format but Q6_K. Shared scales leave room on any card.
    static constexpr bool IS_TIGHT = !SHARES_SCALES && (GYRE_TMA || GYRE_SM == 80 && !(Dots::HAS_HALVES && Format::BYTES > Q4_K::BYTES) || !HAS_FRAGMENT_READER<Format> && Format::FEATURES & HAS_OFFSETS);
    static constexpr int BATCH = !IS_TALLEST ? ROW_BATCH : (IS_TIGHT ? ROW_BATCH : 2 * ROW_BATCH) / (Dots::HAS_HALVES ? 2 : 1);

public:
    // Whether a K tile's copies are best started among its first MMAs. Right after a barrier, all the warps would wait for
    // their addresses together.
    static constexpr bool OVERLAPS_COPIES = GYRE_CP_ASYNC && !IS_SHORT && !(IS_TALLEST && IS_TIGHT && (Dots::HAS_HALVES || MIXES_FORMATS));

    GYRE_INLINE WarpMainloop() {
#pragma unroll
        for (int i = 0; i < Atom::ACCS; ++i) starts[i] = in_register(Dots::START + i) - i;
    }

#if W4A8_GROUP
    template <int Part>
    GYRE_INLINE void read_weights(const StagedWeights& staged, const GroupTerms& terms, const GroupTensors& tensors) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; ++r) {
            terms.read<Part>(weights[r], tensors, r, staged.stage + lane_rows.at<Format>(staged, r));
#pragma unroll
            for (int i = 0; i < PART_SUB_BLOCKS; ++i) {
                pin_word(weights[r][i].quants[0]), pin_word(weights[r][i].quants[1]);
                corrections[r][i] = Dots::prepare(weights[r][i].scales, true);
            }
        }
    }
#endif

    template <int Part>
    GYRE_INLINE void read_weights(const StagedWeights& staged) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; ++r) {
            u32 at = lane_rows.at<Format>(staged, r);
            // This hides that both parts read the same words, which the tallest tile has no registers to keep.
            if (Part == 1 && TILE_M == (GYRE_CP_ASYNC ? 128 : 64) && (Format::BYTES > Q4_K::BYTES || GYRE_SM >= 100)) pin_word(at);
            if constexpr (HAS_FRAGMENT_READER<Format>) {
                SubBlockFragment all[BATCH_SUB_BLOCKS];
                read_fragments<Format>(all, staged.stage, at, batch, t, Dots::FACTOR);
#pragma unroll
                for (int i = 0; i < PART_SUB_BLOCKS; ++i) weights[r][i] = all[PART_SUB_BLOCKS * Part + i], pin_word(weights[r][i].quants[0]), pin_word(weights[r][i].quants[1]);
            } else if (r % 2 == 0) {
                decode_fragments<Format>(weights + r, staged.stage + at, Part);
            }
            if constexpr (Part == 1 && Format::FEATURES & HAS_OFFSETS) {
                offsets[r] = read_offset<Format>(staged.stage, at, batch, t);
                if (!staged.has<Format>(t)) offsets[r].pair = 0;
            }
#pragma unroll
            for (int i = 0; i < PART_SUB_BLOCKS; ++i) corrections[r][i] = Dots::prepare(weights[r][i].scales, staged.has<Format>(PART_SUB_BLOCKS * Part + i));
        }
    }

    // By the tile's first `count` rows, or a few more. With OVERLAPS_COPIES it calls `start_copies()` once.
    template <int Part, class StartCopies>
    GYRE_INLINE void multiply(const QuantizedRow<Part>* rows, int count, StartCopies start_copies) {
        Activations next = load(rows);
#pragma unroll
        for (int first = 0; first < TILE_M; first += Atom::N) {
            if ((first > 0 || IS_TALLEST && !OVERLAPS_COPIES) && first % BATCH == 0 && first >= count) break;
            const Activations now = next;
            if (first + Atom::N < TILE_M) next = load(rows + first + Atom::N);
            add_products(now, first);
            if constexpr (Part == 1 && Format::FEATURES & HAS_OFFSETS) add_offsets(now.sums, first);
            if (OVERLAPS_COPIES && first == BATCH - 2 * Atom::N) start_copies();
        }
    }

    GYRE_INLINE void collect(Accumulators (&strips)[STRIPS]) const {
#pragma unroll
        for (int i = 0; i < STRIPS * TILE_M / 2; ++i) strips[i % STRIPS][i / STRIPS] = Dots::restore(acc[i % STRIPS][i / STRIPS]);
    }
};
