// Copies and row updates to Q8_0 or Q4_0, bit for bit as ggml's CPU backend on x86. A team makes one block.
#include "common/sweep.cuh"

GYRE_KERNEL(THREADS, 4) gyre_sweep_to_blocks(const Params p) {
    static_assert(TEAM == BLOCK_VALUES, "a lane holds one value");
    begin_kernel();
    const int lane = threadIdx.x % TEAM;
    const bool is_q8 = p.target.type == element::Q8_0;
    // Teams past the end stay for the shuffles.
    const i64 index = p.first + i64(blockIdx.x) * THREADS + threadIdx.x;
    const i64 row = index < p.count ? p.row_offset(index) : -1;
    const float value = row < 0 ? 0.0f : p.x.load(p.x.item(index), index, 0);

    const float largest = lane_max(fabsf(value));
    float scale = largest / 127.0f;
    if (!is_q8) {
        // Q4_0 takes the sign of the first value of that size. The lowest lane wins, and brings it in bit 0.
        const float winner = lane_max(fabsf(value) == largest ? float(2 * (TEAM - lane) + (value < 0.0f)) : 0.0f);
        scale = (int(winner) & 1 ? -largest : largest) / -8.0f;
    }
    const float reciprocal = is_q8 ? 127.0f / largest : 1.0f / scale;
    const float scaled = value * (fabsf(reciprocal) < __uint_as_float(0x7f800000u) ? reciprocal : 0.0f);
    int code = is_q8 ? int(rintf(scaled)) : min(15, int(scaled + 8.5f));
    if (!is_q8) code |= shuffle_xor(code, 16) << 4;

    if (row < 0) return;
    u8* block = p.target.item(index) + row;
    if (lane == 0) *reinterpret_cast<u16*>(block) = float_to_half(scale);
    if (is_q8 || lane < 16) block[2 + lane] = u8(code);
}
