// The functions of `gyre_ops::Function`, for one value.
#pragma once
#include "arch/primitives.cuh"

// value * sigmoid(logit). An IEEE division would cost as much as all the rest of a fused GLU.
GYRE_INLINE float sigmoid_gate(float value, float logit) { return value * fast_reciprocal(1.0f + expf(-logit)); }
GYRE_INLINE float hard_sigmoid(float x) { return fminf(1.0f, fmaxf(0.0f, (x + 3.0f) / 6.0f)); }

// An angle in half turns, reduced to about [-1, 1]. 1 / pi is in two parts, and the first product's rounding error is
// recovered. `sinf` would need local memory for large angles.
GYRE_INLINE float half_turns(float x) {
    constexpr float HIGH = 0.318309873f, LOW = 1.28412765e-8f;
    const float turns = x * HIGH;
    return (turns - 2.0f * rintf(0.5f * turns)) + fmaf(x, LOW, fmaf(x, HIGH, -turns));
}

// Each `gyre_ops::Unary` in the order of its number, with its expression in `x`. In GELU, (1 + tanh(z)) / 2 is
// sigmoid(2 z), and the constant is 2 sqrt(2 / pi).
#define GYRE_ACTIVATIONS(ROW)                                             \
    ROW(IDENTITY, x)                                                      \
    ROW(ABS, fabsf(x))                                                    \
    ROW(SIGN, float(x > 0.0f) - float(x < 0.0f))                          \
    ROW(NEGATE, -x)                                                       \
    ROW(STEP, float(x > 0.0f))                                            \
    ROW(RELU, x > 0.0f ? x : 0.0f)                                        \
    ROW(ELU, x > 0.0f ? x : expm1f(x))                                    \
    ROW(TANH, tanhf(x))                                                   \
    ROW(SIGMOID, sigmoid_gate(1.0f, x))                                         \
    ROW(SILU, sigmoid_gate(x, x))                                               \
    ROW(GELU, sigmoid_gate(x, 1.5957691216f * x * fmaf(0.044715f * x, x, 1.0f))) \
    ROW(GELU_QUICK, sigmoid_gate(x, 1.702f * x))                                \
    ROW(GELU_ERF, 0.5f * x * (1.0f + erff(0.7071067812f * x)))            \
    ROW(HARD_SIGMOID, hard_sigmoid(x))                                    \
    ROW(HARD_SWISH, x * hard_sigmoid(x))                                  \
    ROW(EXP, expf(x))                                                     \
    ROW(SOFTPLUS, x > 20.0f ? x : log1pf(expf(x)))                        \
    ROW(LOG, logf(x))                                                     \
    ROW(SQUARE, x * x)                                                    \
    ROW(SQRT, sqrtf(x))                                                   \
    ROW(FLOOR, floorf(x))                                                 \
    ROW(CEIL, ceilf(x))                                                   \
    ROW(ROUND, roundf(x))                                                 \
    ROW(TRUNC, truncf(x))                                                 \
    ROW(SIN, sinpif(half_turns(x)))                                       \
    ROW(COS, cospif(half_turns(x)))                                       \
    ROW(EXPM1, expm1f(x))

#define GYRE_ACTIVATION_NAME(name, expression) name,
enum : u32 { GYRE_ACTIVATIONS(GYRE_ACTIVATION_NAME) };

GYRE_INLINE float activate(u32 activation, float x) {
#define GYRE_ACTIVATION_CASE(name, expression) \
    case name: return expression;
    switch (activation) {
        GYRE_ACTIVATIONS(GYRE_ACTIVATION_CASE)
    default: return x;
    }
}

GYRE_INLINE float clamped_swiglu(float x, float y, float sharpness, float limit, float offset) {
    return sigmoid_gate(fminf(x, limit), sharpness * fminf(x, limit)) * (fmaxf(fminf(y, limit), -limit) + offset);
}

GYRE_INLINE float leaky_relu(float x, float slope) { return x > 0.0f ? x : x * slope; }

GYRE_INLINE float xielu(float x, float alpha_n, float alpha_p, float beta, float epsilon) {
    return beta * x + (x > 0.0f ? alpha_p * x * x : alpha_n * (expm1f(fminf(x, epsilon)) - x));
}

GYRE_INLINE float situ(float x, float y, float gate_cap, float cap) {
    return sigmoid_gate(gate_cap * tanhf(x / gate_cap), x) * (cap * tanhf(y / cap));
}
