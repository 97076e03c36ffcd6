// Copies and row updates to a quantized KV cache, bit for bit as the CPU reference quantizes. A warp writes one block.
#include "ops/pointwise/elementwise.cuh"

GYRE_INLINE float finite_or_zero(float factor) { return fabsf(factor) < __uint_as_float(0x7f800000u) ? factor : 0.0f; }

// The sum of the warp's terms, from the first lane's to the last's.
GYRE_INLINE float sum_in_order(float term, int lane) {
    float sum = 0.0f;
    for (int source = 0; source < WARP; ++source) sum += shuffle_xor(term, lane ^ source);
    return sum;
}

GYRE_KERNEL(THREADS, 4) gyre_elementwise_quantize(const ElementwiseParams p) {
    static_assert(WARP == BLOCK_VALUES, "a lane holds one value");
    begin_kernel();
    const int lane = threadIdx.x % WARP;
    const u32 type = p.target.dtype;
    // Warps past the end still take part in the shuffles.
    const i64 index = p.first + i64(blockIdx.x) * THREADS + threadIdx.x;
    const i64 row = index < p.count ? p.row_offset(index) : -1;
    const float value = row < 0 ? 0.0f : p.x.load(p.x.item(index), index, 0);

    const int max_quant = element::has_fifth_bits(type) ? 31 : 15;
    float scale, low = 0.0f;
    int quant = 0;
    if (element::has_offset(type)) {
        low = -lane_max(-value);
        scale = (lane_max(value) - low) / float(max_quant);
        quant = min(max_quant, int((value - low) * finite_or_zero(1.0f / scale) + 0.5f));
    } else if (const float largest = lane_max(fabsf(value)); type == element::Q8_0) {
        scale = largest / 127.0f;
        quant = int(rintf(value * finite_or_zero(127.0f / largest)));
    } else {
        // The peak takes the sign of the first value of the largest magnitude. The lowest such lane wins the reduction,
        // with its sign in bit 0.
        const float winner = lane_max(fabsf(value) == largest ? float(2 * (WARP - lane) + (value < 0.0f)) : 0.0f);
        const float peak = int(winner) & 1 ? -largest : largest, half = float(max_quant / 2 + 1);
        if (type == element::IQ4_NL) {
            const float factor = largest < 1e-15f ? 0.0f : 1.0f / (peak / float(element::iq4_level(0)));
#pragma unroll
            for (int i = 0; i < 15; ++i) quant += value * factor >= 0.5f * float(element::iq4_level(i) + element::iq4_level(i + 1));
            const float level = float(element::iq4_level(quant)), weighted = value * value * level;
            const float products = sum_in_order(weighted * value, lane), squares = sum_in_order(weighted * level, lane);
            scale = factor != 0.0f && squares > 0.0f ? products / squares : 0.0f;
        } else {
            scale = peak / -half;
            quant = min(max_quant, int(value * finite_or_zero(1.0f / scale) + (half + 0.5f)));
        }
    }
    const u32 fifth_bits = element::has_fifth_bits(type) ? lane_sum(u32(quant >> 4) << lane) : 0;
    if (type != element::Q8_0) quant = (quant & 15) | shuffle_xor(quant, 16) << 4;

    if (row < 0) return;
    u8* block = p.target.item(index) + row;
    u8* quants = block + element::quants_offset(type);
    if (lane == 0 || (lane == 1 && element::has_offset(type))) reinterpret_cast<u16*>(block)[lane] = float_to_half(lane == 0 ? scale : low);
    if (lane < 4 && element::has_fifth_bits(type)) quants[lane - 4] = u8(fifth_bits >> 8 * lane);
    if (type == element::Q8_0 || lane < 16) quants[lane] = u8(quant);
}
