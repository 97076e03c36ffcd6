// What kernels may use on every card, with each difference between vendors and generations.
#pragma once

#if GYRE_HIP
#include "arch/amdgcn.cuh"
#else
#include "arch/ptx.cuh"
#endif

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#define GYRE_INLINE __device__ __forceinline__

// For the checks that the build appends to each file that declares an argument. NVRTC has no `offsetof`.
#ifdef __CUDACC_VER_MAJOR__
#define GYRE_OFFSET(Struct, field) __INTADDR__(&((Struct*)0)->field)
#else
#define GYRE_OFFSET(Struct, field) __builtin_offsetof(Struct, field)
#endif

// Declares a kernel of at most `threads` threads. Cards with cp.async need no registers to stage loads, and are asked
// to fit `blocks` blocks on an SM.
#if GYRE_CP_ASYNC
#define GYRE_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#else
#define GYRE_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, 1)
#endif

// The same for a kernel whose vector instructions work on each MMA's results. With more than 256 registers, CDNA would put
// those where only a copy can read them.
#if GYRE_MMA && GYRE_WAVE == 64
#define GYRE_SCALING_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, 2)
#else
#define GYRE_SCALING_KERNEL GYRE_KERNEL
#endif

// Follows `GYRE_KERNEL`, and limits a lane's registers on AMD's cards.
#ifdef __AMDGCN__
#define GYRE_MAX_REGISTERS(count) __attribute__((amdgpu_num_vgpr(count)))
#else
#define GYRE_MAX_REGISTERS(count)
#endif

// Marks an argument that is read in place, through references. Older cards' compilers must work that out themselves.
#if GYRE_SM >= 70
#define GYRE_IN_PLACE __grid_constant__
#else
#define GYRE_IN_PLACE
#endif

// Lanes that work together by shuffles. An AMD wavefront is one such warp or two.
constexpr int WARP = 32;

template <class A, class B>
constexpr bool IS_SAME = false;
template <class A>
constexpr bool IS_SAME<A, A> = true;

GYRE_INLINE int divide_up(int count, int size) { return (count + size - 1) / size; }

// With programmatic dependent launch (PDL), a kernel starts while the previous one still runs. Until it has called
// `pdl_wait`, it may touch memory with `prefetch` alone. `pdl_launch_dependents` lets the next one start likewise.
#if GYRE_PDL
GYRE_INLINE void pdl_wait() { ptx::wait_for_prior_grids(); }
GYRE_INLINE void pdl_launch_dependents() { ptx::release_next_grid(); }
GYRE_INLINE void prefetch(const void* address, u32 bytes) {
    if (bytes >= 16) ptx::prefetch(reinterpret_cast<const void*>(reinterpret_cast<i64>(address) & ~15ll), bytes & ~15u);
}
#else
GYRE_INLINE void pdl_wait() {}
GYRE_INLINE void pdl_launch_dependents() {}
GYRE_INLINE void prefetch(const void*, u32) {}
#endif

GYRE_INLINE void begin_kernel() {
    pdl_wait();
    pdl_launch_dependents();
}

// Rounds ties to even, as `float_to_half` does, and keeps a NaN.
GYRE_INLINE u16 float_to_bfloat(float value) {
    const u32 bits = __float_as_uint(value);
    return u16(value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// The shuffles, `ballot` and `sync_warp` need the whole warp. `shuffle` reads its lane `lane % WARP`. `load_once` is for
// data that this kernel will not come back to. ptx.cuh and amdgcn.cuh describe the others.
// `any_lane` and `wave_uniform` span the whole wavefront.
#if GYRE_HIP
template <class T>
GYRE_INLINE T shuffle_xor(T value, int mask) {
    // Only a kernel that gets the first-use check defines this. Those that back it up keep to HIP's own function.
#ifdef GYRE_SHUFFLES_BY_DPP
    if constexpr (sizeof(T) == sizeof(u32)) return __builtin_bit_cast(T, amdgcn::shuffle_xor(__builtin_bit_cast(u32, value), mask));
    else
#endif
    return __shfl_xor(value, mask);
}
template <class T>
GYRE_INLINE T shuffle(T value, int lane) {
    return __shfl(value, lane & (WARP - 1), WARP);
}
GYRE_INLINE u32 ballot(bool vote) { return u32(amdgcn::ballot(vote) >> (threadIdx.x % GYRE_WAVE & WARP)); }
GYRE_INLINE bool any_lane(bool vote) { return amdgcn::ballot(vote) != 0; }
using amdgcn::sync_shared, amdgcn::wave_uniform;
GYRE_INLINE void sync_warp() { amdgcn::sync_wavefront(); }
GYRE_INLINE float half_to_float(u16 bits) { return float(__builtin_bit_cast(_Float16, bits)); }
GYRE_INLINE u16 float_to_half(float value) { return __builtin_bit_cast(u16, _Float16(value)); }
template <bool Bfloat>
GYRE_INLINE u32 pack_pair(float low, float high) {
    return Bfloat ? float_to_bfloat(low) | u32(float_to_bfloat(high)) << 16 : amdgcn::pack_halves(low, high);
}
GYRE_INLINE u32 mask_and_flip(u32 word, u32 mask, u32 flips) { return (word & mask) ^ flips; }
using amdgcn::dynamic_shared, amdgcn::fast_reciprocal, amdgcn::fma_f16x2, amdgcn::in_global, amdgcn::power_of_two, amdgcn::repeat_half, amdgcn::sub_f16x2;
GYRE_INLINE uint4 load_once(const void* from) { return *static_cast<const uint4*>(from); }
#else
template <class T>
GYRE_INLINE T shuffle_xor(T value, int mask) {
    return __shfl_xor_sync(0xffffffffu, value, mask);
}
template <class T>
GYRE_INLINE T shuffle(T value, int lane) {
    return __shfl_sync(0xffffffffu, value, lane);
}
// NVRTC has a `ballot(bool)` of its own, which no card from Volta on can run.
GYRE_INLINE u32 ballot_sync(int vote) { return __ballot_sync(0xffffffffu, vote); }
#define ballot ballot_sync
GYRE_INLINE u32 any_lane(int vote) { return ballot(vote); }
GYRE_INLINE u32 wave_uniform(u32 word) { return word; }
GYRE_INLINE void sync_shared() { __syncthreads(); }
GYRE_INLINE void sync_warp() { __syncwarp(); }
GYRE_INLINE float half_to_float(u16 bits) { return ptx::half_to_float(bits); }
GYRE_INLINE u16 float_to_half(float value) { return ptx::float_to_half(value); }
template <class T>
GYRE_INLINE T* in_global(T* pointer) {
    return pointer;
}
using ptx::dynamic_shared, ptx::fast_reciprocal, ptx::fma_f16x2, ptx::mask_and_flip, ptx::pack_pair, ptx::power_of_two, ptx::repeat_half, ptx::sub_f16x2;
GYRE_INLINE uint4 load_once(const void* from) { return ptx::load_once(static_cast<const uint4*>(from)); }
#endif

#ifdef __AMDGCN__
// HIP's own `__byte_perm` indexes an array, which on gfx9 puts it in scratch memory. The instruction takes a byte
// of selector where CUDA's takes a nibble, so unless they are constant, one more of it spreads the nibbles.
GYRE_INLINE u32 permute_bytes(u32 low, u32 high, u32 nibbles) {
    return amdgcn::select_bytes(low, high, amdgcn::select_bytes(nibbles, nibbles >> 4, 0x05010400u) & 0x07070707u);
}
#define __byte_perm permute_bytes
// Has `value` computed by this point. AMD's compiler otherwise sinks arithmetic past later branches, and spills
// the operands that it loaded for it.
template <class T>
GYRE_INLINE void pin_register(T& value) { asm volatile("" : "+v"(value)); }
// No instruction moves past this point. To save registers, AMD's compiler otherwise starts each load just before its use.
GYRE_INLINE void pin_order() { __builtin_amdgcn_sched_barrier(0); }
#else
template <class T>
GYRE_INLINE void pin_register(T&) {}
GYRE_INLINE void pin_order() {}
#endif

// `threadIdx.x`, inside a loop that has no registers to spare. AMD's compiler would work out what follows from it before
// the loop, and spill that.
GYRE_INLINE u32 late_thread() {
    u32 thread = threadIdx.x;
    pin_register(thread);
    return thread;
}

// Has `word` computed by this point, where the compiler would compute it again after each later branch.
#if GYRE_HIP
GYRE_INLINE void pin_word(u32& word) { pin_register(word); }
#else
GYRE_INLINE void pin_word(u32& word) { asm volatile("" : "+r"(word)); }
#endif

// Brings the bytes around an address to the cache, on any card. Most of AMD's have no such instruction, so they load a
// byte, which must be readable, and wait for it in `finish`.
class Prefetch {
    u32 loaded = 0;

public:
#if GYRE_HIP
    GYRE_INLINE void start(const u8* address) { loaded = *address; }
#else
    GYRE_INLINE void start(const u8* address) { ptx::prefetch_line(address); }
#endif
    GYRE_INLINE void finish() { pin_register(loaded); }
};

#if !GYRE_HIP
#if GYRE_SM >= 61
#define GYRE_DOT4(a, b, sum) ptx::dot4(a, b, sum)
#endif
#elif __has_builtin(__builtin_amdgcn_sudot4)
#define GYRE_DOT4(a, b, sum) __builtin_amdgcn_sudot4(true, a, true, b, sum, false)
#elif __has_builtin(__builtin_amdgcn_sdot4)
#define GYRE_DOT4(a, b, sum) __builtin_amdgcn_sdot4(a, b, sum, false)
#define GYRE_CLAMPED_DOT4(a, b, sum) __builtin_amdgcn_sdot4(a, b, sum, true)
#endif

// Adds the products of four pairs of signed bytes to `sum`.
GYRE_INLINE int dot4(u32 a, u32 b, int sum) {
#ifdef GYRE_DOT4
    return GYRE_DOT4(int(a), int(b), sum);
#else
#pragma unroll
    for (int shift = 0; shift < 32; shift += 8) sum += i8(a >> shift) * i8(b >> shift);
    return sum;
#endif
}

// The same for a `start` that is kept, and a result that does not overflow. RDNA2's usual instruction adds in place, after
// a copy, but the one that can clamp need not.
GYRE_INLINE int dot4_from(u32 a, u32 b, int start) {
#ifdef GYRE_CLAMPED_DOT4
    return GYRE_CLAMPED_DOT4(int(a), int(b), start);
#else
    return dot4(a, b, start);
#endif
}

GYRE_INLINE int dot16_from(const uint4& a, const uint4& b, int start) {
    return dot4(a.w, b.w, dot4(a.z, b.z, dot4(a.y, b.y, dot4_from(a.x, b.x, start))));
}

GYRE_INLINE int dot16(const uint4& a, const uint4& b, int sum) {
    return dot4(a.w, b.w, dot4(a.z, b.z, dot4(a.y, b.y, dot4(a.x, b.x, sum))));
}

// Every lane of each aligned group of `lanes` lanes gets the group's result. The order is fixed.
template <class T>
GYRE_INLINE T lane_sum(T value, int lanes = WARP) {
#pragma unroll
    for (int mask = lanes / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
    return value;
}

GYRE_INLINE float lane_max(float value, int lanes = WARP) {
#pragma unroll
    for (int mask = lanes / 2; mask > 0; mask /= 2) value = fmaxf(value, shuffle_xor(value, mask));
    return value;
}

GYRE_INLINE u32 warp_max(u32 value) {
#if GYRE_SM >= 80
    return ptx::warp_max(value);
#else
#pragma unroll
    for (int mask = WARP / 2; mask > 0; mask /= 2) value = max(value, shuffle_xor(value, mask));
    return value;
#endif
}
