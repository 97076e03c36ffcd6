// The sliding window of a convolution, as `gyre_ops::Window` describes it.
#pragma once
#include "arch/primitives.cuh"

// One spatial axis of the window.
struct WindowAxis {
    int taps, stride, padding, dilation;
    // The sizes of the input and of the output along this axis.
    int in_size, out_size;

    GYRE_INLINE int coordinate(int output, int tap) const { return output * stride - padding + tap * dilation; }
    GYRE_INLINE bool contains(int coordinate) const { return u32(coordinate) < u32(in_size); }
};
