// What the products for a few rows share. A team streams the weights of some columns, once.
#pragma once
#include "common/primitives.cuh"

constexpr int MATVEC_THREADS = 128;
constexpr int MATVEC_TEAMS = MATVEC_THREADS / TEAM;

// Asks for the first of `bytes` bytes, so that memory is busy while the activations are still being quantized.
// Over all teams, much more than this would push itself out of the cache before it was read.
GYRE_INLINE void prefetch_weights(const void* weights, int bytes, int limit) {
    constexpr int LINE = 128;
    for (int at = threadIdx.x % TEAM * LINE; at < min(bytes, limit); at += TEAM * LINE) {
        prefetch_line(static_cast<const u8*>(weights) + at);
    }
}
