// The weighted or gated sum of residual streams.
#include "tile/activations.cuh"
#include "ops/hyper_connection/streams.cuh"

struct HcPreParams {
    StreamGrid grid;
    StreamTensor streams, weights;
    float* results;
    float scale;
    int is_gated;
};

template <class Vector>
GYRE_INLINE void sum_streams(const HcPreParams& p, int column, i64 token) {
    Vector sums{};
    if (p.is_gated) {
#pragma unroll 4
        for (int stream = 0; stream < p.grid.streams; ++stream) {
            const Vector values = p.streams.at<Vector>(column, stream, token), gates = p.weights.at<Vector>(column, stream, token);
#pragma unroll
            for (int i = 0; i < sizeof(Vector) / 4; ++i) sums.values[i] += sigmoid_gate(values.values[i], gates.values[i]);
        }
    } else {
#pragma unroll 4
        for (int stream = 0; stream < p.grid.streams; ++stream) sums.add(p.weights.at<float>(0, stream, token), p.streams.at<Vector>(column, stream, token));
    }
    Vector scaled{};
    scaled.add(p.scale, sums);
    p.grid.store(p.results, column, token, scaled);
}

GYRE_KERNEL(THREADS, 4) gyre_hc_pre(const HcPreParams p) {
    begin_kernel();
    int column;
    i64 token;
    if (!p.grid.locate(column, token)) return;
    if (p.grid.thread_columns == 4) sum_streams<Columns<4>>(p, column, token);
    else sum_streams<Columns<1>>(p, column, token);
}
