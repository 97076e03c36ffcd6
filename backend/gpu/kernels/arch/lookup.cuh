// Table lookups in as few instructions as a card allows, for decoders that are bound by them.
#pragma once
#include "arch/primitives.cuh"

#if defined(__CUDACC_VER_MAJOR__) && !GYRE_HIP
// `__byte_perm` for selectors whose low four nibbles are below 8. That function spends an instruction on making them so.
GYRE_INLINE u32 pick_bytes(u32 low, u32 high, u32 selectors) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selectors));
    return picked;
}

// `(word & mask) | others`, which the compiler makes two instructions of where it knows something of both.
GYRE_INLINE u32 mask_and_merge(u32 word, u32 mask, u32 others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(others));
    return word;
}

// The bits of `ones` where `mask` is set, and elsewhere those of `zeros`, likewise in one instruction.
GYRE_INLINE u32 pick_bits(u32 mask, u32 ones, u32 zeros) {
    asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(ones) : "r"(mask), "r"(zeros));
    return ones;
}

// The same value, since blocks have one axis. The compiler then keeps it in a register of each lane. It keeps a constant
// in the warp's registers, and spends instructions on each use that cannot read those.
GYRE_INLINE u32 per_lane(u32 constant) { return constant + threadIdx.y; }

// From a table in global memory that no kernel writes. The compiler's own address takes an instruction more.
GYRE_INLINE u32 table_entry(const u16* table, u32 index) {
    u32 entry;
    asm("{ .reg .b64 at; mad.wide.u32 at, %2, 2, %1; ld.global.nc.u16 %0, [at]; }" : "=r"(entry) : "l"(__cvta_generic_to_global(table)), "r"(index));
    return entry;
}
#else
GYRE_INLINE u32 pick_bytes(u32 low, u32 high, u32 selectors) { return __byte_perm(low, high, selectors); }
GYRE_INLINE u32 mask_and_merge(u32 word, u32 mask, u32 others) { return (word & mask) | others; }
GYRE_INLINE u32 pick_bits(u32 mask, u32 ones, u32 zeros) { return (ones & mask) | (zeros & ~mask); }
GYRE_INLINE u32 per_lane(u32 constant) { return constant; }
GYRE_INLINE u32 table_entry(const u16* table, u32 index) { return table[index]; }
#endif
