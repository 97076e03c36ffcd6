// Takes the place of the kernels' arch/amdgcn.cuh.
#pragma once

namespace amdgcn {

__forceinline__ unsigned char* dynamic_shared() { return static_cast<unsigned char*>(sim_dynamic_shared()); }

template <class T>
__forceinline__ T* in_global(T* pointer) { return pointer; }

SIM_UNCHECKED inline unsigned pack_halves(float low, float high) { return sim::pack_halves(low, high); }
using sim::fma_f16x2, sim::power_of_two, sim::repeat_half, sim::sub_f16x2;
__forceinline__ float fast_reciprocal(float value) { return 1.0f / value; }

template <class T>
__forceinline__ void hide_origin(T&) {}

__forceinline__ void sync_shared(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { sim_barrier(file, line); }
__forceinline__ void sync_wavefront() { sim::shuffle_xor(sim_active_lanes, 0, 0, SIM_WAVE); }
__forceinline__ unsigned long long ballot(bool vote) { return sim::ballot(sim_active_lanes, vote); }

__forceinline__ unsigned wave_uniform(unsigned word) {
    if (sim::shuffle_xor(sim_active_lanes, word, threadIdx.x % SIM_WAVE, SIM_WAVE) != word) sim_fail("a uniform word differs between lanes");
    return word;
}

__forceinline__ bool hide_flag(bool flag) { return wave_uniform(flag); }

template <int Mask>
__forceinline__ unsigned swap_lanes(unsigned word) { return sim::shuffle_xor(sim_active_lanes, word, Mask, 8); }

inline unsigned wave_or(unsigned word) {
    for (int mask = 1; mask < SIM_WAVE; mask *= 2) word |= sim::shuffle_xor(sim_active_lanes, word, mask, SIM_WAVE);
    return word;
}

// The targets with a dot product of bytes have this one too. Some take subnormals for zeros.
#if SIM_SDOT4 || SIM_SUDOT4
SIM_UNCHECKED inline float dot2(unsigned a, unsigned b, float sum) {
    const auto value = [](unsigned pair, int half) { return pair >> 16 * half & 0x7c00 ? sim::widen<false>(pair, half) : 0.0f; };
    return value(a, 0) * value(b, 0) + value(a, 1) * value(b, 1) + sum;
}
#endif

#if SIM_WAVE == 32
__forceinline__ unsigned swap_rows(unsigned word) { return sim::shuffle_xor(sim_active_lanes, word, 16, 32); }
#endif

__forceinline__ unsigned shuffle_xor(unsigned word, int mask) { return __shfl_xor(word, mask); }

__forceinline__ unsigned select_bytes(unsigned low, unsigned high, unsigned selectors) {
    if (selectors & 0xf8f8f8f8) sim_fail("a byte's selector is 8 or more, which gives a constant or a sign");
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    const auto pick = [&](int i) { return unsigned(bytes >> 8 * (selectors >> 8 * i & 7) & 0xff) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

}  // namespace amdgcn
