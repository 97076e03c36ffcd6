// Strided elementwise maps, copies, casts and row updates, to any scalar type. May run in place.
//
// WIDTH: values per thread. It is 4 if that divides the first axis of every operand, and otherwise 1.
#include "tile/activations.cuh"
#include "ops/pointwise/elementwise.cuh"

// As the planner numbers `gyre_ops::Function`.
enum : u32 { UNARY, GATED, SCALE, CLAMP, FILL, ADD, SUB, MUL, DIV, CLAMPED_SWIGLU, SITU, LEAKY_RELU, XIELU, ARANGE, BAND };

template <class T>
struct alignas(WIDTH * sizeof(T)) Vector {
    T at[WIDTH];
};
using Values = Vector<float>;

// One branch picks the function for all of a thread's values.
#define RETURN_EACH(expression)                                 \
    {                                                           \
        _Pragma("unroll") for (int i = 0; i < WIDTH; ++i) {     \
            const float x = xs.at[i];                           \
            xs.at[i] = (expression);                            \
        }                                                       \
        return xs;                                              \
    }

GYRE_INLINE Values activate(u32 activation, Values xs) {
#define CASE_FOR_EACH(name, expression) \
    case name: RETURN_EACH(expression)
    switch (activation) {
        GYRE_ACTIVATIONS(CASE_FOR_EACH)
    default: return xs;
    }
}

// Whether `column - row` lies between the first two constants, for value `index` of square matrices.
GYRE_INLINE bool is_in_band(const ElementwiseParams& p, i64 index) {
    const int column = p.by_width.take_digit(index, int(p.width)), row = p.by_width.take_digit(index, int(p.width));
    return float(column - row) >= p.constants[0] && float(column - row) <= p.constants[1];
}

GYRE_INLINE Values apply(const ElementwiseParams& p, i64 index, Values xs, const Values& ys) {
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
    case CLAMPED_SWIGLU: RETURN_EACH(clamped_swiglu(x, ys.at[i], a, b, c))
    case SITU: RETURN_EACH(situ(x, ys.at[i], a, b))
    case LEAKY_RELU: RETURN_EACH(leaky_relu(x, a))
    case XIELU: RETURN_EACH(xielu(x, a, b, c, p.constants[3]))
    case ARANGE: RETURN_EACH(((void)x, float(index + i) * b + a))
    case BAND: RETURN_EACH(is_in_band(p, index + i) ? x : 0.0f)
    default: return xs;
    }
}

GYRE_INLINE Values load(const ElementwiseOperand& access, i64 index, i64 skip) {
    const u8* item = access.item(index) + skip;
    if (access.is_vectorized && access.dtype == element::F32) return *reinterpret_cast<const Values*>(item);
    Values values;
    if (access.is_vectorized && element::is_fp8(access.dtype)) {
        const Vector<u8> vector = *reinterpret_cast<const Vector<u8>*>(item);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) values.at[i] = element::upcast_fp8(access.dtype, vector.at[i]);
    } else if (access.is_vectorized) {
        const Vector<u16> vector = *reinterpret_cast<const Vector<u16>*>(item);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) values.at[i] = element::upcast(access.dtype, vector.at[i]);
    } else {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) values.at[i] = access.load(item, index, i);
    }
    return values;
}

GYRE_INLINE void store(const ElementwiseOperand& access, i64 index, i64 skip, const Values& values) {
    u8* item = access.data + access.indexer.offset(index) + skip;
    if (access.is_vectorized && access.dtype == element::F32) {
        *reinterpret_cast<Values*>(item) = values;
    } else if (access.is_vectorized && access.dtype == element::F8_E4M3) {
        Vector<u8> vector;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) vector.at[i] = element::downcast_fp8(values.at[i]);
        *reinterpret_cast<Vector<u8>*>(item) = vector;
    } else if (access.is_vectorized) {
        Vector<u16> vector;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) vector.at[i] = element::downcast(access.dtype, values.at[i]);
        *reinterpret_cast<Vector<u16>*>(item) = vector;
    } else {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) element::store(access.dtype, item + i * access.indexer.stride, values.at[i]);
    }
}

GYRE_KERNEL(THREADS, 4) gyre_elementwise(const ElementwiseParams p) {
    begin_kernel();
    const i64 index = p.first + (i64(blockIdx.x) * THREADS + threadIdx.x) * WIDTH;
    if (index >= p.count) return;
    Values xs = {};
    if (p.function != FILL && p.function != ARANGE) xs = load(p.x, index, 0);
    const i64 row = p.row_offset(index);
    Values ys = {};
    if (p.y.data && row >= 0) ys = load(p.y, index, row);
    if (p.y.data || row >= 0) store(p.target, index, p.y.data ? 0 : row, apply(p, index, xs, ys));
}
