// Copies rows without gaps into the type of a BLAS product's weights, a block to a row, through an RMS norm if there
// is one. A row that would overflow F16 is divided by a power of two, which a later kernel gives back to its results.
#include "formats/floats.cuh"
#include "formats/int8.cuh"

struct BlasPrologueParams {
    FlatRows rows;
    u8* narrowed;
    float* factors;
    // Null without a norm.
    const float* norm_weights;
    int format;
    // A row's values, in fours.
    int quads;
    float epsilon;
};

constexpr int THREADS = 256;
// Fours that a thread loads at once.
constexpr int HELD = 4;
constexpr int ROUND = HELD * THREADS;

GYRE_KERNEL(THREADS, 4) gyre_blas_prologue(const BlasPrologueParams p) {
    __shared__ float warp_largest[THREADS / WARP], warp_squares[THREADS / WARP];
    begin_kernel();
    const u8* const row = p.rows.row(blockIdx.x);
    // The last round's values stay in registers, and most layers have no other round.
    float held[HELD][4], squares = 0.0f;
    const auto quad_of = [&](int start, int i) { return start + i * THREADS + int(threadIdx.x); };
    const auto load = [&](int start) {
        uint4 stored[HELD];
        float weights[HELD][4];
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            const int quad = min(quad_of(start, i), p.quads - 1);
            stored[i] = p.rows.values.has_vec4 ? load_vec4(p.rows.values.format, row, quad) : p.rows.values.quad(row, quad, 4 * p.quads);
#pragma unroll
            for (int j = 0; j < 4; ++j) weights[i][j] = p.norm_weights ? p.norm_weights[4 * quad + j] : 1.0f;
        }
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            unpack_floats(held[i], widen_vec4(p.rows.values.format, quad_of(start, i) < p.quads ? stored[i] : make_uint4(0, 0, 0, 0)));
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                squares = fmaf(held[i][j], held[i][j], squares);
                held[i][j] *= weights[i][j];
            }
        }
    };

    const int last_start = (p.quads - 1) / ROUND * ROUND;
    const bool measures = p.format == FORMAT_F16 || p.norm_weights;
    int shift = 0;
    float normalizer = 1.0f;
    if (measures) {
        float largest = 0.0f;
        for (int start = 0; start <= last_start; start += ROUND) {
            load(start);
#pragma unroll
            for (int i = 0; i < HELD; ++i) largest = largest_magnitude(held[i], largest);
        }
        largest = lane_max(largest), squares = lane_sum(squares);
        if (threadIdx.x % WARP == 0) warp_largest[threadIdx.x / WARP] = largest, warp_squares[threadIdx.x / WARP] = squares;
        __syncthreads();
        largest = lane_max(warp_largest[threadIdx.x % (THREADS / WARP)], THREADS / WARP);
        squares = lane_sum(warp_squares[threadIdx.x % (THREADS / WARP)], THREADS / WARP);
        if (p.norm_weights) normalizer = 1.0f / sqrtf(squares / float(4 * p.quads) + p.epsilon);
        // That brings the largest below 2^15.
        if (p.format == FORMAT_F16) shift = max(int(__float_as_uint(largest * normalizer) >> 23 & 255) - (127 + 14), 0);
    }
    if (threadIdx.x == 0) p.factors[blockIdx.x] = __int_as_float((127 + shift) << 23);

    const float scale = normalizer * __int_as_float((127 - shift) << 23);
    for (int start = last_start; start >= 0; start -= ROUND) {
        if (!measures || start != last_start) load(start);
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            if (quad_of(start, i) >= p.quads) break;
            const auto scaled = [&](int j) { return held[i][j] * scale; };
            const auto narrow = [&](int j) { return u32(p.format == FORMAT_F16 ? float_to_half(scaled(j)) : float_to_bfloat(scaled(j))); };
            const i64 at = i64(blockIdx.x) * p.quads + quad_of(start, i);
            if (p.format == FORMAT_F32) {
                reinterpret_cast<float4*>(p.narrowed)[at] = make_float4(scaled(0), scaled(1), scaled(2), scaled(3));
            } else {
                reinterpret_cast<uint2*>(p.narrowed)[at] = make_uint2(narrow(0) | narrow(1) << 16, narrow(2) | narrow(3) << 16);
            }
        }
    }
}
