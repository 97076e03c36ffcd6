// What the mainloops share. Each is a warp's MMAs of 16 rows of weights by a few rows of activation blocks. The weights
// are the A operand. A lane reads row `g` of both halves of the MMA tile, and is number `t` of the four lanes that share
// those rows.
#pragma once
#include "arch/mma.cuh"
#include "formats/dispatch.cuh"
#include "formats/fp8.cuh"
#include "ops/matmul/gemv/schedule.cuh"

using Atom = Mma<Int8>;
static_assert(Atom::M == 2 * HALF_TILE && Atom::ROW_LANES == 4 && Atom::A_WORDS == 4, "the formats' readers make this A fragment");

// Where the operands of a warp K tile lie in shared memory. Those past the end of K, and up to three rows past the last,
// may be read, and are left out.
struct WarpOperands {
    const u8* stage;
    // Offsets of the lane's rows.
    u32 rows[2];
    // The K tile's first activation block in the first row, and how many the row has from there on.
    const u8* act_blocks;
    u32 act_blocks_left;
    u32 warp_k;
};

// An integer accumulator that starts here has the bits of the float `ORIGIN` plus its value, so converting it is a
// subtraction.
constexpr int ORIGIN_BITS = 0x4b400000;
constexpr float ORIGIN = 12582912.0f;
