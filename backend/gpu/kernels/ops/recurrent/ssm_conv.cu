// The causal convolution of a recurrent layer, with its bias and SiLU. A thread makes TILE tokens of one channel.
//
// If the history is updated in place, it is no longer than a tile. Only the thread with the first tile then reads
// it, and that thread also writes the new one.
#include "ops/recurrent/states.cuh"
#include "tile/activations.cuh"

constexpr int THREADS = 128, TILE = 8;

struct SsmConvParams {
    const float* x;
    const float* weights;
    const float* bias;
    float* results;
    StateRows states;
    i64 token_stride, channel_stride, sequence_stride;
    // `history` counts the tokens that come from the states, ahead of those of `x`.
    int channels, tokens, taps, history, channel_blocks, silu;
};

// Makes the first `count` sums. The loads for a batch of taps are all in flight together.
template <class Signal>
GYRE_INLINE void convolve(float (&sums)[TILE], int count, const float* weights, int taps, Signal signal) {
    constexpr int BATCH = 4;
#pragma unroll 1
    for (int first = 0; first < taps; first += BATCH) {
        const int left = min(BATCH, taps - first);
        float factors[BATCH], window[TILE + BATCH - 1];
#pragma unroll
        for (int tap = 0; tap < BATCH; ++tap) factors[tap] = weights[first + min(tap, left - 1)];
#pragma unroll
        for (int i = 0; i < TILE + BATCH - 1; ++i) window[i] = i < count + left - 1 ? signal(first + i) : 0.0f;
#pragma unroll
        for (int tap = 0; tap < BATCH; ++tap) {
#pragma unroll
            for (int i = 0; i < TILE; ++i) sums[i] = tap < left ? fmaf(factors[tap], window[tap + i], sums[i]) : sums[i];
        }
    }
}

// The grid is the blocks of channels and the tiles, by the sequences.
GYRE_KERNEL(THREADS, 8) gyre_ssm_conv(const SsmConvParams p) {
    const int first_channel = blockIdx.x % p.channel_blocks * THREADS, channel = first_channel + threadIdx.x;
    const int sequence = blockIdx.y;
    int first = blockIdx.x / p.channel_blocks * TILE;
    // Otherwise the tile's addresses would overflow AMD's scalar registers.
    pin_register(first);
    if (threadIdx.x == 0 && first == 0) {
        const int count = min(THREADS, p.channels - first_channel);
        prefetch(p.weights + i64(first_channel) * p.taps, count * p.taps * sizeof(float));
        if (p.states.slots > 0) prefetch(p.states.new_state(sequence, 0) + i64(first_channel) * p.history, count * p.history * sizeof(float));
    }
    begin_kernel();
    if (channel >= p.channels) return;
    const float* x = p.x + sequence * p.sequence_stride + channel * p.channel_stride;
    const float* weights = p.weights + i64(channel) * p.taps;
    const float* old = first < p.history ? p.states.old_state(sequence) : nullptr;
    const auto signal = [&](int at) {
        const float* const from = at >= p.history ? x + (at - p.history) * p.token_stride : old + (i64(channel) * p.history + at);
        return at >= p.history || old ? *from : 0.0f;
    };

    const float bias = p.bias ? p.bias[channel] : 0.0f;
    const int count = min(TILE, p.tokens - first);
    float sums[TILE] = {};
    if (first >= p.history && count == TILE) {
        const float* tile = x + (first - p.history) * p.token_stride;
        convolve(sums, TILE, weights, p.taps, [&](int at) { return tile[at * p.token_stride]; });
    } else if (count == 1) {
        convolve(sums, 1, weights, p.taps, [&](int at) { return signal(first + at); });
    } else {
        convolve(sums, count, weights, p.taps, [&](int at) { return signal(first + at); });
    }

    // The slot that shares the old history's row, if any, is written last.
    int shared_slot = p.states.slots - 1;
    for (int slot = 0; slot < p.states.slots; ++slot) shared_slot = p.states.new_state(sequence, slot) == old ? slot : shared_slot;
    for (int step = 1; first == 0 && step <= p.states.slots; ++step) {
        const int slot = (shared_slot + step) % p.states.slots;
        float window[TILE];
#pragma unroll
        for (int i = 0; i < TILE; ++i) window[i] = i < p.history ? signal(p.tokens - slot + i) : 0.0f;
#pragma unroll
        for (int i = 0; i < TILE; ++i) {
            if (i < p.history) p.states.new_state(sequence, slot)[i64(channel) * p.history + i] = window[i];
        }
    }

    float* results = p.results + (i64(sequence) * p.tokens + first) * p.channels + channel;
#pragma unroll
    for (int i = 0; i < TILE; ++i) {
        if (i < count) results[i64(i) * p.channels] = activate(p.silu ? SILU : IDENTITY, sums[i] + bias);
    }
}
