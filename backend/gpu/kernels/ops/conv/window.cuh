// A kernel's way over an image, as `gyre_ops::Window` describes it.
#pragma once
#include "arch/primitives.cuh"

// One axis of it.
struct Slide {
    int taps, stride, padding, dilation;
    // The input's size, and the places that the kernel takes.
    int size, places;

    GYRE_INLINE int coordinate(int place, int tap) const { return place * stride - padding + tap * dilation; }
    GYRE_INLINE bool has(int coordinate) const { return u32(coordinate) < u32(size); }
};
