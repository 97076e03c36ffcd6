// Copies rows without gaps into the type of a BLAS product's weights, a block to a row. A row that would overflow
// F16 is divided by a power of two, which `rescale_rows` gives back to its results.
#include "common/float_rows.cuh"
#include "common/quantize.cuh"

struct Params {
    FlatRows rows;
    u8* narrowed;
    float* factors;
    int format;
    // A row's values, in fours.
    int quads;
};

constexpr int THREADS = 256;

GYRE_KERNEL(THREADS, 4) gyre_narrow_rows(const Params p) {
    __shared__ float team_largest[THREADS / TEAM];
    begin_kernel();
    const u8* const row = p.rows.row(blockIdx.x);
    const auto load = [&](float (&values)[4], int quad) {
        unpack_floats(values, widen_quad(p.rows.values.format, p.rows.values.quad(row, quad, 4 * p.quads)));
    };
    float values[4];

    int shift = 0;
    if (p.format == FORMAT_F16) {
        float largest = 0.0f;
        for (int quad = threadIdx.x; quad < p.quads; quad += THREADS) {
            load(values, quad);
            largest = largest_magnitude(values, largest);
        }
        largest = lane_max(largest);
        if (threadIdx.x % TEAM == 0) team_largest[threadIdx.x / TEAM] = largest;
        __syncthreads();
        largest = lane_max(team_largest[threadIdx.x % (THREADS / TEAM)], THREADS / TEAM);
        // That brings the largest below 2^15.
        shift = max(int(__float_as_uint(largest) >> 23) - (127 + 14), 0);
        if (threadIdx.x == 0) p.factors[blockIdx.x] = __int_as_float((127 + shift) << 23);
    }

    const float reciprocal = __int_as_float((127 - shift) << 23);
    const auto narrow = [&](int i) { return u32(p.format == FORMAT_F16 ? float_to_half(values[i] * reciprocal) : float_to_bfloat(values[i])); };
    for (int quad = threadIdx.x; quad < p.quads; quad += THREADS) {
        load(values, quad);
        const i64 at = i64(blockIdx.x) * p.quads + quad;
        if (p.format == FORMAT_F32) {
            reinterpret_cast<float4*>(p.narrowed)[at] = make_float4(values[0], values[1], values[2], values[3]);
        } else {
            reinterpret_cast<uint2*>(p.narrowed)[at] = make_uint2(narrow(0) | narrow(1) << 16, narrow(2) | narrow(3) << 16);
        }
    }
}
