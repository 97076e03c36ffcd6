// What the kernels of a recurrence share: their argument, and the gates and norms of a token.
//
// UPDATE_RULE is one of the rules below, as `gyre_ops::UpdateRule` defines them. CHANNEL_DECAY says whether each key
// channel has its own decay.
#pragma once
#include "ops/recurrent/states.cuh"
#include "tile/activations.cuh"

enum Rule { GATED_DELTA, MAMBA, GATED_LINEAR, RWKV6, RWKV7 };
constexpr Rule RULE = Rule(UPDATE_RULE);

// Strides count values.
struct TokenRows {
    const float* data;
    i64 head_stride, token_stride, sequence_stride;

    GYRE_INLINE const float* at(int head, int token, int sequence) const {
        return data + head * head_stride + token * token_stride + sequence * sequence_stride;
    }
};

struct RecurrenceParams {
    TokenRows queries, keys, values, gate, beta, a, b, results;
    const float* head_weights;
    const float* gate_bias;
    // The chunked kernels' scratch.
    uint4* key_tiles;
    uint4* head_tiles;
    StateRows states;
    int key_width, value_width, key_heads, heads, head_group, sequence_group;
    // The launch takes the tokens from `first_token` up to `end_token`.
    int first_token, end_token;
    // For the serial kernel: log2 of the lanes that share a value column, and whether rows of key channels are
    // aligned vectors.
    int lane_bits, is_aligned;
    int has_norm;
    float epsilon, norm_scale, output_scale;

    GYRE_INLINE int key_head(int head) const { return head / head_group % key_heads; }

    // What normalizes a query or key with this sum of squares.
    GYRE_INLINE float norm_factor(float squares) const { return norm_scale * rsqrtf(squares / float(key_width) + epsilon); }
};

// A token's decay, unless each channel has its own, and its β or Δ.
struct Gates {
    float decay, beta;
};

// The constants that turn a head's gate inputs into its Gates.
struct HeadGates {
    float weight = 0.0f, bias = 0.0f;
    bool is_raw = RULE == MAMBA;

    GYRE_INLINE HeadGates(const RecurrenceParams& p, int head) {
        is_raw |= p.gate_bias != nullptr;
        if (p.gate_bias) bias = p.gate_bias[head];
        if (is_raw && !CHANNEL_DECAY) weight = p.head_weights[head];
    }

    GYRE_INLINE Gates operator()(float gate, float beta) const {
        if (!is_raw) return {CHANNEL_DECAY ? 1.0f : expf(gate), beta};
        const float step = activate(SOFTPLUS, gate + bias);
        return {expf(step * weight), RULE == MAMBA ? step : activate(SIGMOID, beta)};
    }
};
