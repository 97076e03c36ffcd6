// Checks every load and store of a kernel.
//
// Kernels are compiled with GCC's thread and alignment sanitizers, but without their run-time libraries. The
// hooks that this leaves before each access are defined here, and hold it to the byte against what is
// allocated.
#pragma once

#include "lanes.h"

namespace sim {

enum class Space { shared, global, constant };

// `stacks` holds the lanes' local variables.
void begin_access_checks(const Launch& launch, Range stacks);

void poison_shared_memory();

// Fails the lane unless the bytes exist, lie in `space` and are aligned.
void check_in_space(Space space, const void* address, size_t bytes, size_t alignment, const void* caller);

}  // namespace sim
