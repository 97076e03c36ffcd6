// The CUDA and HIP languages, as far as gyre's kernels use them, in plain C++.
//
// A name exists only where the vendor's compiler has it for the target, so that a kernel which takes the
// wrong branch fails to compile. The stand-in compiler defines SIM_HIP, SIM_WAVE, SIM_SDOT4, SIM_SUDOT4 and
// the macros of matrix_cores.h.
#pragma once
#pragma GCC system_header

#include "abi.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
// Stands between `extern "C" void` and the kernel's name. It ends that as a declaration whose type holds the
// bound, and starts the kernel's again.
#define __launch_bounds__(threads, ...)       \
    sim_launch_bounds(sim::Bound<(threads)>); \
    extern "C" void
#define __align__(bytes) __attribute__((aligned(bytes)))
// GCC takes an attribute, but not `alignas`, between `static` and the type.
#define alignas(bytes) __attribute__((aligned(bytes)))
// One block runs at a time, so shared memory is static storage. The alignment exceeds any array's size, which
// leaves a gap after each for an overrun to land in.
#define __shared__ static __attribute__((aligned(1 << 17)))
#if !SIM_HIP
#define __grid_constant__
#endif

using size_t = decltype(sizeof 0);

// The core rewrites these whenever it switches lanes, so each lane sees constants.
#pragma GCC visibility push(default)
extern "C" const uint3 threadIdx, blockIdx, blockDim, gridDim;
#pragma GCC visibility pop
constexpr int warpSize = SIM_WAVE;

#define SIM_VECTORS(name, T)                                            \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                  \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };            \
    __forceinline__ name##2 make_##name##2(T x, T y) { return {x, y}; } \
    __forceinline__ name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIM_VECTORS(int, int)
SIM_VECTORS(uint, unsigned)
SIM_VECTORS(float, float)

#define SIM_INTEGER(T)                                        \
    __forceinline__ T min(T a, T b) { return a < b ? a : b; } \
    __forceinline__ T max(T a, T b) { return a > b ? a : b; } \
    __forceinline__ T atomicAdd(T* address, T value) {        \
        const T old = *address;                               \
        *address = old + value;                               \
        return old;                                           \
    }
SIM_INTEGER(int)
SIM_INTEGER(unsigned)
SIM_INTEGER(long long)
SIM_INTEGER(unsigned long long)

__forceinline__ unsigned atomicCAS(unsigned* address, unsigned expected, unsigned value) {
    const unsigned old = *address;
    if (old == expected) *address = value;
    return old;
}
__forceinline__ unsigned atomicInc(unsigned* address, unsigned last) { return atomicCAS(address, *address, *address >= last ? 0 : *address + 1); }
__forceinline__ unsigned atomicMax(unsigned* address, unsigned value) { return atomicCAS(address, *address, max(*address, value)); }

__forceinline__ int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
__forceinline__ unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
__forceinline__ float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
__forceinline__ float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

__forceinline__ float fabsf(float x) { return __builtin_fabsf(x); }
__forceinline__ float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
__forceinline__ float fminf(float a, float b) { return a < b || b != b ? a : b; }
__forceinline__ float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
__forceinline__ float expf(float x) { return __builtin_expf(x); }
__forceinline__ float exp2f(float x) { return __builtin_exp2f(x); }
__forceinline__ float expm1f(float x) { return __builtin_expm1f(x); }
__forceinline__ float logf(float x) { return __builtin_logf(x); }
__forceinline__ float log1pf(float x) { return __builtin_log1pf(x); }
__forceinline__ float tanhf(float x) { return __builtin_tanhf(x); }
__forceinline__ float erff(float x) { return __builtin_erff(x); }
__forceinline__ float sqrtf(float x) { return __builtin_sqrtf(x); }
__forceinline__ float rsqrtf(float x) { return 1.0f / __builtin_sqrtf(x); }
__forceinline__ float floorf(float x) { return __builtin_floorf(x); }
__forceinline__ float ceilf(float x) { return __builtin_ceilf(x); }
__forceinline__ float roundf(float x) { return __builtin_roundf(x); }
__forceinline__ float truncf(float x) { return __builtin_truncf(x); }
__forceinline__ float sinpif(float x) { return float(__builtin_sin(3.14159265358979323846 * x)); }
__forceinline__ float cospif(float x) { return float(__builtin_cos(3.14159265358979323846 * x)); }
__forceinline__ float rintf(float x) { return __builtin_rintf(x); }
__forceinline__ double rint(double x) { return __builtin_rint(x); }

__forceinline__ unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

__forceinline__ int __ffs(int bits) { return __builtin_ffs(bits); }

// One lane runs at a time, so every access is in order already.
__forceinline__ void __threadfence() {}

__forceinline__ unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return unsigned(((unsigned long long)high << 32 | low) >> shift % 32);
}

__forceinline__ unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    const auto pick = [&](int i) { return unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

__forceinline__ void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    sim_barrier(file, line);
}

// Marks the simulator's own code inside a kernel, whose accesses need no checks.
#define SIM_UNCHECKED __attribute__((no_sanitize("thread", "alignment")))

namespace sim {

template <bool ASigned, bool BSigned>
__forceinline__ int dot4(int a, int b, int sum) {
    const auto byte = [](bool is_signed, int word, int i) {
        return is_signed ? int((signed char)(word >> 8 * i)) : word >> 8 * i & 0xff;
    };
    const auto term = [&](int i) { return byte(ASigned, a, i) * byte(BSigned, b, i); };
    return sum + term(0) + term(1) + term(2) + term(3);
}

template <class T>
struct Shuffle {
    T value;
    int source;
    T result;

    SIM_UNCHECKED static void exchange(void* const* lanes) {
        for (int lane = 0; lane < SIM_WAVE; ++lane) {
            auto* mine = static_cast<Shuffle*>(lanes[lane]);
            if (!mine) continue;
            if (!lanes[mine->source]) sim_fail("a shuffle reads a lane that takes no part in it");
            mine->result = static_cast<Shuffle*>(lanes[mine->source])->value;
        }
    }
};

// Both vendors let a lane read from its own or an earlier group of `width` lanes, and otherwise keep its
// value.
template <class T>
SIM_UNCHECKED T shuffle_xor(unsigned long long mask, T value, int lane_mask, int width) {
    if (width < 1 || width > SIM_WAVE || (width & (width - 1)))
        sim_fail("a shuffle's width does not fit the wave");
    const int lane = threadIdx.x % SIM_WAVE;
    const int source = lane ^ lane_mask;
    Shuffle<T> mine{value, source < ((lane + width) & ~(width - 1)) ? source : lane, value};
    sim_meet_wave(mask, Shuffle<T>::exchange, &mine);
    return mine.result;
}

struct Ballot {
    bool vote;
    unsigned long long result;

    SIM_UNCHECKED static void count(void* const* lanes) {
        unsigned long long votes = 0;
        for (int lane = 0; lane < SIM_WAVE; ++lane)
            votes |= (unsigned long long)(lanes[lane] && static_cast<Ballot*>(lanes[lane])->vote) << lane;
        for (int lane = 0; lane < SIM_WAVE; ++lane)
            if (lanes[lane]) static_cast<Ballot*>(lanes[lane])->result = votes;
    }
};

SIM_UNCHECKED inline unsigned long long ballot(unsigned long long mask, bool vote) {
    Ballot mine{vote};
    sim_meet_wave(mask, Ballot::count, &mine);
    return mine.result;
}

// Matrix instructions need every lane of the warp.
template <class Operands>
SIM_UNCHECKED inline Operands& operands_of(void* const* lanes, int lane) {
    if (!lanes[lane]) sim_fail("a matrix instruction lacks a lane of its warp");
    return *static_cast<Operands*>(lanes[lane]);
}

template <bool IsBf16>
SIM_UNCHECKED inline float widen(unsigned word, int half) {
    const unsigned bits = word >> 16 * half & 0xffff;
    if (IsBf16) return __builtin_bit_cast(float, bits << 16);
    // Rebiasing the exponent by a multiplication handles subnormals too, and is far quicker than the C library.
    const unsigned moved = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
    if ((bits & 0x7c00) == 0x7c00) return __builtin_bit_cast(float, moved | 0x7f800000);
    return __builtin_bit_cast(float, moved) * 0x1p112f;
}

SIM_UNCHECKED inline unsigned pack_halves(float low, float high) {
    const auto narrow = [](float value) { return unsigned(__builtin_bit_cast(unsigned short, _Float16(value))); };
    return narrow(low) | narrow(high) << 16;
}

__forceinline__ unsigned repeat_half(unsigned pair, int which) { return (pair >> 16 * which & 0xffff) * 0x10001; }

// A double holds these results well enough to round them once.
SIM_UNCHECKED inline unsigned fma_f16x2(unsigned a, unsigned b, unsigned c) {
    const auto result = [&](int which) {
        const auto part = [&](unsigned pair) { return double(widen<false>(pair, which)); };
        return unsigned(__builtin_bit_cast(unsigned short, _Float16(part(a) * part(b) + part(c))));
    };
    return result(0) | result(1) << 16;
}

__forceinline__ unsigned sub_f16x2(unsigned a, unsigned b) { return fma_f16x2(b, 0xbc00bc00, a); }

__forceinline__ float power_of_two(float exponent) { return exponent < -126.0f ? 0.0f : exp2f(exponent); }

}  // namespace sim

#undef __has_builtin
#define __has_builtin(name) SIM_HAS##name

#if SIM_HIP

template <class T>
__forceinline__ T __shfl_xor(T value, int lane_mask, int width = warpSize) {
    return sim::shuffle_xor(sim_active_lanes, value, lane_mask, width);
}

template <class T>
__forceinline__ T __shfl(T value, int source, int width) {
    return sim::shuffle_xor(sim_active_lanes, value, (source ^ threadIdx.x) % width, width);
}

#include "matrix_cores.h"

#if SIM_SDOT4
#define SIM_HAS__builtin_amdgcn_sdot4 1
#define __builtin_amdgcn_sdot4(a, b, sum, clamp) (sim::dot4<true, true>(a, b, sum))
#endif
#if SIM_SUDOT4
#define SIM_HAS__builtin_amdgcn_sudot4 1
#define __builtin_amdgcn_sudot4(a_signed, a, b_signed, b, sum, clamp) \
    (sim::dot4<a_signed, b_signed>(a, b, sum))
#endif

#else

template <class T>
__forceinline__ T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = warpSize) {
    return sim::shuffle_xor(mask, value, lane_mask, width);
}

template <class T>
__forceinline__ T __shfl_sync(unsigned mask, T value, int source) {
    return sim::shuffle_xor(mask, value, (source ^ threadIdx.x) % 32, 32);
}

__forceinline__ unsigned __ballot_sync(unsigned mask, int vote) { return sim::ballot(mask, vote); }

__forceinline__ void __syncwarp(unsigned mask = ~0u) { sim::shuffle_xor(mask, 0, 0, warpSize); }

#endif

namespace sim {

template <class Parameter>
constexpr unsigned parameter_bytes(void (*)(Parameter)) {
    static_assert(sizeof(Parameter) <= 4096, "a kernel's parameters take at most 4096 bytes");
    return sizeof(Parameter);
}

template <class Parameter>
SIM_UNCHECKED void call(void (*kernel)(Parameter), const void* parameter) {
    kernel(*static_cast<const Parameter*>(parameter));
}

template <unsigned Threads>
struct Bound {};

template <unsigned Threads>
constexpr unsigned max_threads(void (*)(Bound<Threads>)) {
    static_assert(Threads <= 1024, "a block has at most 1024 threads");
    return Threads;
}

}  // namespace sim

// The stand-in compiler appends this to a program.
#define SIM_ENTRY(kernel, target)                                    \
    extern "C" __attribute__((visibility("default")))                \
    const SimEntry sim_entry = {#kernel,                             \
                                target,                              \
                                SIM_WAVE,                            \
                                sim::max_threads(sim_launch_bounds), \
                                sim::parameter_bytes(kernel),        \
                                [](const void* parameter) { sim::call(kernel, parameter); }};
