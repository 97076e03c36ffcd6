// What the products for a few rows share. A warp streams the weights of some columns, once.
#pragma once
#include "arch/primitives.cuh"

constexpr int GEMV_THREADS = 128;
constexpr int GEMV_WARPS = GEMV_THREADS / WARP;
