// col2im along a line, as a gather. A warp makes neighbouring results of one channel, and a CTA's warps take
// neighbouring channels, whose taps share cache lines.
#include "formats/elements.cuh"
#include "tile/indexer.cuh"

constexpr int THREADS = 256;
constexpr int LANE_RESULTS = 4;

struct Col2imParams {
    const u8* x;
    u8* results;
    Divisor by_channels, by_stride;
    // The first thread of this launch.
    i64 first;
    int taps, stride, padding, places, channels, length;
    u32 dtype;
};

GYRE_KERNEL(THREADS, 4) gyre_col2im(const Col2imParams p) {
    begin_kernel();
    i64 run = (p.first + i64(blockIdx.x) * THREADS + threadIdx.x) / WARP;
    const int channel = p.by_channels.take_digit(run, p.channels), bytes = p.dtype == element::F32 ? 4 : 2;
#pragma unroll
    for (int i = 0; i < LANE_RESULTS; ++i) {
        const i64 at = (run * LANE_RESULTS + i) * WARP + threadIdx.x % WARP;
        if (at >= p.length) return;
        float sum = 0.0f;
        int place = min(int(p.by_stride.quotient(at + p.padding)), p.places - 1);
        for (int tap = int(at) + p.padding - place * p.stride; tap < p.taps && place >= 0; tap += p.stride, --place) {
            sum += element::load(p.dtype, p.x + ((i64(place) * p.channels + channel) * p.taps + tap) * bytes);
        }
        element::store(p.dtype, p.results + (i64(channel) * p.length + at) * bytes, sum);
    }
}
