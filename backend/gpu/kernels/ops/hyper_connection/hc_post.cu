// Mixes residual streams, and adds a layer's output to each. A few results share each load of a stream.
#include "ops/hyper_connection/streams.cuh"

constexpr int GROUP = 4;

struct HcPostParams {
    StreamGrid grid;
    // The columns of `mixing` are the results' streams. Without its data, each stream keeps its own values.
    StreamTensor x, streams, weights, mixing;
    float* results;
};

template <class Vector>
GYRE_INLINE void update_streams(const HcPostParams& p, int column, i64 token) {
    const int count = p.grid.streams;
    const Vector x = p.x.at<Vector>(column, 0, token);
    for (int first = 0; first < count; first += GROUP) {
        const auto stream = [&](int i) { return min(first + i, count - 1); };
        Vector sums[GROUP];
#pragma unroll
        for (int i = 0; i < GROUP; ++i) {
            sums[i] = p.mixing.data ? Vector{} : p.streams.at<Vector>(column, stream(i), token);
            sums[i].add(p.weights.at<float>(0, stream(i), token), x);
        }
#pragma unroll 4
        for (int source = 0; source < (p.mixing.data ? count : 0); ++source) {
            const Vector values = p.streams.at<Vector>(column, source, token);
#pragma unroll
            for (int i = 0; i < GROUP; ++i) sums[i].add(p.mixing.at<float>(stream(i), source, token), values);
        }
#pragma unroll
        for (int i = 0; i < GROUP; ++i) {
            if (first + i < count) p.grid.store(p.results, column, token * count + first + i, sums[i]);
        }
    }
}

GYRE_KERNEL(THREADS, 4) gyre_hc_post(const HcPostParams p) {
    begin_kernel();
    int column;
    i64 token;
    if (!p.grid.locate(column, token)) return;
    if (p.grid.thread_columns == 4) update_streams<Columns<4>>(p, column, token);
    else update_streams<Columns<1>>(p, column, token);
}
