// The CTA of the GEMVs that use no tensor cores. Each warp reads the weights of a few outputs, once.
#pragma once
#include "arch/primitives.cuh"

constexpr int GEMV_THREADS = 128;
constexpr int GEMV_WARPS = GEMV_THREADS / WARP;
