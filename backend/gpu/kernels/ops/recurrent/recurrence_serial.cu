// A recurrence token by token, with the state in registers. It runs decode steps, and prompts that are not chunked.
//
// A group of lanes holds COLUMNS value columns of one head's state, and each lane CHANNELS key channels of those. Groups
// are independent, so each computes its head's gates and norms for itself. The next token's loads are in flight while
// one is applied.
#include "ops/recurrent/problem.cuh"

// Mamba-1, the one with a decay for each channel, has heads of one column.
constexpr int THREADS = 128, CHANNELS = 8, COLUMNS = RULE == MAMBA && CHANNEL_DECAY ? 1 : 4;
constexpr bool HAS_VALUES_INNERMOST = RULE == GATED_LINEAR || RULE == RWKV6;
constexpr bool HAS_DECAY_ROWS = CHANNEL_DECAY && RULE != MAMBA;

using Channels = float[CHANNELS];

// A lane's key channels are two vectors of four, so that a group's accesses are contiguous.
struct Lane {
    int first, lanes, width;
    bool is_aligned;

    GYRE_INLINE int channel(int i) const { return first + i / 4 * 4 * lanes + i % 4; }

    // Channels past the width are zero.
    GYRE_INLINE void load_strided(Channels& to, const float* row, int stride) const {
#pragma unroll
        for (int i = 0; i < CHANNELS; ++i) to[i] = channel(i) < width ? row[channel(i) * stride] : 0.0f;
    }

    GYRE_INLINE void load(Channels& to, const float* row) const {
        if (!is_aligned) return load_strided(to, row, 1);
#pragma unroll
        for (int i = 0; i < CHANNELS; i += 4) {
            const float4 vector = channel(i) < width ? *reinterpret_cast<const float4*>(row + channel(i)) : make_float4(0, 0, 0, 0);
            to[i] = vector.x, to[i + 1] = vector.y, to[i + 2] = vector.z, to[i + 3] = vector.w;
        }
    }

    GYRE_INLINE void store_strided(float* row, int stride, const Channels& from) const {
#pragma unroll
        for (int i = 0; i < CHANNELS; ++i) {
            if (channel(i) < width) row[channel(i) * stride] = from[i];
        }
    }

    GYRE_INLINE void store(float* row, const Channels& from) const {
        if (!is_aligned) return store_strided(row, 1, from);
#pragma unroll
        for (int i = 0; i < CHANNELS; i += 4) {
            if (channel(i) < width) *reinterpret_cast<float4*>(row + channel(i)) = make_float4(from[i], from[i + 1], from[i + 2], from[i + 3]);
        }
    }

    // Sums each value over the group.
    template <int Count>
    GYRE_INLINE void reduce(float (&values)[Count]) const {
#pragma unroll 1
        for (int mask = lanes / 2; mask > 0; mask /= 2) {
#pragma unroll
            for (int i = 0; i < Count; ++i) values[i] += shuffle_xor(values[i], mask);
        }
    }
};

GYRE_INLINE float dot(const Channels& a, const Channels& b) {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) sum = fmaf(a[i], b[i], sum);
    return sum;
}

// A token as it is loaded. The compiler drops what a rule leaves unused.
struct Token {
    Channels query, key, decay, a, b;
    float values[COLUMNS], gate, beta;
};

// The grid is the heads' groups of columns by the sequences.
GYRE_KERNEL(THREADS, 2) gyre_recurrence_serial(const RecurrenceParams p) {
    const int thread = blockIdx.x * THREADS + threadIdx.x, sequence = blockIdx.y;
    const Lane lane{4 * (thread & (1 << p.lane_bits) - 1), 1 << p.lane_bits, p.key_width, p.is_aligned != 0};
    // Groups past the last repeat it and store nothing, since every lane must take part in the shuffles.
    const int head_groups = divide_up(p.value_width, COLUMNS), group = min(thread >> p.lane_bits, head_groups * p.heads - 1);
    const int head = group / head_groups, first_column = group % head_groups * COLUMNS;
    const int columns = group == thread >> p.lane_bits ? min(COLUMNS, p.value_width - first_column) : 0;
    const i64 first_state = i64(head) * p.key_width * p.value_width + i64(first_column) * (HAS_VALUES_INNERMOST ? 1 : p.key_width);
    // In place, the old state is usually in the new one's row.
    if (!HAS_VALUES_INNERMOST && p.states.rows && lane.first == 0) {
        prefetch(p.states.new_state(sequence, 0) + first_state, columns * p.key_width * sizeof(float));
    }
    begin_kernel();

    const int key_head = p.key_head(head), key_sequence = sequence / p.sequence_group;
    // Each moves on by a token at a time.
    const float *query = p.queries.at(key_head, p.first_token, key_sequence), *key = p.keys.at(key_head, p.first_token, key_sequence);
    const float *gate = p.gate.at(head, p.first_token, sequence), *beta = p.beta.at(head, p.first_token, sequence);
    const float *a = p.a.at(head, p.first_token, sequence), *b = p.b.at(head, p.first_token, sequence);
    const float* values = p.values.at(head, p.first_token, sequence) + first_column;
    float* results = const_cast<float*>(p.results.at(head, p.first_token, sequence)) + first_column;
    const auto load_token = [&] {
        Token token = {};
        lane.load(token.query, query), query += p.queries.token_stride;
        lane.load(token.key, key), key += p.keys.token_stride;
        if constexpr (HAS_DECAY_ROWS) lane.load(token.decay, gate);
        else token.gate = *gate;
        gate += p.gate.token_stride;
        if constexpr (RULE == GATED_DELTA) token.beta = *beta, beta += p.beta.token_stride;
        if constexpr (RULE == RWKV7) lane.load(token.a, a), lane.load(token.b, b), a += p.a.token_stride, b += p.b.token_stride;
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) token.values[c] = c < columns ? values[c] : 0.0f;
        values += p.values.token_stride;
        return token;
    };
    Token next = load_token();
    const HeadGates head_gates(p, head);
    Channels weights = {}, state[COLUMNS] = {};
    if constexpr (RULE == RWKV6 || (RULE == MAMBA && CHANNEL_DECAY)) lane.load(weights, p.head_weights + i64(head) * p.key_width);
    const float* old = p.states.old_state(sequence);
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
        if (!old || c >= columns) continue;
        if constexpr (HAS_VALUES_INNERMOST) lane.load_strided(state[c], old + first_state + c, p.value_width);
        else lane.load(state[c], old + first_state + c * p.key_width);
    }

#pragma unroll 1
    for (int at = p.first_token; at < p.end_token; ++at) {
        Token token = next;
        if (at + 1 < p.end_token) next = load_token();
        const Gates gates = RULE == GATED_DELTA || RULE == MAMBA ? head_gates(token.gate, token.beta) : Gates{1.0f, 1.0f};
#pragma unroll
        for (int i = 0; i < CHANNELS; ++i) {
            if constexpr (!CHANNEL_DECAY) token.decay[i] = gates.decay;
            else if constexpr (RULE == MAMBA) token.decay[i] = expf(gates.beta * weights[i]);
            else if constexpr (RULE == GATED_DELTA) token.decay[i] = expf(token.decay[i]);
        }

        // What the old state gives for the key or for a, and then the squares of the query and of the key.
        float sums[COLUMNS + 2] = {}, outputs[COLUMNS], query_factor = p.output_scale, key_factor = 1.0f;
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            if constexpr (RULE == RWKV7) sums[c] = dot(state[c], token.a);
            if constexpr (RULE == RWKV6) {
                Channels with_bonus;
#pragma unroll
                for (int i = 0; i < CHANNELS; ++i) with_bonus[i] = fmaf(weights[i] * token.key[i], token.values[c], state[c][i]);
                outputs[c] = dot(with_bonus, token.query);
            }
#pragma unroll
            for (int i = 0; i < CHANNELS; ++i) state[c][i] *= token.decay[i];
            if constexpr (RULE == GATED_DELTA) sums[c] = dot(state[c], token.key);
        }
        if constexpr (RULE == GATED_DELTA) sums[COLUMNS] = dot(token.query, token.query), sums[COLUMNS + 1] = dot(token.key, token.key);
        if constexpr (RULE == GATED_DELTA || RULE == RWKV7) lane.reduce(sums);
        if (RULE == GATED_DELTA && p.has_norm) query_factor *= p.norm_factor(sums[COLUMNS]), key_factor = p.norm_factor(sums[COLUMNS + 1]);

#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            const float update = gates.beta * key_factor * (RULE == GATED_DELTA ? fmaf(-key_factor, sums[c], token.values[c]) : token.values[c]);
#pragma unroll
            for (int i = 0; i < CHANNELS; ++i) {
                state[c][i] = fmaf(token.key[i], update, state[c][i]);
                if constexpr (RULE == RWKV7) state[c][i] = fmaf(token.b[i], sums[c], state[c][i]);
            }
            if constexpr (RULE != RWKV6) outputs[c] = dot(state[c], token.query);
        }
        const int slot = p.end_token - 1 - at;
        if (slot < p.states.slots) {
            float* to = p.states.new_state(sequence, slot) + first_state;
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) {
                if (c >= columns) continue;
                if constexpr (HAS_VALUES_INNERMOST) lane.store_strided(to + c, p.value_width, state[c]);
                else lane.store(to + c * p.key_width, state[c]);
            }
        }
        lane.reduce(outputs);
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            if (lane.first == 0 && c < columns) results[c] = outputs[c] * query_factor;
        }
        results += p.results.token_stride;
    }
}
