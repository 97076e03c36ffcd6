// Runs a grid: one block at a time, with each lane as a fiber.
#pragma once

#include <string>

#include "image.h"

namespace sim {

struct Launch {
    const Kernel* kernel;
    int card;
    uint3 grid;
    unsigned threads;
    unsigned dynamic_shared_bytes;
    std::string parameter;
};

// Returns what went wrong, or nothing. The caller holds the simulator's lock and has mapped device memory.
std::string run_grid(const Launch& launch);

// For code that a lane is running: ends the launch, blaming the kernel's instruction at `return_address`.
[[noreturn]] void fail_lane(const std::string& what, const void* return_address = nullptr);

}  // namespace sim
