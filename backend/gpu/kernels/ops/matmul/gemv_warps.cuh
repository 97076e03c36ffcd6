// What the products for a few rows share. A team streams the weights of some columns, once.
#pragma once
#include "arch/primitives.cuh"

constexpr int MATVEC_THREADS = 128;
constexpr int MATVEC_TEAMS = MATVEC_THREADS / TEAM;
