// Rotary position embedding, as `gyre_ops::Rope` defines it. The result may be the input.
//
// A thread takes one pair, or one value that does not turn, in a few heads of a token. Its angle is reduced to
// less than a turn in F64, and those heads share the cost.
#include "common/elements.cuh"
#include "common/walk.cuh"

enum : u32 { ADJACENT, HALVES, SECTIONS, INTERLEAVED, VISION };
constexpr int THREADS = 128;

struct Params {
    const u8* x;
    u8* results;
    const int* positions;
    // May be null.
    const float* divisors;
    // Bytes from head to head, token to token and batch to batch.
    i64 x_strides[3], result_strides[3];
    // Threads for each head, and groups of heads for each token.
    Divisor by_slots, by_groups, by_tokens;
    i64 slots, groups, tokens, heads, group_heads, count;
    double ratio, frequency_scale, yarn_share, yarn_start, yarn_fall;
    u32 sections[4];
    u32 mode;
    u32 type;
    u32 first;
    u32 pairs;
    float magnitude;
    u32 unused;
};

GYRE_INLINE double turns_of(const Params& p, u32 pair, i64 token) {
    u32 section = 0, power = pair;
    if (p.mode >= SECTIONS) {
        const u32 second = p.sections[0], third = second + p.sections[1], fourth = third + p.sections[2];
        const u32 rest = pair % (fourth + p.sections[3]);
        if (p.mode == INTERLEAVED) {
            section = rest % 3;
            if (rest / 3 >= (section == 0 ? second : section == 1 ? third - second : fourth - third)) section = 3;
        } else {
            section = (rest >= second) + (rest >= third) + (rest >= fourth);
            if (p.mode == VISION) power = rest - (rest >= fourth ? fourth : rest >= third ? third : rest >= second ? second : 0);
        }
    }
    constexpr double TURNS_PER_RADIAN = 0.15915494309189533577;
    double turns = double(p.positions[section * p.tokens + token]) * TURNS_PER_RADIAN;
    for (double square = p.ratio; power > 0; power >>= 1, square *= square) {
        if (power & 1) turns *= square;
    }
    if (p.divisors) turns /= double(p.divisors[pair]);
    if (p.yarn_share == 0.0) return turns * p.frequency_scale;
    const double fallen = (double(pair) - p.yarn_start) * p.yarn_fall;
    const double unscaled = p.yarn_share * (fallen < 0.0 ? 1.0 : fallen > 1.0 ? 0.0 : 1.0 - fallen);
    return turns * (p.frequency_scale * (1.0 - unscaled) + unscaled);
}

GYRE_KERNEL(THREADS, 4) gyre_rope(const Params p) {
    begin_kernel();
    const i64 bytes = p.type == element::F32 ? 4 : 2;
    for (i64 index = i64(blockIdx.x) * THREADS + threadIdx.x; index < p.count; index += i64(gridDim.x) * THREADS) {
        const i64 group = p.by_slots.quotient(index), plane = p.by_groups.quotient(group), batch = p.by_tokens.quotient(plane);
        const i64 token = plane - batch * p.tokens, head = (group - plane * p.groups) * p.group_heads;
        const u32 slot = u32(index - group * p.slots);

        const bool turns = slot < p.pairs;
        u32 column = slot - p.pairs < p.first ? slot - p.pairs : slot + p.pairs;
        float cosine = 1.0f, sine = 0.0f;
        if (turns) {
            column = p.first + (p.mode == ADJACENT ? 2 * slot : slot);
            const double angle = turns_of(p, slot, token);
            const float half_turns = 2.0f * float(angle - rint(angle));
            cosine = cospif(half_turns) * p.magnitude;
            sine = sinpif(half_turns) * p.magnitude;
        }
        const i64 partner = bytes * (p.mode == ADJACENT ? 1 : p.pairs);
        const u8* x = p.x + head * p.x_strides[0] + token * p.x_strides[1] + batch * p.x_strides[2] + column * bytes;
        u8* y = p.results + head * p.result_strides[0] + token * p.result_strides[1] + batch * p.result_strides[2] + column * bytes;
        for (int left = int(min(p.group_heads, p.heads - head)); left > 0; --left, x += p.x_strides[0], y += p.result_strides[0]) {
            const float a = element::load(p.type, x), b = turns ? element::load(p.type, x + partner) : 0.0f;
            element::store(p.type, y, a * cosine - b * sine);
            if (turns) element::store(p.type, y + partner, a * sine + b * cosine);
        }
    }
}
