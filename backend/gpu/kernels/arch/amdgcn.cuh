// AMD's counterparts of the portable functions in ptx.cuh, and its lane operations. Kernels reach them through primitives.cuh.
#pragma once

namespace amdgcn {

using HalfPair = _Float16 __attribute__((ext_vector_type(2)));

__device__ __forceinline__ HalfPair halves(unsigned pair) { return __builtin_bit_cast(HalfPair, pair); }
__device__ __forceinline__ unsigned bits(HalfPair pair) { return __builtin_bit_cast(unsigned, pair); }

__device__ __forceinline__ unsigned char* dynamic_shared() {
    extern __shared__ __align__(16) unsigned char base[];
    return base;
}

// The same pointer, which is to global memory. Where the compiler does not know that, it makes flat loads, and a wait
// for shared memory then waits for those too.
template <class T>
__device__ __forceinline__ T* in_global(T* pointer) { return (T*)(__attribute__((address_space(1))) T*)(unsigned long long)pointer; }

__device__ __forceinline__ unsigned pack_halves(float low, float high) { return bits(HalfPair{_Float16(low), _Float16(high)}); }
__device__ __forceinline__ unsigned repeat_half(unsigned pair, int which) { return bits(which ? halves(pair).yy : halves(pair).xx); }
__device__ __forceinline__ unsigned sub_f16x2(unsigned a, unsigned b) { return bits(halves(a) - halves(b)); }
__device__ __forceinline__ unsigned fma_f16x2(unsigned a, unsigned b, unsigned c) { return bits(__builtin_elementwise_fma(halves(a), halves(b), halves(c))); }

// These two are good to one unit in the last place, and flush subnormals.
__device__ __forceinline__ float power_of_two(float exponent) { return __builtin_amdgcn_exp2f(exponent); }
__device__ __forceinline__ float fast_reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }

// Keeps the compiler from working `value` out in another way. Unlike `pin_register`, it fixes no order.
template <class T>
__device__ __forceinline__ void hide_origin(T& value) { asm("" : "+v"(value)); }

// A wavefront's lanes run in step, so this only keeps the compiler from moving their accesses past each other.
__device__ __forceinline__ void sync_wavefront() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// A block's barrier that orders only shared memory. RDNA's `__syncthreads` also waits for every global load in flight.
__device__ __forceinline__ void sync_shared() {
#ifdef __GFX12__
    asm volatile("s_wait_dscnt 0" ::: "memory");
#else
    asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
#endif
    __builtin_amdgcn_s_barrier();
    asm volatile("" ::: "memory");
}

// A bit for each lane of the wavefront.
__device__ __forceinline__ unsigned long long ballot(bool vote) { return __ballot(vote); }

// A word that all lanes of the wavefront have, where the compiler cannot see that. Branches on the result are scalar.
__device__ __forceinline__ unsigned wave_uniform(unsigned word) { return __builtin_amdgcn_readfirstlane(word); }

// A flag that the whole wavefront shares. Unless it is a constant, the compiler cannot relate the result to it.
__device__ __forceinline__ bool hide_flag(bool flag) {
    if (__builtin_constant_p(flag)) return flag;
    unsigned word = wave_uniform(flag);
    asm volatile("" : "+s"(word));
    return word;
}

// The word of lane `lane ^ Mask`, by DPP, which often costs no instruction of its own.
template <int Mask>
__device__ __forceinline__ unsigned swap_lanes(unsigned word) {
    static_assert(Mask < 4 || Mask == 7, "DPP permutes four lanes, or mirrors eight");
    return __builtin_amdgcn_update_dpp(0u, word, Mask == 7 ? 0x141 : 0xe4 ^ Mask * 0x55, 0xf, 0xf, true);
}

// The union of all the wavefront's words, as a scalar.
__device__ __forceinline__ unsigned wave_or(unsigned word) {
    word |= swap_lanes<1>(word), word |= swap_lanes<2>(word), word |= swap_lanes<7>(word);
    unsigned all = 0;
#pragma unroll
    for (int lane = 0; lane < GYRE_WAVE; lane += 8) all |= __builtin_amdgcn_readlane(word, lane);
    return all;
}

#if __has_builtin(__builtin_amdgcn_fdot2)
// Adds the products of two pairs of F16 values to `sum`. It may take subnormals for zeros.
__device__ __forceinline__ float dot2(unsigned a, unsigned b, float sum) { return __builtin_amdgcn_fdot2(halves(a), halves(b), sum, false); }
#endif

#if GYRE_WAVE == 32
// The word of lane `lane ^ 16`, in one vector instruction.
__device__ __forceinline__ unsigned swap_rows(unsigned word) { return __builtin_amdgcn_permlanex16(word, word, 0x76543210, 0xfedcba98, false, true); }
#endif

// The word of lane `lane ^ mask`, or zero if that lane is inactive. HIP's own goes through the shared memory's crossbar with
// an index that it checks. The usual constant masks need no index, and most are an operand modifier (DPP).
__device__ __forceinline__ unsigned shuffle_xor(unsigned word, int mask) {
#define GYRE_DPP(control) unsigned(__builtin_amdgcn_update_dpp(0, int(word), control, 0xf, 0xf, true))
    switch (__builtin_constant_p(mask) ? mask : 0) {
    // quad_perm, with two bits for each lane's source.
    case 1: return GYRE_DPP(0b10110001);
    case 2: return GYRE_DPP(0b01001110);
    case 3: return GYRE_DPP(0b00011011);
    // row_ror, which rotates 16 lanes.
    case 8: return GYRE_DPP(0x120 + 8);
#if GYRE_WAVE == 32
    // row_xmask.
    case 4: return GYRE_DPP(0x160 + 4);
    case 16: return swap_rows(word);
#else
    // The pattern has five bits each to and, or and xor the lane with.
    case 4: return __builtin_amdgcn_ds_swizzle(word, 4 << 10 | 31);
    case 16: return __builtin_amdgcn_ds_swizzle(word, 16 << 10 | 31);
#endif
    default: return __shfl_xor(word, mask);
    }
#undef GYRE_DPP
}

// Each byte of `selectors`, which is below 8, picks one of the bytes of `low` and `high`.
__device__ __forceinline__ unsigned select_bytes(unsigned low, unsigned high, unsigned selectors) { return __builtin_amdgcn_perm(high, low, selectors); }

}  // namespace amdgcn
