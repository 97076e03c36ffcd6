// Packs the filters and a strip of an image as F16, in the order in which `tile.cuh` reads them. A thread packs 16 channels
// of one tap or one pixel into two vectors of eight. Channels past the last are zeros.
//
// The filters become `[filters of a tile, 2 vectors, steps along K, tiles]`. The strip becomes `[width, height, depth,
// copies along each axis, vectors]`, with its padding written out. An axis along which a tap cannot read a shifted run of
// the same pixels, as one with a stride, has a copy for each tap.
//
// If the MMA flushes subnormals, it also notes each operand's `Excess`, which a launch with nothing to pack clears first.
#include "ops/conv/operands.cuh"
#include "ops/conv/subnormals.cuh"
#include "ops/conv/window.cuh"

constexpr int THREADS = 256;
constexpr int CHANNELS = 16;
constexpr int MAX_PARTS = 5;

// One of the tensors that make up the image.
struct ConvPart {
    // Where the image would start if all of it lay as this part does.
    const u8* data;
    // In bytes, for the three axes and the channels.
    i64 strides[4];
    // Its first frame or channel.
    u32 start;
};

struct ConvPackParams {
    ConvOperand filters;
    ConvPart parts[MAX_PARTS];
    uint4* packed_filters;
    uint4* packed_strip;
    // Their padding counts from the strip's first place, and so may be negative.
    WindowAxis axes[3];
    // The packed strip's first six sizes.
    u32 sizes[6];
    // The threads that pack filters come first.
    u32 filter_threads, threads;
    u32 filter_count, tile_filters, channels;
    // The blocks of 16 channels: in all, and in a K tile.
    u32 blocks, tile_blocks;
    // Whether the parts hold frames, and not channels.
    u32 joins_frames;
};

GYRE_INLINE u32 take_digit(u32& number, u32 base) {
    const u32 digit = number % base;
    number /= base;
    return digit;
}

// Loads a block of channels, of which `count` exist.
template <class T>
GYRE_INLINE void load(T (&values)[CHANNELS], const u8* source, i64 stride, int count) {
    if (count >= CHANNELS) {
#pragma unroll
        for (int i = 0; i < CHANNELS; ++i, source += stride) values[i] = *reinterpret_cast<const T*>(source);
    } else {
#pragma unroll
        for (int i = 0; i < CHANNELS; ++i) values[i] = i < count ? *reinterpret_cast<const T*>(source + i * stride) : T(0);
    }
}

GYRE_INLINE void store(uint4* first, u32 pitch, const u16 (&f16)[CHANNELS]) {
    const auto pair = [&](int i) { return f16[i] | u32(f16[i + 1]) << 16; };
    first[0] = make_uint4(pair(0), pair(2), pair(4), pair(6));
    first[pitch] = make_uint4(pair(8), pair(10), pair(12), pair(14));
}

// Neighbouring threads take the taps of one filter, which as a rule are neighbours in memory.
GYRE_INLINE void pack_filter(const ConvPackParams& p, u32 rest) {
    const u32 x = take_digit(rest, p.axes[0].taps), y = take_digit(rest, p.axes[1].taps), z = take_digit(rest, p.axes[2].taps);
    const u32 filter = take_digit(rest, p.filter_count), block = rest;
    const ConvItem item = p.filters.item(filter);
    const u8* const source = item.data + p.filters.offset(x, y, z, block * CHANNELS);
    u16 f16[CHANNELS];
    load(f16, source, p.filters.channel_stride, item.has(x, y) ? int(p.channels - block * CHANNELS) : 0);
    if constexpr (MMA_FLUSHES_SUBNORMALS) note_excess(Excess::before(p.packed_filters).filters, f16);
    const u32 taps = p.axes[0].taps * p.axes[1].taps * p.axes[2].taps, tap = (z * p.axes[1].taps + y) * p.axes[0].taps + x;
    const u32 step = filter / p.tile_filters * p.blocks * taps + (block / p.tile_blocks * taps + tap) * p.tile_blocks + block % p.tile_blocks;
    store(p.packed_filters + 2 * step * p.tile_filters + filter % p.tile_filters, p.tile_filters, f16);
}

GYRE_INLINE void pack_pixel(const ConvPackParams& p, u32 index) {
    const u32 pixels = p.sizes[0] * p.sizes[1] * p.sizes[2] * p.sizes[3] * p.sizes[4] * p.sizes[5];
    const u32 block = index / pixels, first = block * CHANNELS;
    u32 rest = index % pixels, digits[6] = {};
#pragma unroll
    for (int i = 0; i < 6; ++i) {
        if (p.sizes[i] > 1) digits[i] = take_digit(rest, p.sizes[i]);
    }
    int at[3];
    bool is_inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) at[axis] = p.axes[axis].coordinate(digits[axis], digits[3 + axis]), is_inside &= p.axes[axis].contains(at[axis]);
    int number = 0;
#pragma unroll
    for (int i = 1; i < MAX_PARTS; ++i) number += is_inside && p.parts[i].start <= (p.joins_frames ? at[2] : first);
    const ConvPart& part = p.parts[number];
    const i64 channel_stride = part.strides[3];
    const u8* const source = part.data + (at[0] * part.strides[0] + at[1] * part.strides[1] + at[2] * part.strides[2] + first * channel_stride);
    float values[CHANNELS] = {};
    if (is_inside) load(values, source, channel_stride, int(p.channels - first));
    u16 f16[CHANNELS];
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) f16[i] = float_to_half(values[i]);
    if constexpr (MMA_FLUSHES_SUBNORMALS) note_excess(Excess::before(p.packed_filters).pixels, f16);
    store(p.packed_strip + index + block * pixels, pixels, f16);
}

GYRE_KERNEL(THREADS, 4) gyre_conv_pack(const GYRE_IN_PLACE ConvPackParams p) {
    begin_kernel();
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    if (index < p.filter_threads) pack_filter(p, index);
    else if (index < p.threads) pack_pixel(p, index - p.filter_threads);
    else if (MMA_FLUSHES_SUBNORMALS && index == 0) Excess::before(p.packed_filters) = {};
}
