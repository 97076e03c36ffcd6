// Turns planes of channels into the rows that conv_mma multiplies: F16 `[32 channels, pixels, slabs, items]`, with
// zeros past the last channel. Weights are items too, whose pixels are their taps. A thread makes 16 bytes.
#include "formats/elements.cuh"

constexpr int THREADS = 256;
constexpr int SLAB = 32;
constexpr int HELD = 8;

struct ConvPackParams {
    const u8* x;
    uint4* packed;
    // In bytes.
    i64 channel_stride, item_stride;
    u32 pixels, slabs, channels;
    u32 dtype;
    u32 count;
};

GYRE_KERNEL(THREADS, 4) gyre_conv_pack(const ConvPackParams p) {
    begin_kernel();
    const u32 index = blockIdx.x * THREADS + threadIdx.x, row = index / (SLAB / HELD), slab = row / p.pixels;
    if (index >= p.count) return;
    const u32 first = slab % p.slabs * SLAB + index % (SLAB / HELD) * HELD;
    const bool is_wide = p.dtype == element::F32;
    const u8* const x = p.x + slab / p.slabs * p.item_stride + first * p.channel_stride + i64(row % p.pixels) * (is_wide ? 4 : 2);
    u32 halves[HELD] = {};
    if (is_wide) {
        float values[HELD];
#pragma unroll
        for (int i = 0; i < HELD; ++i) values[i] = first + i < p.channels ? *reinterpret_cast<const float*>(x + i * p.channel_stride) : 0.0f;
#pragma unroll
        for (int i = 0; i < HELD; ++i) halves[i] = float_to_half(values[i]);
    } else {
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            if (first + i < p.channels) halves[i] = *reinterpret_cast<const u16*>(x + i * p.channel_stride);
        }
    }
    p.packed[index] = make_uint4(halves[0] | halves[1] << 16, halves[2] | halves[3] << 16, halves[4] | halves[5] << 16, halves[6] | halves[7] << 16);
}
