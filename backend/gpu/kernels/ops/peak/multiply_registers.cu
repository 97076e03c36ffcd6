// Only multiplies what is in registers, to measure the compute roofline that the GEMM kernels are compared with.
//
// MMA_OPERAND_BYTES is 1 for the INT8 atom, 2 for the F16 atom with F32 sums, and 0 for `dot4`. As in a GEMM, each
// step multiplies ROWS fragments of A by COLUMNS fragments of B, for each of DEPTH slices of K. They are random,
// because operands that toggle fewer bits draw less power, and the card then runs at a higher clock.
#include "arch/mma.cuh"

struct MultiplyRegistersParams {
    // Written on a rare condition, so that the compiler cannot drop the products.
    u32* checksum;
    i64 steps;
};

constexpr int THREADS = 256;
constexpr int DEPTH = 2;

#if MMA_OPERAND_BYTES == 0
// One lane's `dot4`, in the form of an atom.
struct Atom {
    using Acc = int;
    static constexpr int A_WORDS = 1, B_WORDS = 1, ACCS = 1;
    static GYRE_INLINE void multiply(Acc* acc, const u32 (&a)[A_WORDS], const u32* b) { *acc = dot4(a[0], *b, *acc); }
};
constexpr int ROWS = 8, COLUMNS = 8, REPEATING_LANE_BITS = 0;
#else
#if MMA_OPERAND_BYTES == 1
using Atom = Mma<Int8>;
#else
using Atom = Mma<Float16<false>>;
#endif
constexpr int ROWS = 64 / Atom::M, COLUMNS = 32 / Atom::N;
// Where each lane holds a whole row, the lanes of a row must hold the same values.
constexpr int REPEATING_LANE_BITS = Atom::A_WORDS == 4 * Atom::K_VECTORS ? Atom::LANES - Atom::M : 0;
#endif

// Marsaglia's xorshift. F16 values keep their random signs and mantissas, and lie between 1/8 and 2.
GYRE_INLINE u32 draw(u32& state) {
    state ^= state << 13;
    state ^= state >> 17;
    state ^= state << 5;
    return MMA_OPERAND_BYTES == 2 ? state & 0x8fff8fffu | 0x30003000u : state;
}

template <int Fragments, int Words>
GYRE_INLINE void draw_fragments(u32 (&fragments)[Fragments][Words], u32& state) {
#pragma unroll
    for (int i = 0; i < Fragments * Words; ++i) fragments[i / Words][i % Words] = draw(state);
}

GYRE_KERNEL(THREADS, 2) gyre_multiply_registers(const MultiplyRegistersParams p) {
    begin_kernel();
    u32 state = (blockIdx.x * THREADS + (threadIdx.x & ~REPEATING_LANE_BITS) + 1) * 0x9e3779b9u;
    u32 a[DEPTH * ROWS][Atom::A_WORDS], b[DEPTH * COLUMNS][Atom::B_WORDS];
    draw_fragments(a, state);
    draw_fragments(b, state);

    Atom::Acc acc[ROWS * COLUMNS][Atom::ACCS] = {};
    // The loop's own instructions compete with `dot4` for issue slots.
#pragma unroll 4
    for (int step = 0; step < int(p.steps); ++step) {
#ifndef GYRE_DOT4
        // The compiler would hoist the scalar products of operands that never change.
        draw_fragments(a, state);
#endif
#pragma unroll
        for (int k = 0; k < DEPTH; ++k) {
#pragma unroll
            for (int i = 0; i < ROWS * COLUMNS; ++i) Atom::multiply(acc[i], a[k * ROWS + i / COLUMNS], b[k * COLUMNS + i % COLUMNS]);
        }
    }

    u32 mixed = 0;
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS * Atom::ACCS; ++i) mixed ^= u32(int(acc[i / Atom::ACCS][i % Atom::ACCS]));
    if (mixed == 0x9e3779b9u) *p.checksum = mixed;
}
