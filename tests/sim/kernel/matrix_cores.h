// The builtins for AMD's matrix instructions, each only for the family that has it. The stand-in compiler
// names that as SIM_RDNA3, SIM_RDNA4, SIM_CDNA2 or SIM_CDNA3.
//
// All are 16 x 16. `lane % 16` is the row of A, and the column of B and of the sums. The tests hold the rest
// of each layout against tests/data/amd-matrix-layouts.txt.
#pragma once

namespace sim {

template <class T, int Count>
struct VectorOf {
    typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};
template <class T, int Count>
using Vector = typename VectorOf<T, Count>::Type;

enum class Values { int8, f16, bf16 };

// A lane has `Count` values of each operand.
template <Values Kind, int Count, class Sum>
struct MatrixInstruction {
    static constexpr int BYTES = Kind == Values::int8 ? 1 : 2, SUMS = 256 / SIM_WAVE;
    static constexpr int DEPTH = SIM_RDNA3 ? Count : Count * SIM_WAVE / 16;
    using Sums = Vector<Sum, SUMS>;

    unsigned operands[2][Count * BYTES / 4];
    bool are_signed[2];
    Sums sums;

    static constexpr int k_of(int lane, int value) {
        if (SIM_RDNA3) return value;
        if (SIM_RDNA4 && BYTES == 2) return value / 4 * 8 + lane / 16 * 4 + value % 4;
        return lane / 16 * Count + value;
    }

    static constexpr int row_of(int lane, int sum) {
        return SIM_RDNA3 ? 2 * sum + lane / 16 : lane / 16 * SUMS + sum;
    }

    SIM_UNCHECKED Sum value(int operand, int i) const {
        const unsigned word = operands[operand][i * BYTES / 4];
        if (Kind == Values::int8) return (signed char)(word >> 8 * (i % 4)) & (are_signed[operand] ? -1 : 0xff);
        // CDNA2 flushes subnormal operands.
        if (SIM_CDNA2 && !(word >> 16 * (i % 2) & (Kind == Values::f16 ? 0x7c00 : 0x7f80))) return 0;
        return widen<Kind == Values::bf16>(word, i % 2);
    }

    SIM_UNCHECKED __attribute__((optimize("O3"))) static void run(void* const* lanes) {
        Sum a[16][DEPTH], b[DEPTH][16], products[16][16] = {};
        for (int lane = 0; lane < SIM_WAVE; ++lane) {
            const auto& mine = operands_of<MatrixInstruction>(lanes, lane);
            if (SIM_RDNA3 && lane >= 16) {
                const auto& first = operands_of<MatrixInstruction>(lanes, lane - 16);
                for (int i = 0; i < Count * BYTES / 4; ++i) {
                    if (mine.operands[0][i] != first.operands[0][i] || mine.operands[1][i] != first.operands[1][i])
                        sim_fail("lanes 16 to 31 must repeat the operands of lanes 0 to 15");
                }
                continue;
            }
            for (int i = 0; i < Count; ++i)
                a[lane % 16][k_of(lane, i)] = mine.value(0, i), b[k_of(lane, i)][lane % 16] = mine.value(1, i);
        }
        for (int row = 0; row < 16; ++row) {
            for (int k = 0; k < DEPTH; ++k) {
                for (int column = 0; column < 16; ++column) products[row][column] += a[row][k] * b[k][column];
            }
        }
        for (int lane = 0; lane < SIM_WAVE; ++lane) {
            for (int i = 0; i < SUMS; ++i)
                static_cast<MatrixInstruction*>(lanes[lane])->sums[i] += products[row_of(lane, i)][lane % 16];
        }
    }

    template <class Operand>
    SIM_UNCHECKED static Sums issue(Operand a, Operand b, Sums sums, bool a_signed = true, bool b_signed = true) {
        static_assert(sizeof a == sizeof operands[0]);
        MatrixInstruction mine{{}, {a_signed, b_signed}, sums};
        __builtin_memcpy(mine.operands[0], &a, sizeof a), __builtin_memcpy(mine.operands[1], &b, sizeof b);
        sim_meet_wave(~0ull >> (64 - SIM_WAVE), run, &mine);
        return mine.sums;
    }
};

}  // namespace sim

#define SIM_INT8_WMMA(name, count)                                                                       \
    SIM_UNCHECKED inline auto name(bool a_signed, sim::Vector<int, count / 4> a, bool b_signed,          \
                                   sim::Vector<int, count / 4> b, sim::Vector<int, 8> sums, bool clamps) { \
        if (clamps) sim_fail("clamping is not simulated");                                               \
        return sim::MatrixInstruction<sim::Values::int8, count, int>::issue(a, b, sums, a_signed, b_signed); \
    }
#define SIM_FLOAT_WMMA(name, kind, T, count)                                                                  \
    SIM_UNCHECKED inline auto name(sim::Vector<T, count> a, sim::Vector<T, count> b, sim::Vector<float, 8> sums) { \
        return sim::MatrixInstruction<sim::Values::kind, count, float>::issue(a, b, sums);                    \
    }
#define SIM_MFMA(name, kind, count, Sum, ...)                                                               \
    SIM_UNCHECKED inline auto name(__VA_ARGS__ a, __VA_ARGS__ b, sim::Vector<Sum, 4> sums, int cbsz, int abid, \
                                   int blgp) {                                                              \
        if (cbsz || abid || blgp) sim_fail("broadcasts are not simulated");                                 \
        return sim::MatrixInstruction<sim::Values::kind, count, Sum>::issue(a, b, sums);                    \
    }

#if SIM_RDNA3
SIM_INT8_WMMA(__builtin_amdgcn_wmma_i32_16x16x16_iu8_w32, 16)
SIM_FLOAT_WMMA(__builtin_amdgcn_wmma_f32_16x16x16_f16_w32, f16, _Float16, 16)
SIM_FLOAT_WMMA(__builtin_amdgcn_wmma_f32_16x16x16_bf16_w32, bf16, short, 16)
#elif SIM_RDNA4
SIM_INT8_WMMA(__builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12, 8)
SIM_FLOAT_WMMA(__builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12, f16, _Float16, 8)
SIM_FLOAT_WMMA(__builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12, bf16, short, 8)
#elif SIM_CDNA2 || SIM_CDNA3
#if SIM_CDNA2
SIM_MFMA(__builtin_amdgcn_mfma_i32_16x16x16i8, int8, 4, int, int)
#else
SIM_MFMA(__builtin_amdgcn_mfma_i32_16x16x32_i8, int8, 8, int, long)
#endif
SIM_MFMA(__builtin_amdgcn_mfma_f32_16x16x16f16, f16, 4, float, sim::Vector<_Float16, 4>)
SIM_MFMA(__builtin_amdgcn_mfma_f32_16x16x16bf16_1k, bf16, 4, float, sim::Vector<short, 4>)
#endif
