// The INT8 GEMM's mainloop on AMD's matrix cores. Each lane decodes whole sub-blocks, one for each strip and part, and the
// words change lanes in shared memory. A lane then has one row of weights in each atom, so it keeps few scales. A dot
// product takes the same FMAs as on DP4A.
#pragma once
#include "ops/matmul/gemm/int8_w4a8.cuh"
#include "ops/matmul/gemm/strip_atoms.cuh"

GYRE_INLINE StripBuffer* strip_buffers() {
    __shared__ StripBuffer buffers[TILE_WARPS];
    return buffers;
}

template <class Format>
class WarpMainloop {
    using Dots = BiasedDots<Format>;
    static constexpr bool HAS_OFFSET = Format::FEATURES & HAS_OFFSETS;
    // An MMA covers the values that share their scales, and a run of them the values that share the activations' scale.
    static constexpr int RUN = W4A8_GROUP > SUB_BLOCK ? PART_SUB_BLOCKS * SUB_BLOCK : SUB_BLOCK, RUNS = PART_SUB_BLOCKS * SUB_BLOCK / RUN;
    static constexpr int RUN_MMAS = Dots::HAS_HALVES ? 2 : 1, PART_MMAS = RUNS * RUN_MMAS, ATOMS = STRIPS * WAVE_WARPS;
    using Atom = Mma<Int8, RUN / RUN_MMAS>;
    // In a row of a buffer, the vector after the quants has each sub-block's scale, and then its second scale or its offset.
    static constexpr int TERMS = PART_SUB_BLOCKS * SUB_BLOCK / 16;

    const LaneRows lane_rows{atom_row()};
    // By the atom, and so by the strip and then by the wavefront's warp.
    u32 weights[ATOMS][PART_MMAS][Atom::A_WORDS];
    float scales[ATOMS][RUNS][2], corrections[ATOMS][RUNS], offsets[ATOMS][BATCH_SUB_BLOCKS];
    Accumulators acc[STRIPS] = {};

    GYRE_INLINE const u8* own_row(const StagedWeights& staged, int strip) const {
        return staged.stage + (lane_rows.at<Format>(staged, 2 * strip) + atom_half() * (HALF_N * WEIGHT_PITCH));
    }

    // From the lane's sub-block of a strip, with signed quants.
    template <int Part>
    GYRE_INLINE void make_fragments(const StagedWeights& staged, int strip, const SubBlock& decoded) {
        const u32 lane = threadIdx.x % Atom::LANES, own = decoded_sub_block();
        const bool exists = staged.has<Format>(PART_SUB_BLOCKS * Part + own);
        uint4* const row = strip_buffers()[threadIdx.x / WARP].rows[Atom::first_row(lane)];
        sync_warp();
        row[2 * own] = decoded.half(0), row[2 * own + 1] = decoded.half(1);
        reinterpret_cast<float2*>(row + TERMS)[own] = make_float2(exists ? decoded.scales[0] : 0.0f, !exists ? 0.0f : HAS_OFFSET ? decoded.offsets[0] : decoded.scales[1]);
        sync_warp();
#pragma unroll
        for (int warp = 0; warp < WAVE_WARPS; ++warp) {
            const StripBuffer& buffer = strip_buffers()[first_warp_of_wave() + warp];
            const int atom = strip * WAVE_WARPS + warp;
#pragma unroll
            for (int i = 0; i < PART_MMAS; ++i) Atom::load_a(weights[atom][i], lane, [&](u32 r, u32 vector) { return buffer.rows[r] + Atom::K_VECTORS * i + vector; });
            float terms[2 * PART_SUB_BLOCKS];
            unpack_floats(terms, buffer.rows[Atom::first_row(lane)][TERMS]);
#pragma unroll
            for (int run = 0; run < RUNS; ++run) {
                scales[atom][run][0] = terms[2 * run], scales[atom][run][1] = offsets[atom][PART_SUB_BLOCKS * Part + run] = terms[2 * run + 1];
                corrections[atom][run] = Dots::prepare(scales[atom][run], true);
            }
        }
    }

    // `decode(strip)` gives those sub-blocks.
    template <int Part, class Decode>
    GYRE_INLINE void make_fragments(const StagedWeights& staged, Decode decode) {
        const SubBlock first = decode(0), second = decode(1);
        make_fragments<Part>(staged, 0, first), make_fragments<Part>(staged, 1, second);
    }

    // Of a lane's accumulator `i` for the tile's rows from `first` on.
    GYRE_INLINE float& total(int atom, int first, int i) { return acc[atom / WAVE_WARPS][atom % WAVE_WARPS * STRIP_ACCS + first / Atom::N * Atom::ACCS + i]; }

    template <int Part>
    GYRE_INLINE void add_products(const QuantizedRow<Part>* rows, int first) {
        const u32 lane = threadIdx.x % Atom::LANES;
        float row_scales[Atom::ACCS / 2][2 * PART_SUB_BLOCKS];
#pragma unroll
        for (int i = 0; i < Atom::ACCS; i += 2) unpack_floats(row_scales[i / 2], *reinterpret_cast<const uint4*>((rows + k_half() + Atom::first_column(lane))[first + i].scales));
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            u32 quants[RUN_MMAS][Atom::B_WORDS];
#pragma unroll
            for (int i = 0; i < RUN_MMAS; ++i) {
                Atom::load_b(quants[i], lane, [&](u32 r, u32 vector) { return (rows + r)[first].quants[k_half()] + 16 * vector + Atom::K * (RUN_MMAS * run + i); });
            }
#pragma unroll
            for (int atom = 0; atom < ATOMS; ++atom) {
                int dots[RUN_MMAS][Atom::ACCS];
#pragma unroll
                for (int i = 0; i < RUN_MMAS * Atom::ACCS; ++i) dots[i % RUN_MMAS][i / RUN_MMAS] = Dots::START;
#pragma unroll
                for (int i = 0; i < RUN_MMAS; ++i) Atom::multiply(dots[i], weights[atom][RUN_MMAS * run + i], quants[i]);
#pragma unroll
                for (int i = 0; i < Atom::ACCS; ++i) {
                    float& sum = total(atom, first, i);
                    sum = fmaf(Dots::scaled(dots[0][i], dots[RUN_MMAS - 1][i], scales[atom][run], corrections[atom][run]), row_scales[i / 2][i % 2 * 2 + run], sum);
                }
            }
        }
    }

    GYRE_INLINE void add_offsets(const QuantizedRow<1>* rows, int first) {
#pragma unroll
        for (int i = 0; i < Atom::ACCS; ++i) {
            float sums[BATCH_SUB_BLOCKS];
            unpack_floats(sums, reinterpret_cast<const uint4*>((rows + Atom::first_column(threadIdx.x))[first + i].sums)[k_half()]);
#pragma unroll
            for (int j = 0; j < ATOMS * BATCH_SUB_BLOCKS; ++j) total(j % ATOMS, first, i) = fmaf(offsets[j % ATOMS][j / ATOMS], sums[j / ATOMS], total(j % ATOMS, first, i));
        }
    }

public:
    static constexpr bool OVERLAPS_COPIES = false;

#if W4A8_GROUP
    template <int Part>
    GYRE_INLINE void read_weights(const StagedWeights& staged, const GroupTerms& terms, const GroupTensors& tensors) {
        make_fragments<Part>(staged, [&](int strip) { return terms.decode<Part>(tensors, strip, own_row(staged, strip)); });
    }
#endif

    template <int Part>
    GYRE_INLINE void read_weights(const StagedWeights& staged) {
        const u32 sub_block = BATCH_SUB_BLOCKS * k_half() + PART_SUB_BLOCKS * Part + decoded_sub_block();
        make_fragments<Part>(staged, [&](int strip) { return decode_staged<Format>(own_row(staged, strip), sub_block, Dots::FACTOR); });
    }

    // By the tile's first `count` rows, or a few more. A loop would be unrolled too late to keep the members in registers.
    template <int Part, int First = 0, class StartCopies>
    GYRE_INLINE void multiply(const QuantizedRow<Part>* rows, int count, StartCopies unused) {
        add_products(rows, First);
        if constexpr (Part == 1 && HAS_OFFSET) add_offsets(rows, First);
#pragma unroll
        for (int i = 0; i < ATOMS * Atom::ACCS; ++i) pin_register(total(i % ATOMS, First, i / ATOMS));
        if constexpr (First + Atom::N < TILE_M) {
            if (First + Atom::N < count) multiply<Part, First + Atom::N>(rows, count, unused);
        }
    }

    GYRE_INLINE void collect(Accumulators (&strips)[STRIPS]) const {
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip) move_to_strip(strips[strip], acc[strip], strip_buffers());
#pragma unroll
        for (int i = 0; i < STRIPS * TILE_M / 2; ++i) strips[i % STRIPS][i / STRIPS] = Dots::restore(strips[i % STRIPS][i / STRIPS]);
    }
};
