// The MMA atom on AMD's matrix cores: WMMA on RDNA3 and RDNA4, and MFMA on CDNA2 and CDNA3. Only mma.cuh includes it.
//
// The instructions give a lane one column of the result, so the atom's A is their second operand. A lane then has one row
// of A and adjacent accumulators in that row. The order of K matters only in that A and B must share it, so a lane takes
// adjacent bytes of each.
#pragma once

// It has the members of `Accumulators16x8`.
struct Accumulators16x16 {
    static constexpr int LANES = GYRE_WAVE, M = 16, N = 16;
    static constexpr int LANE_ROWS = 1, LANE_COLUMNS = M * N / LANES, ACCS = LANE_COLUMNS;
    static constexpr int ROW_LANES = LANES / M, ROW_LANE_STEP = M, ADJACENT_COLUMNS = ACCS;

    template <class I>
    static GYRE_INLINE I first_row(I lane) { return lane % M; }
    template <class I>
    static GYRE_INLINE I first_column(I lane) { return lane % LANES / M * ACCS; }

    static constexpr GYRE_INLINE int row_offset(int r) { return M * r; }
    static constexpr GYRE_INLINE int column_offset(int c) { return c / ACCS * N + c % ACCS; }

    static constexpr GYRE_INLINE int row_of(int) { return 0; }
    static constexpr GYRE_INLINE int column_of(int i) { return i; }
    static constexpr GYRE_INLINE int index(int, int c) { return c; }
};

using MmaLayout = Accumulators16x16;

// Among how many lanes a row of an operand is divided. On RDNA3 both of a row's lanes must hold all of it.
constexpr int OPERAND_LANES = GYRE_MMA == GYRE_MMA_RDNA3 ? 1 : MmaLayout::ROW_LANES;
constexpr int MMA_VECTOR_BYTES = 16 * OPERAND_LANES;

template <class T, int Count>
struct Registers {
    typedef T Vector __attribute__((vector_size(Count * sizeof(T))));

    static GYRE_INLINE Vector of(const void* values) {
        Vector vector;
        __builtin_memcpy(&vector, values, sizeof vector);
        return vector;
    }
};

// One instruction, for which a lane has WORDS of each operand.
template <class T>
struct MatrixInstruction {
    static constexpr int K = GYRE_MMA == GYRE_MMA_CDNA3 && T::BYTES == 1 ? 32 : 16, WORDS = K * T::BYTES / 4 / OPERAND_LANES;
    using Sums = Registers<typename T::Acc, MmaLayout::ACCS>;
    using Bytes = Registers<int, WORDS>;
    using Halves = Registers<_Float16, 2 * WORDS>;
    using Bfloats = Registers<short, 2 * WORDS>;

    static GYRE_INLINE typename Sums::Vector run(const u32* a, const u32* b, typename Sums::Vector sums) {
        static_assert(!IS_SAME<T, Uint8>, "MFMA takes no unsigned bytes");
#if GYRE_MMA == GYRE_MMA_RDNA3
        if constexpr (T::BYTES == 1) return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, Bytes::of(b), true, Bytes::of(a), sums, false);
        else if constexpr (T::IS_BFLOAT) return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(Bfloats::of(b), Bfloats::of(a), sums);
        else return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(Halves::of(b), Halves::of(a), sums);
#elif GYRE_MMA == GYRE_MMA_RDNA4
        if constexpr (T::BYTES == 1) return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, Bytes::of(b), true, Bytes::of(a), sums, false);
        else if constexpr (T::IS_BFLOAT) return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(Bfloats::of(b), Bfloats::of(a), sums);
        else return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(Halves::of(b), Halves::of(a), sums);
#else
#if GYRE_MMA == GYRE_MMA_CDNA2
        if constexpr (T::BYTES == 1) return __builtin_amdgcn_mfma_i32_16x16x16i8(*b, *a, sums, 0, 0, 0);
#else
        if constexpr (T::BYTES == 1) return __builtin_amdgcn_mfma_i32_16x16x32_i8((long)Bytes::of(b), (long)Bytes::of(a), sums, 0, 0, 0);
#endif
        else if constexpr (T::IS_BFLOAT) return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(Bfloats::of(b), Bfloats::of(a), sums, 0, 0, 0);
        else return __builtin_amdgcn_mfma_f32_16x16x16f16(Halves::of(b), Halves::of(a), sums, 0, 0, 0);
#endif
    }
};

// `Bytes` of each row are its K: 16 for INT8, 32, or 64. No load transposes. CDNA2 takes subnormal F16 and BF16 operands for zeros.
template <class T, int Bytes = 32>
struct Mma : MmaLayout {
    using Acc = typename T::Acc;
    static constexpr int K = Bytes / T::BYTES, K_VECTORS = Bytes / 16;
    static constexpr int A_WORDS = Bytes / 4 / OPERAND_LANES, B_WORDS = A_WORDS, B_ATOMS = 1;
    // Of a row of A, if its ROW_LANES lanes divide it evenly and in order.
    static constexpr int SHARE_WORDS = Bytes / 4 / ROW_LANES;

    // The row of B that a lane brings. RDNA3's lanes get alternate results, which this order makes adjacent.
    template <class I>
    static GYRE_INLINE I b_row(I lane) { return GYRE_MMA == GYRE_MMA_RDNA3 ? lane % 2 * 8 + lane % N / 2 : lane % N; }
    // The first word of a row that it brings, of either operand.
    template <class I>
    static GYRE_INLINE I first_word(I lane) { return lane / M % OPERAND_LANES * A_WORDS; }

    template <class I, class At>
    static GYRE_INLINE void load_a(u32 (&a)[A_WORDS], I lane, At at) { load_row(a, first_row(lane), first_word(lane), at); }

    template <class I, class At>
    static GYRE_INLINE void load_b(u32 (&b)[B_WORDS], I lane, At at) { load_row(b, b_row(lane), first_word(lane), at); }

    // From each lane's share, such as its accumulators of one atom, packed in pairs.
    static GYRE_INLINE void assemble_a(u32 (&a)[A_WORDS], const u32* share) {
#pragma unroll
        for (int i = 0; i < SHARE_WORDS; ++i) {
#if GYRE_MMA == GYRE_MMA_RDNA3
            const u32 other = amdgcn::swap_rows(share[i]);
            const bool is_second = threadIdx.x & M;
            a[i] = is_second ? other : share[i], a[SHARE_WORDS + i] = is_second ? share[i] : other;
#else
            a[i] = share[i];
#endif
        }
    }

    // Every lane of the wavefront must call it.
    static GYRE_INLINE void multiply(Acc* acc, const u32 (&a)[A_WORDS], const u32* b) {
        using Instruction = MatrixInstruction<T>;
        auto sums = Instruction::Sums::of(acc);
        if constexpr (A_WORDS < Instruction::WORDS) {
            static_assert(T::BYTES == 1 && A_WORDS == 1, "only CDNA3's INT8 instruction is deeper than an atom");
            const u32 padded[2][2] = {{a[0]}, {b[0]}};
            sums = Instruction::run(padded[0], padded[1], sums);
        } else {
#pragma unroll
            for (int word = 0; word < A_WORDS; word += Instruction::WORDS) sums = Instruction::run(a + word, b + word, sums);
        }
#pragma unroll
        for (int i = 0; i < ACCS; ++i) acc[i] = sums[i];
    }

private:
    template <class I, class At>
    static GYRE_INLINE void load_row(u32 (&words)[A_WORDS], I row, I first, At at) {
        constexpr int STEP = A_WORDS < 4 ? A_WORDS : 4;
        using Piece = typename Registers<u32, STEP>::Vector;
#pragma unroll
        for (int word = 0; word < A_WORDS; word += STEP) {
            Piece piece = reinterpret_cast<const Piece*>(at(row, first / 4 + word / 4))[first % 4 / STEP];
            // The compiler would load its second half again, as the 64-bit integer that the instruction takes.
            if constexpr (GYRE_MMA == GYRE_MMA_CDNA3 && T::BYTES == 1 && STEP == 4) amdgcn::hide_origin(piece);
#pragma unroll
            for (int i = 0; i < STEP; ++i) words[word + i] = piece[i];
        }
    }
};
