#include "access.h"

#include <cstring>

#include "support.h"

namespace sim {
namespace {

struct Region : Range {
    Space space;
};

// What the running kernel may touch. Allocations join the list when they are first used.
std::vector<Region>& regions = *new std::vector<Region>;
Range lane_stacks;
int launch_card;
alignas(1024) char dynamic_shared[256 * 1024];

std::string describe_stray(uintptr_t address) {
    constexpr size_t nearby = 64 * 1024;
    for (const Region& region : regions) {
        if (region.space == Space::shared && address - region.start < region.bytes + nearby) {
            return format("at offset %zu of %zu bytes of shared memory", address - region.start,
                          region.bytes);
        }
    }
    const Allocation* allocation = allocation_before(address + nearby / 2);
    if (!allocation) return format("at %#zx, which is not device memory", address);
    return format("at offset %zd of an allocation of %zu bytes on card %d", address - allocation->start,
                  allocation->bytes, allocation->card);
}

__attribute__((noinline)) Space admit(uintptr_t address, size_t bytes, const char* access,
                                      const void* caller) {
    if (!on_card(launch_card, address, bytes)) {
        fail_lane(format("out of bounds: %s of %zu bytes %s", access, bytes, describe_stray(address).c_str()),
                  caller);
    }
    regions.push_back({*allocation_before(address), Space::global});
    return Space::global;
}

inline Space locate(const void* pointer, size_t bytes, const char* access, const void* caller) {
    for (const Region& region : regions) {
        if (region.holds(uintptr_t(pointer), bytes)) return region.space;
    }
    return admit(uintptr_t(pointer), bytes, access, caller);
}

inline void check(const void* pointer, size_t bytes, const char* access, const void* caller) {
    if (!lane_stacks.holds(uintptr_t(pointer), bytes)) locate(pointer, bytes, access, caller);
}

}  // namespace

void begin_access_checks(const Launch& launch, Range stacks) {
    const Kernel& kernel = *launch.kernel;
    lane_stacks = stacks;
    launch_card = launch.card;
    regions = {{{uintptr_t(dynamic_shared), launch.dynamic_shared_bytes}, Space::shared}};
    for (Range variable : kernel.variables.shared) {
        regions.push_back({{kernel.base + variable.start, variable.bytes}, Space::shared});
    }
    for (Range section : kernel.variables.constant) {
        regions.push_back({{kernel.base + section.start, section.bytes}, Space::constant});
    }
}

void poison_shared_memory() {
    for (const Region& region : regions) {
        if (region.space == Space::shared)
            memset(reinterpret_cast<void*>(region.start), poison, region.bytes);
    }
}

void check_in_space(Space space, const void* address, size_t bytes, size_t alignment, const void* caller) {
    if (locate(address, bytes, "access", caller) != space) {
        fail_lane(space == Space::shared ? "an address is not in shared memory"
                                         : "an address is not in global memory",
                  caller);
    }
    if (uintptr_t(address) % alignment)
        fail_lane(format("misaligned access of %zu bytes", alignment), caller);
}

}  // namespace sim

#define CALLER __builtin_return_address(0)

void sim_check_shared(const void* address, unsigned bytes) {
    sim::check_in_space(sim::Space::shared, address, bytes, bytes, CALLER);
}

void sim_check_global(const void* address, unsigned bytes) {
    sim::check_in_space(sim::Space::global, address, bytes, bytes, CALLER);
}

void* sim_dynamic_shared() { return sim::dynamic_shared; }

#define SIZED_HOOKS(bytes)                                                                                  \
    SIM_EXPORT void __tsan_read##bytes(const void* address) { sim::check(address, bytes, "read", CALLER); } \
    SIM_EXPORT void __tsan_write##bytes(const void* address) { sim::check(address, bytes, "write", CALLER); }
SIZED_HOOKS(1)
SIZED_HOOKS(2)
SIZED_HOOKS(4)
SIZED_HOOKS(8)
SIZED_HOOKS(16)

SIM_EXPORT void __tsan_read_range(const void* address, size_t bytes) {
    sim::check(address, bytes, "read", CALLER);
}
SIM_EXPORT void __tsan_write_range(const void* address, size_t bytes) {
    sim::check(address, bytes, "write", CALLER);
}
SIM_EXPORT void __tsan_init() {}

SIM_EXPORT void __ubsan_handle_type_mismatch_v1_abort(const void*, uintptr_t address) {
    sim::fail_lane(sim::format("misaligned access to %#zx", address), CALLER);
}
