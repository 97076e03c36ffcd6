// Rotary position embedding, as `gyre_ops::Rope` defines it. May run in place.
//
// A thread takes one pair, or one unrotated value, in several heads of a token, which amortizes the cost of the angle.
#include "formats/elements.cuh"
#include "ops/rope/angles.cuh"
#include "tile/indexer.cuh"

constexpr int THREADS = 128;

struct RopeParams {
    const u8* x;
    u8* results;
    // Byte strides of heads, tokens and batches.
    i64 x_strides[3], result_strides[3];
    // `slots` is threads per head, and `groups` is head groups per token.
    Divisor by_slots, by_groups, by_tokens;
    i64 slots, groups, heads, group_heads, count;
    RopeAngles angles;
    u32 dtype;
};

GYRE_KERNEL(THREADS, 4) gyre_rope(const RopeParams p) {
    begin_kernel();
    const i64 bytes = p.dtype == element::F32 ? 4 : 2;
    for (i64 index = i64(blockIdx.x) * THREADS + threadIdx.x; index < p.count; index += i64(gridDim.x) * THREADS) {
        const i64 group = p.by_slots.quotient(index), plane = p.by_groups.quotient(group), batch = p.by_tokens.quotient(plane);
        const i64 token = plane - batch * p.angles.tokens, head = (group - plane * p.groups) * p.group_heads;
        const u32 slot = u32(index - group * p.slots);

        const Rotation rotation(p.angles, slot, token);
        const RopeSlot columns(p.angles, slot);
        const i64 column = columns.column, partner = bytes * columns.partner;
        const u8* x = p.x + head * p.x_strides[0] + token * p.x_strides[1] + batch * p.x_strides[2] + column * bytes;
        u8* y = p.results + head * p.result_strides[0] + token * p.result_strides[1] + batch * p.result_strides[2] + column * bytes;
        for (int left = int(min(p.group_heads, p.heads - head)); left > 0; --left, x += p.x_strides[0], y += p.result_strides[0]) {
            const float a = element::load(p.dtype, x), b = partner ? element::load(p.dtype, x + partner) : 0.0f;
            element::store(p.dtype, y, rotation.first(a, b));
            if (partner) element::store(p.dtype, y + partner, rotation.second(a, b));
        }
    }
}
