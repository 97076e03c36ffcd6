// The GLU activations that matmul epilogues apply: SiLU, and both approximations of GELU.
#pragma once
#include "arch/primitives.cuh"

// x * sigmoid(x * (linear + cubic * x * x))
struct Glu {
    float linear;
    float cubic;

    GYRE_INLINE float of(float x) const {
        const float logit = x * fmaf(cubic * x, x, linear);
#if GYRE_HIP
        return x / (1.0f + expf(-logit));
#else
        return x * ptx::reciprocal(1.0f + ptx::power_of_two(-1.442695041f * logit));
#endif
    }
};
