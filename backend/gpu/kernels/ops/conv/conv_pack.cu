// Packs filters or an image into conv_mma's operand layout: F16 `[32 channels, pixels, channel blocks, items]`, with
// zeros past the last channel. A thread writes 16 bytes.
#include "ops/conv/operands.cuh"

constexpr int THREADS = 256;
constexpr int CHANNEL_BLOCK = 32;
constexpr int VECTOR_SIZE = 8;

struct ConvPackParams {
    ConvOperand source;
    uint4* packed;
    // An item's width, height and depth.
    u32 sizes[3];
    u32 channel_blocks, channels;
    u32 count;
};

GYRE_KERNEL(THREADS, 4) gyre_conv_pack(const ConvPackParams p) {
    begin_kernel();
    const u32 index = blockIdx.x * THREADS + threadIdx.x, row = index / (CHANNEL_BLOCK / VECTOR_SIZE);
    if (index >= p.count) return;
    const u32 line = row / p.sizes[0], plane = line / p.sizes[1], channel_block = plane / p.sizes[2];
    const u32 first = channel_block % p.channel_blocks * CHANNEL_BLOCK + index % (CHANNEL_BLOCK / VECTOR_SIZE) * VECTOR_SIZE;
    const ConvItem item = p.source.item(channel_block / p.channel_blocks);
    const u8* const x = item.data + p.source.offset(row % p.sizes[0], line % p.sizes[1], plane % p.sizes[2], first);
    const u32 channels = item.has(row % p.sizes[0], line % p.sizes[1]) ? p.channels : 0;
    u32 f16[VECTOR_SIZE] = {};
    if (p.source.dtype == element::F32) {
        float values[VECTOR_SIZE];
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; ++i) values[i] = first + i < channels ? *reinterpret_cast<const float*>(x + i * p.source.channel_stride) : 0.0f;
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; ++i) f16[i] = float_to_half(values[i]);
    } else {
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; ++i) {
            if (first + i < channels) f16[i] = *reinterpret_cast<const u16*>(x + i * p.source.channel_stride);
        }
    }
    p.packed[index] = make_uint4(f16[0] | f16[1] << 16, f16[2] | f16[3] << 16, f16[4] | f16[5] << 16, f16[6] | f16[7] << 16);
}
