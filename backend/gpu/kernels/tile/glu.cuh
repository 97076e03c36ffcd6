// The GLU activations that matmul epilogues apply: SiLU, and both approximations of GELU.
#pragma once
#include "arch/primitives.cuh"

// x * sigmoid(x * (linear + cubic * x * x))
struct Glu {
    float linear;
    float cubic;

    GYRE_INLINE float of(float x) const {
        const float logit = x * fmaf(cubic * x, x, linear);
        return x * fast_reciprocal(1.0f + power_of_two(-1.442695041f * logit));
    }
};

// What a clamped SwiGLU does to gate and up before the `Glu`.
struct GluClamp {
    int is_on;
    float limit;
    float offset;

    GYRE_INLINE float gate(float x) const { return fminf(x, limit); }
    GYRE_INLINE float up(float y) const { return fmaxf(fminf(y, limit), -limit) + offset; }
};
