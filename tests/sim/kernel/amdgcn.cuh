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

__forceinline__ void sync_wavefront() { sim::shuffle_xor(sim_active_lanes, 0, 0, SIM_WAVE); }
__forceinline__ unsigned long long ballot(bool vote) { return sim::ballot(sim_active_lanes, vote); }

#if SIM_WAVE == 32
__forceinline__ unsigned swap_rows(unsigned word) { return sim::shuffle_xor(sim_active_lanes, word, 16, 32); }
#endif

}  // namespace amdgcn
