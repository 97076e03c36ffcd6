// The operands of a convolution, as `gyre_ops::convolution::ImplicitGemm` describes them.
#pragma once
#include "formats/elements.cuh"

// One filter, or one image.
struct ConvItem {
    const u8* data;
    // The first taps that exist along the width and the height. The weights before them are zero.
    int first_x, first_y;

    GYRE_INLINE bool has(int x, int y) const { return x >= first_x && y >= first_y; }
};

// Filters, whose pixels are their taps, or images, which have one phase. Strides are in bytes, and may be negative.
struct ConvOperand {
    const u8* data;
    i64 pixel_strides[3], channel_stride, item_stride, phase_strides[2];
    // Along the width and the height. The phases from `whole_phases` on lack their first tap.
    int phases[2], whole_phases[2];
    u32 dtype;

    GYRE_INLINE ConvItem item(u32 index) const {
        if (phases[0] * phases[1] == 1) return {data + index * item_stride, 0, 0};
        const u32 rest = index / phases[0];
        const int x = index % phases[0], y = rest % phases[1];
        return {data + rest / phases[1] * item_stride + x * phase_strides[0] + y * phase_strides[1], x >= whole_phases[0], y >= whole_phases[1]};
    }

    GYRE_INLINE i64 offset(int x, int y, int z, int channel) const {
        return x * pixel_strides[0] + y * pixel_strides[1] + z * pixel_strides[2] + channel * channel_stride;
    }
};

// The results of one filter.
struct PhaseResults {
    float* data;
    i64 line_values;
    // What is left of the width and the height from its first result on, and the steps between its results.
    int width, height, across, down;

    GYRE_INLINE void store(int x, i64 line, float value) const {
        if (x * across < width && (down == 1 || line * down < height)) data[line * line_values + x * across] = value;
    }
};

struct ConvResults {
    float* data;
    i64 plane_values;
    int phases[2];
    int width, height;

    // `filter` may count on through later images.
    GYRE_INLINE PhaseResults of(i64 filter) const {
        if (phases[0] * phases[1] == 1) return {data + filter * plane_values, width, width, height, 1, 1};
        const int phase = filter % (phases[0] * phases[1]), x = phase % phases[0], y = phase / phases[0];
        float* const plane = data + filter / (phases[0] * phases[1]) * plane_values;
        return {plane + i64(y) * width + x, i64(phases[1]) * width, width - x, height - y, phases[0], phases[1]};
    }
};
