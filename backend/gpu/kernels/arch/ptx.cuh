// NVIDIA instructions that have no intrinsic. Kernels reach the portable ones through primitives.cuh.
#pragma once

namespace ptx {

__device__ __forceinline__ unsigned char* dynamic_shared() {
    extern __shared__ __align__(1024) unsigned char base[];
    return base;
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
    return unsigned(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ __forceinline__ unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// From sm_61. This is `__dp4a`, which NVRTC declares but does not define before 12.3.
__device__ __forceinline__ int dot4(int a, int b, int sum) {
    int total;
    asm volatile("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(total) : "r"(a), "r"(b), "r"(sum));
    return total;
}

// From sm_61.
__device__ __forceinline__ unsigned add_unsigned_bytes(unsigned bytes, unsigned sum) {
    asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(bytes));
    return sum;
}

// From sm_75. Rounds four values to the nearest bytes, with ties to even and NaN to 0. From sm_80 it takes two instructions.
template <bool Unsigned>
__device__ __forceinline__ unsigned pack_bytes(float a, float b, float c, float d) {
    unsigned bytes;
#define GYRE_PACK(type)                                                                                   \
    asm("{ .reg .s32 a, b, c, d; .reg .b32 high;"                                                         \
        " cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4; cvt.pack.sat." type ".s32.b32 high, d, c, 0;"     \
        " cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.pack.sat." type ".s32.b32 %0, b, a, high; }"  \
        : "=r"(bytes) : "f"(a), "f"(b), "f"(c), "f"(d))
    if constexpr (Unsigned) GYRE_PACK("u8"); else GYRE_PACK("s8");
#undef GYRE_PACK
    return bytes;
}

// (word & mask) ^ flips, which the compiler makes two instructions of if both are constants.
__device__ __forceinline__ unsigned mask_and_flip(unsigned word, unsigned mask, unsigned flips) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flips));
    return word;
}

// These three work on pairs of F16 values. The first gives half `which` twice, and costs nothing before the others.
__device__ __forceinline__ unsigned repeat_half(unsigned pair, int which) {
    unsigned both;
    if (which == 0) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(both) : "r"(pair));
    else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(both) : "r"(pair));
    return both;
}

__device__ __forceinline__ unsigned sub_f16x2(unsigned a, unsigned b) {
    unsigned difference;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
    return difference;
}

__device__ __forceinline__ unsigned fma_f16x2(unsigned a, unsigned b, unsigned c) {
    unsigned sum;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
    return sum;
}

// Before sm_70, volatile accesses are the relaxed ones, and fences order them.
#if GYRE_SM >= 70
#define GYRE_RELAXED "relaxed.gpu"
#define GYRE_RELEASE(store) store ".release.gpu"
#define GYRE_ACQUIRE(rest) "ld.acquire.gpu" rest
#else
#define GYRE_RELAXED "volatile"
#define GYRE_RELEASE(store) "membar.gl; " store
#define GYRE_ACQUIRE(rest) "ld.volatile" rest " membar.gl;"
#endif

// Whoever has awaited a flag sees what was written before it was raised, by any block.
__device__ __forceinline__ void raise_flag(unsigned* flag) { asm volatile(GYRE_RELEASE("st") ".global.u32 [%0], 1;" ::"l"(flag) : "memory"); }

__device__ __forceinline__ unsigned load_acquired(const unsigned* from) {
    unsigned value;
    asm volatile(GYRE_ACQUIRE(".global.u32 %0, [%1];") : "=r"(value) : "l"(from) : "memory");
    return value;
}

__device__ __forceinline__ void await_flag(const unsigned* flag) {
    while (!load_acquired(flag)) {}
}

__device__ __forceinline__ void await_count(const unsigned* counter, unsigned least) {
    while (load_acquired(counter) < least) {}
}

// As `raise_flag`, but it adds one to a counter, which returns to zero after `last`.
__device__ __forceinline__ void count_released(unsigned* counter, unsigned last) {
    asm volatile(GYRE_RELEASE("red") ".global.inc.u32 [%0], %1;" ::"l"(counter), "r"(last) : "memory");
}

// These let blocks pass values to each other while they run. Each word arrives whole, but in no order.
__device__ __forceinline__ void store_relaxed(float4* to, const float4& value) {
    asm volatile("st." GYRE_RELAXED ".global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w) : "memory");
}

__device__ __forceinline__ uint4 load_relaxed(const float4* from) {
    uint4 bits;
    asm volatile("ld." GYRE_RELAXED ".global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w) : "l"(from) : "memory");
    return bits;
}

// The caches drop what this reads first.
__device__ __forceinline__ uint4 load_once(const uint4* from) {
    uint4 value;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(from));
    return value;
}

// From sm_90. Both `address` and `bytes` are multiples of 16.
__device__ __forceinline__ void prefetch(const void* address, unsigned bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

__device__ __forceinline__ void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// From sm_90.
__device__ __forceinline__ void wait_for_prior_grids() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ __forceinline__ void release_next_grid() { asm volatile("griddepcontrol.launch_dependents;"); }

// From sm_80. Writes 16 bytes, of which those past `bytes` are zero.
__device__ __forceinline__ void cp_async(void* shared, const void* global, int bytes) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global), "r"(bytes)
                 : "memory");
}

__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int GroupsLeft>
__device__ __forceinline__ void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(GroupsLeft) : "memory");
}

// From sm_75. Lane 8m + r names row r of matrix m, 16 bytes long. Lane 4r + w gets word w of row r of each.
__device__ __forceinline__ void ldmatrix(unsigned (&words)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// From sm_75. Lane 4r + w brings word w of row r of both operands, and sums row r, columns 2w and 2w + 1.
template <bool Unsigned>
__device__ __forceinline__ void mma_8x8x16(int& even, int& odd, unsigned a, unsigned b) {
#define GYRE_MMA_SYNC(type) \
    asm("mma.sync.aligned.m8n8k16.row.col.s32." type "." type ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(even), "+r"(odd) : "r"(a), "r"(b))
    if constexpr (Unsigned) GYRE_MMA_SYNC("u8"); else GYRE_MMA_SYNC("s8");
#undef GYRE_MMA_SYNC
}

// From sm_80. `a` holds the upper and lower eight rows of the first 16 bytes, then of the second.
template <bool Unsigned>
__device__ __forceinline__ void mma_16x8x32(int* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define GYRE_MMA_SYNC(type)                                                                                                     \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." type "." type ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (Unsigned) GYRE_MMA_SYNC("u8"); else GYRE_MMA_SYNC("s8");
#undef GYRE_MMA_SYNC
}

// From sm_80. The first half of that, for signed bytes.
__device__ __forceinline__ void mma_16x8x16(int* sums, unsigned upper, unsigned lower, unsigned b) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(upper), "r"(lower), "r"(b));
}

// From sm_75. As `ldmatrix`, but lane 4c + w gets rows 2w and 2w + 1 of 16-bit column c.
__device__ __forceinline__ void ldmatrix_trans(unsigned (&words)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// From sm_75. Adds a product of F16 values to four sums. `upper` and `lower` are of eight rows each.
__device__ __forceinline__ void mma_16x8x8(float* sums, unsigned upper, unsigned lower, unsigned b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper), "r"(lower), "r"(b));
}

// From sm_80. As `mma_16x8x32`, for F16 or BF16 values and four F32 sums.
template <bool Bfloat>
__device__ __forceinline__ void mma_16x8x16(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define GYRE_MMA_SYNC(type)                                                                                                     \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (Bfloat) GYRE_MMA_SYNC("bf16"); else GYRE_MMA_SYNC("f16");
#undef GYRE_MMA_SYNC
}

// Rounds two values to F16, or from sm_80 to BF16.
template <bool Bfloat>
__device__ __forceinline__ unsigned pack_pair(float low, float high) {
    unsigned pair;
    if constexpr (Bfloat) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else if constexpr (GYRE_SM >= 80) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else pair = float_to_half(low) | unsigned(float_to_half(high)) << 16;
    return pair;
}

// These two are good to two units in the last place, and flush subnormals.
__device__ __forceinline__ float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

#if GYRE_SM >= 80
__device__ __forceinline__ unsigned warp_max(unsigned value) { return __reduce_max_sync(0xffffffffu, value); }
#endif

__device__ __forceinline__ float fast_reciprocal(float value) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
    return inverse;
}

}  // namespace ptx
