// Device memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sim {

// Fills whatever was never written. It is a NaN as F32, F16 and BF16.
constexpr int poison = 0xff;

struct Range {
    uintptr_t start = 0;
    size_t bytes = 0;

    bool holds(uintptr_t address, size_t count) const {
        return count <= bytes && address - start <= bytes - count;
    }
};

struct Allocation : Range {
    int card;
};

// Returns 0 when the card's memory is full.
uintptr_t allocate(int card, size_t bytes);
void release(uintptr_t start);
size_t free_bytes(int card);

// The last live allocation that starts at or before `address`, or null.
const Allocation* allocation_before(uintptr_t address);

// Whether the bytes lie within one allocation on `card`.
bool on_card(int card, uintptr_t address, size_t bytes);

// Device memory is mapped only while one of these lives, so a host that follows a device pointer crashes.
struct MappedMemory {
    MappedMemory();
    ~MappedMemory();
};

}  // namespace sim
