// Packs planar channels into conv_mma's operand layout: F16 `[32 channels, pixels, channel blocks, items]`, with zeros
// past the last channel. An item is an image, or one output channel's weights, whose pixels are its taps. A thread
// writes 16 bytes.
#include "formats/elements.cuh"

constexpr int THREADS = 256;
constexpr int CHANNEL_BLOCK = 32;
constexpr int VECTOR_SIZE = 8;

struct ConvPackParams {
    const u8* x;
    uint4* packed;
    // In bytes.
    i64 channel_stride, item_stride;
    u32 pixels, channel_blocks, channels;
    u32 dtype;
    u32 count;
};

GYRE_KERNEL(THREADS, 4) gyre_conv_pack(const ConvPackParams p) {
    begin_kernel();
    const u32 index = blockIdx.x * THREADS + threadIdx.x, row = index / (CHANNEL_BLOCK / VECTOR_SIZE), channel_block = row / p.pixels;
    if (index >= p.count) return;
    const u32 first = channel_block % p.channel_blocks * CHANNEL_BLOCK + index % (CHANNEL_BLOCK / VECTOR_SIZE) * VECTOR_SIZE;
    const bool is_f32 = p.dtype == element::F32;
    const u8* const x = p.x + channel_block / p.channel_blocks * p.item_stride + first * p.channel_stride + i64(row % p.pixels) * (is_f32 ? 4 : 2);
    u32 f16[VECTOR_SIZE] = {};
    if (is_f32) {
        float values[VECTOR_SIZE];
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; ++i) values[i] = first + i < p.channels ? *reinterpret_cast<const float*>(x + i * p.channel_stride) : 0.0f;
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; ++i) f16[i] = float_to_half(values[i]);
    } else {
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; ++i) {
            if (first + i < p.channels) f16[i] = *reinterpret_cast<const u16*>(x + i * p.channel_stride);
        }
    }
    p.packed[index] = make_uint4(f16[0] | f16[1] << 16, f16[2] | f16[3] << 16, f16[4] | f16[5] << 16, f16[6] | f16[7] << 16);
}
