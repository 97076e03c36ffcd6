// Maps, copies, casts and row updates, to any scalar type. The result may be an input.
//
// WIDTH: values for each thread. It is 4 where that divides the first axis of every operand, and else 1.
#include "common/sweep.cuh"

// As the planner numbers `gyre_ops::Function`, and as `gyre_ops::Unary` numbers itself.
enum : u32 { UNARY, GATED, SCALE, CLAMP, FILL, ADD, SUB, MUL, DIV, CLAMPED_SWIGLU };
enum : u32 {
    IDENTITY, ABS, SIGN, NEGATE, STEP, RELU, ELU, TANH, SIGMOID, SILU, GELU, GELU_QUICK, GELU_ERF,
    HARD_SIGMOID, HARD_SWISH, EXP, SOFTPLUS, LOG, SQUARE, SQRT, FLOOR, CEIL, ROUND, TRUNC
};

template <class T>
struct alignas(WIDTH * sizeof(T)) Pack {
    T at[WIDTH];
};
using Values = Pack<float>;

// One branch picks the function for all of a thread's values.
#define RETURN_EACH(expression)                                 \
    {                                                           \
        _Pragma("unroll") for (int i = 0; i < WIDTH; ++i) {     \
            const float x = xs.at[i];                           \
            xs.at[i] = (expression);                            \
        }                                                       \
        return xs;                                              \
    }

// value * sigmoid(logit)
GYRE_INLINE float damped(float value, float logit) { return value / (1.0f + expf(-logit)); }
GYRE_INLINE float hard_sigmoid(float x) { return fminf(1.0f, fmaxf(0.0f, (x + 3.0f) / 6.0f)); }

GYRE_INLINE Values activate(u32 activation, Values xs) {
    switch (activation) {
    case ABS: RETURN_EACH(fabsf(x))
    case SIGN: RETURN_EACH(float(x > 0.0f) - float(x < 0.0f))
    case NEGATE: RETURN_EACH(-x)
    case STEP: RETURN_EACH(float(x > 0.0f))
    case RELU: RETURN_EACH(x > 0.0f ? x : 0.0f)
    case ELU: RETURN_EACH(x > 0.0f ? x : expm1f(x))
    case TANH: RETURN_EACH(tanhf(x))
    case SIGMOID: RETURN_EACH(damped(1.0f, x))
    case SILU: RETURN_EACH(damped(x, x))
    // (1 + tanh(z)) / 2 is sigmoid(2 z), and the constant is 2 sqrt(2 / pi).
    case GELU: RETURN_EACH(damped(x, 1.5957691216f * x * fmaf(0.044715f * x, x, 1.0f)))
    case GELU_QUICK: RETURN_EACH(damped(x, 1.702f * x))
    case GELU_ERF: RETURN_EACH(0.5f * x * (1.0f + erff(0.7071067812f * x)))
    case HARD_SIGMOID: RETURN_EACH(hard_sigmoid(x))
    case HARD_SWISH: RETURN_EACH(x * hard_sigmoid(x))
    case EXP: RETURN_EACH(expf(x))
    case SOFTPLUS: RETURN_EACH(x > 20.0f ? x : log1pf(expf(x)))
    case LOG: RETURN_EACH(logf(x))
    case SQUARE: RETURN_EACH(x * x)
    case SQRT: RETURN_EACH(sqrtf(x))
    case FLOOR: RETURN_EACH(floorf(x))
    case CEIL: RETURN_EACH(ceilf(x))
    case ROUND: RETURN_EACH(roundf(x))
    case TRUNC: RETURN_EACH(truncf(x))
    default: return xs;
    }
}

GYRE_INLINE Values apply(const Params& p, Values xs, const Values& ys) {
    const float a = p.constants[0], b = p.constants[1], c = p.constants[2];
    if (p.activation != IDENTITY) xs = activate(p.activation, xs);
    switch (p.function) {
    case SCALE: RETURN_EACH(x * a + b)
    case CLAMP: RETURN_EACH(fmaxf(fminf(x, b), a))
    case FILL: RETURN_EACH(((void)x, a))
    case ADD: RETURN_EACH(x + ys.at[i])
    case SUB: RETURN_EACH(x - ys.at[i])
    case GATED:
    case MUL: RETURN_EACH(x * ys.at[i])
    case DIV: RETURN_EACH(x / ys.at[i])
    case CLAMPED_SWIGLU: RETURN_EACH(damped(fminf(x, b), a * fminf(x, b)) * (fmaxf(fminf(ys.at[i], b), -b) + c))
    default: return xs;
    }
}

GYRE_INLINE Values load(const Access& access, i64 index, i64 skip) {
    const u8* item = access.item(index) + skip;
    if (access.is_packed && access.type == element::F32) return *reinterpret_cast<const Values*>(item);
    Values values;
    if (access.is_packed) {
        const Pack<u16> pack = *reinterpret_cast<const Pack<u16>*>(item);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) values.at[i] = element::widen(access.type, pack.at[i]);
    } else {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) values.at[i] = access.load(item, index, i);
    }
    return values;
}

GYRE_INLINE void store(const Access& access, i64 index, i64 skip, const Values& values) {
    u8* item = access.data + access.walk.offset(index) + skip;
    if (access.is_packed && access.type == element::F32) {
        *reinterpret_cast<Values*>(item) = values;
    } else if (access.is_packed) {
        Pack<u16> pack;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) pack.at[i] = element::narrow(access.type, values.at[i]);
        *reinterpret_cast<Pack<u16>*>(item) = pack;
    } else {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) element::store(access.type, item + i * access.walk.stride, values.at[i]);
    }
}

GYRE_KERNEL(THREADS, 4) gyre_sweep(const Params p) {
    begin_kernel();
    const i64 index = p.first + (i64(blockIdx.x) * THREADS + threadIdx.x) * WIDTH;
    if (index >= p.count) return;
    const Values xs = load(p.x, index, 0);
    const i64 row = p.row_offset(index);
    Values ys = {};
    if (p.y.data && row >= 0) ys = load(p.y, index, row);
    if (p.y.data || row >= 0) store(p.target, index, p.y.data ? 0 : row, apply(p, xs, ys));
}
