// Sinusoidal timestep embedding: the cosines, then the sines. Range reduction is done in F64.
#include "tile/indexer.cuh"

constexpr int THREADS = 256;

struct TimestepsParams {
    const float* times;
    float* results;
    Divisor by_width;
    double ratio;
    i64 first, count;
    int width;
};

GYRE_KERNEL(THREADS, 4) gyre_timesteps(const TimestepsParams p) {
    begin_kernel();
    const i64 index = p.first + i64(blockIdx.x) * THREADS + threadIdx.x;
    if (index >= p.count) return;
    i64 row = index;
    const int column = p.by_width.take_digit(row, p.width), half = p.width / 2;
    // The constant is 1 / (2 pi).
    double turns = p.times[row] * 0.15915494309189535, power = p.ratio;
    for (int exponent = column < half ? column : column - half; exponent != 0; exponent >>= 1, power *= power) {
        if (exponent & 1) turns *= power;
    }
    const float half_turns = float(2.0 * (turns - rint(turns)));
    p.results[index] = column < half ? cospif(half_turns) : column < 2 * half ? sinpif(half_turns) : 0.0f;
}
