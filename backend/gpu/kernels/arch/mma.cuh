// MMA atoms, as in CuTe: one warp-level matrix instruction, with its shape, its fragments' layout and their loads.
//
// `Mma<T>` adds A (M x K) times the transpose of B (N x K) to an M x N tile of accumulators. Kernels take every size
// and coordinate from it, and `static_assert` whatever else they rely on. NVIDIA's atom is here, and AMD's in mma_amd.cuh.
#pragma once
#include "arch/primitives.cuh"

// The values of GYRE_MMA.
#define GYRE_MMA_TURING 1
#define GYRE_MMA_AMPERE 2
#define GYRE_MMA_RDNA3 3
#define GYRE_MMA_RDNA4 4
#define GYRE_MMA_CDNA2 5
#define GYRE_MMA_CDNA3 6

// Whether the atoms take subnormal F16 and BF16 operands for zeros.
constexpr bool MMA_FLUSHES_SUBNORMALS = GYRE_MMA == GYRE_MMA_CDNA2;

// The types of operands.
struct Int8 {
    using Acc = int;
    static constexpr int BYTES = 1;
};

struct Uint8 : Int8 {};

template <bool Bfloat>
struct Float16 {
    using Acc = float;
    static constexpr int BYTES = 2;
    static constexpr bool IS_BFLOAT = Bfloat;
};

// The accumulators of NVIDIA's atoms, which wgmma has too. Kernels without tensor cores may keep theirs so, to share an
// epilogue.
struct Accumulators16x8 {
    static constexpr int LANES = 32, M = 16, N = 8;

    // A lane holds LANE_ROWS x LANE_COLUMNS accumulators, row by row. Accumulator (r, c) is in the tile's row
    // `first_row(lane) + row_offset(r)` and column `first_column(lane) + column_offset(c)`.
    static constexpr int LANE_ROWS = 2, LANE_COLUMNS = 2, ACCS = LANE_ROWS * LANE_COLUMNS;
    // How many lanes share a row and how far apart they are, and how many of a lane's columns are adjacent.
    static constexpr int ROW_LANES = 4, ROW_LANE_STEP = 1, ADJACENT_COLUMNS = 2;

    template <class I>
    static GYRE_INLINE I first_row(I lane) { return lane / 4; }
    template <class I>
    static GYRE_INLINE I first_column(I lane) { return lane % 4 * 2; }

    // `r` and `c` may count on through the atoms below and to the right.
    static constexpr GYRE_INLINE int row_offset(int r) { return 8 * r; }
    static constexpr GYRE_INLINE int column_offset(int c) { return c / 2 * N + c % 2; }

    // For a strip of atoms side by side, whose accumulators follow each other: `r` and `c` of accumulator `i`.
    static constexpr GYRE_INLINE int row_of(int i) { return i / 2 % 2; }
    static constexpr GYRE_INLINE int column_of(int i) { return i / 4 * 2 + i % 2; }
    static constexpr GYRE_INLINE int index(int r, int c) { return c / 2 * 4 + 2 * r + c % 2; }
};

#if GYRE_MMA >= GYRE_MMA_RDNA3
#include "arch/mma_amd.cuh"
#elif GYRE_MMA

using MmaLayout = Accumulators16x8;
// The least `Bytes` for which an atom's loads are of whole vectors, and so the fastest.
constexpr int MMA_VECTOR_BYTES = 32;

// mma.sync m16n8k32 for INT8 and m16n8k16 for 16-bit floats. Turing makes each of smaller instructions.
template <class T, int Bytes = 32>
struct Mma : MmaLayout {
    static_assert(Bytes == 32, "the instructions have one depth");
    using Acc = typename T::Acc;
    static constexpr bool IS_UNSIGNED = IS_SAME<T, Uint8>;
    static constexpr int K = 32 / T::BYTES;
    // K in 16-byte vectors.
    static constexpr int K_VECTORS = 2;
    // A lane's registers of each operand, and how many atoms' B one load brings.
    static constexpr int A_WORDS = 4, B_WORDS = 2, B_ATOMS = 2;

    // The loads read shared memory, where `at(row, vector)` is the address of 16 bytes of the operand.
    template <class I, class At>
    static GYRE_INLINE void load_a(u32 (&a)[A_WORDS], I lane, At at) { ptx::ldmatrix(a, at(lane % 16, lane / 16)); }

    template <class I, class At>
    static GYRE_INLINE void load_b(u32 (&b)[B_ATOMS * B_WORDS], I lane, At at) { ptx::ldmatrix(b, at(lane / 16 * 8 + lane % 8, lane / 8 % 2)); }

    // The same words for one atom's N rows, over B_ATOMS steps of K.
    template <class I, class At>
    static GYRE_INLINE void load_b_along_k(u32 (&b)[B_ATOMS * B_WORDS], I lane, At at) { ptx::ldmatrix(b, at(lane % 8, lane / 8)); }

    // As `load_b`, from 16-bit values that are stored as K rows of N.
    template <class I, class At>
    static GYRE_INLINE void load_b_transposed(u32 (&b)[B_ATOMS * B_WORDS], I lane, At at) { ptx::ldmatrix_trans(b, at(lane % 16, lane / 16)); }

    // From a lane's accumulators of the atoms that span K, packed in pairs.
    static GYRE_INLINE void assemble_a(u32 (&a)[A_WORDS], const u32* share) {
#pragma unroll
        for (int i = 0; i < A_WORDS; ++i) a[i] = share[i];
    }

    // Over half of K, for which each of a lane's rows of A has one word, and so has B. It takes no BF16.
    static GYRE_INLINE void multiply_half(Acc* acc, u32 upper, u32 lower, u32 b) {
        if constexpr (T::BYTES == 2) ptx::mma_16x8x8(acc, upper, lower, b);
        else if constexpr (GYRE_MMA == GYRE_MMA_AMPERE && !IS_UNSIGNED) ptx::mma_16x8x16(acc, upper, lower, b);
        else ptx::mma_8x8x16<IS_UNSIGNED>(acc[0], acc[1], upper, b), ptx::mma_8x8x16<IS_UNSIGNED>(acc[2], acc[3], lower, b);
    }

    static GYRE_INLINE void multiply(Acc* acc, const u32 (&a)[A_WORDS], const u32* b) {
        if constexpr (T::BYTES == 1 && GYRE_MMA == GYRE_MMA_AMPERE) {
            ptx::mma_16x8x32<IS_UNSIGNED>(acc, a, b[0], b[1]);
        } else if constexpr (GYRE_MMA == GYRE_MMA_AMPERE) {
            ptx::mma_16x8x16<T::IS_BFLOAT>(acc, a, b[0], b[1]);
        } else {
            static_assert(!IS_SAME<T, Float16<true>>, "Turing has no BF16");
            multiply_half(acc, a[0], a[1], b[0]), multiply_half(acc, a[2], a[3], b[1]);
        }
    }
};

#endif
