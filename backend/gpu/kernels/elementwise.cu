// F32 ops that work value by value, on inputs with contiguous rows. The result may be an input.
//
// OP: one of the numbers below. WIDTH: values in one access, 4 where every row is 16-byte aligned and else 1.
#include "common/primitives.cuh"

enum { SCALE, SWIGLU };
constexpr int INPUTS = OP == SWIGLU ? 2 : 1;
constexpr int THREADS = 256;

struct Input {
    const u8* data;
    i64 strides[3];
};

struct Params {
    Input inputs[2];
    float* results;
    // Accesses in a row and in all; rows in a plane, and planes in a volume.
    i64 width;
    i64 count;
    i64 rows;
    i64 planes;
    float factor;
    float offset;
};

struct alignas(4 * WIDTH) Access {
    float values[WIDTH];
};

GYRE_INLINE float apply(const Params& p, float first, float last) {
    return OP == SCALE ? first * p.factor + p.offset : first / (1.0f + expf(-first)) * last;
}

GYRE_KERNEL(THREADS, 4) gyre_elementwise(const Params p) {
    begin_kernel();
    for (i64 index = i64(blockIdx.x) * THREADS + threadIdx.x; index < p.count; index += i64(gridDim.x) * THREADS) {
        // The planner makes contiguous inputs one row, which spares them the divisions.
        i64 place[4] = {index, 0, 0, 0};
        if (p.width != p.count) {
            const i64 row = index / p.width, plane = row / p.rows, volume = plane / p.planes;
            place[0] = index - row * p.width;
            place[1] = row - plane * p.rows;
            place[2] = plane - volume * p.planes;
            place[3] = volume;
        }
        Access in[INPUTS], out;
#pragma unroll
        for (int n = 0; n < INPUTS; ++n) {
            const Input& input = p.inputs[n];
            const u8* row = input.data + place[1] * input.strides[0] + place[2] * input.strides[1] + place[3] * input.strides[2];
            in[n] = reinterpret_cast<const Access*>(row)[place[0]];
        }
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) out.values[i] = apply(p, in[0].values[i], in[INPUTS - 1].values[i]);
        reinterpret_cast<Access*>(p.results)[index] = out;
    }
}
