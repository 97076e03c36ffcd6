// The rotation angles of `gyre_ops::Rope`. Range reduction is done in F64, in units of full turns.
#pragma once
#include "arch/primitives.cuh"

enum : u32 { ADJACENT, NEOX, SECTIONS, INTERLEAVED, VISION };

struct RopeAngles {
    const int* positions;
    // May be null.
    const float* frequency_factors;
    i64 tokens;
    double ratio, frequency_scale, yarn_mix, yarn_start, yarn_slope;
    u32 sections[4];
    u32 mode;
    u32 first;
    u32 pairs;
    float magnitude;
};

GYRE_INLINE double angle_in_turns(const RopeAngles& p, u32 pair, i64 token) {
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
    if (p.frequency_factors) turns /= double(p.frequency_factors[pair]);
    if (p.yarn_mix == 0.0) return turns * p.frequency_scale;
    const double ramp = (double(pair) - p.yarn_start) * p.yarn_slope;
    const double extrapolation = p.yarn_mix * (ramp < 0.0 ? 1.0 : ramp > 1.0 ? 0.0 : 1.0 - ramp);
    return turns * (p.frequency_scale * (1.0 - extrapolation) + (p.frequency_scale < 0.0 ? -extrapolation : extrapolation));
}

// One thread's work in a head. Slots number the rotated pairs first, then each unrotated value.
struct RopeSlot {
    u32 column;
    // The distance in columns to the pair's second value, or 0 for an unrotated value.
    u32 partner = 0;

    GYRE_INLINE RopeSlot(const RopeAngles& p, u32 slot) {
        column = slot - p.pairs < p.first ? slot - p.pairs : slot + p.pairs;
        if (slot >= p.pairs) return;
        column = p.first + (p.mode == ADJACENT ? 2 * slot : slot);
        partner = p.mode == ADJACENT ? 1 : p.pairs;
    }
};

struct Rotation {
    float cosine = 1.0f, sine = 0.0f;

    Rotation() = default;

    GYRE_INLINE Rotation(const RopeAngles& p, u32 slot, i64 token) {
        if (slot >= p.pairs) return;
        const double angle = angle_in_turns(p, slot, token);
        const float half_turns = 2.0f * float(angle - rint(angle));
        cosine = cospif(half_turns) * p.magnitude;
        sine = sinpif(half_turns) * p.magnitude;
    }

    GYRE_INLINE float first(float a, float b) const { return a * cosine - b * sine; }
    GYRE_INLINE float second(float a, float b) const { return a * sine + b * cosine; }
};
