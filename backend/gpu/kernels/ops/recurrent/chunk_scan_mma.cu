// The serial part of a chunked recurrence: it carries the state through the chunks that `chunk_solve_mma` prepared.
//
// A warp keeps Atom::M value columns of a head's state in its accumulators. It works on the transposes of the
// equations in chunk.cuh, so each result is the A operand of the next product and never leaves its registers. The
// warps of a CTA share only the chunk's tiles.
//
// Without cp.async, the next chunk passes through registers, which those warps cannot spare. So as many producer warps
// come before them, and only copy.
#include "ops/recurrent/chunk.cuh"
#include "tile/pipeline.cuh"
#include "tile/vector_loader.cuh"

constexpr int WARPS = 4, THREADS = WARPS * Atom::LANES, KEY_STEPS = KEY_WIDTH / CHUNK, CTA_COLUMNS = WARPS * Atom::M;
constexpr int STAGES = GYRE_CP_ASYNC ? 3 : 2, PRODUCERS = GYRE_CP_ASYNC ? 0 : THREADS;

struct Stage {
    KeyTiles keys;
    HeadTile head;
    // The padding spreads a warp's reads over all the banks.
    float values[CHUNK][CTA_COLUMNS + 4];
};

using Square = float[SQUARE_ACCS];

GYRE_INLINE void split(SplitOperand& parts, const Square& values) {
    u32 shares[2][SQUARE_ACCS / 2];
#pragma unroll
    for (int i = 0; i < SQUARE_ACCS / 2; ++i) split_pair(values[2 * i], values[2 * i + 1], shares[HIGH][i], shares[LOW][i]);
    Atom::assemble_a(parts[HIGH], shares[HIGH]), Atom::assemble_a(parts[LOW], shares[LOW]);
}

// Keeps AMD's compiler from putting off whole steps, and holding their operands meanwhile.
GYRE_INLINE void pin(Square& values) {
#pragma unroll
    for (float& value : values) pin_register(value);
}

#if GYRE_CP_ASYNC
template <class Tile>
GYRE_INLINE void copy_async(Tile& to, const Tile* from, bool is_inside) {
    constexpr int VECTORS = sizeof(Tile) / sizeof(uint4);
#pragma unroll
    for (int first = 0; first < VECTORS; first += THREADS) {
        const int at = first + threadIdx.x;
        if (first + THREADS <= VECTORS || at < VECTORS) {
            ptx::cp_async(reinterpret_cast<uint4*>(&to) + at, reinterpret_cast<const uint4*>(from) + at, is_inside ? 16 : 0);
        }
    }
}
#endif

// The grid is the blocks of value columns, by the heads, by the sequences.
GYRE_KERNEL(PRODUCERS + THREADS, 1) gyre_chunk_scan_mma(const RecurrenceParams p) {
    Stage* stages = reinterpret_cast<Stage*>(dynamic_shared());
    const int lane = threadIdx.x % Atom::LANES, head = blockIdx.y, sequence = blockIdx.z;
    const int warp_column = (blockIdx.x * WARPS + (threadIdx.x - PRODUCERS) / Atom::LANES) * Atom::M;
    const bool is_producer = PRODUCERS > 0 && threadIdx.x < THREADS;
    // Accumulator i of a square is in this value column, and at this token or key channel of its step.
    const auto column = [&](int i) { return warp_column + Atom::first_row(lane) + Atom::row_offset(Atom::row_of(i)); };
    const auto inner = [&](int i) { return Atom::first_column(lane) + Atom::column_offset(Atom::column_of(i)); };
    Square state[KEY_STEPS] = {};
    // Loads the state from `from`, or else stores it to `to`.
    const auto move_state = [&](const float* from, float* to) {
        if (is_producer) return;
#pragma unroll
        for (int i = 0; i < SQUARE_ACCS; i += 2) {
            const i64 first = (i64(head) * p.value_width + column(i)) * p.key_width + inner(i);
#pragma unroll
            for (int step = 0; step < KEY_STEPS; ++step) {
                if (column(i) >= p.value_width || step * CHUNK + inner(i) >= p.key_width) continue;
                float2 pair = make_float2(state[step][i], state[step][i + 1]);
                if (from) pair = *reinterpret_cast<const float2*>(from + first + step * CHUNK);
                else *reinterpret_cast<float2*>(to + first + step * CHUNK) = pair;
                state[step][i] = pair.x, state[step][i + 1] = pair.y;
            }
        }
    };
    begin_kernel();

    if (const float* old = p.states.old_state(sequence)) move_state(old, nullptr);
    // A thread copies four columns of the values, for some of a chunk's tokens.
    constexpr int COPIED_TOKENS = 4 * THREADS / CTA_COLUMNS;
    const int own_token = threadIdx.x / (CTA_COLUMNS / 4), own_column = threadIdx.x % (CTA_COLUMNS / 4) * 4;
    const bool has_own_columns = blockIdx.x * CTA_COLUMNS + own_column < p.value_width;
    const float* values = p.values.at(head, p.first_token + own_token, sequence) + blockIdx.x * CTA_COLUMNS + own_column;
    float* results = const_cast<float*>(p.results.at(head, p.first_token + inner(0), sequence)) + column(0);
    const int tokens = p.end_token - p.first_token, result_stride = int(p.results.token_stride);
    int tokens_left = tokens;

    const int chunks = divide_up(tokens, CHUNK);
    const KeyTiles* key_tiles = reinterpret_cast<const KeyTiles*>(p.key_tiles) +
                                (CHANNEL_DECAY ? tile_index(p, p.heads, head, sequence, 0) : tile_index(p, p.key_heads, p.key_head(head), sequence, 0));
    const HeadTile* head_tiles = reinterpret_cast<const HeadTile*>(p.head_tiles) + tile_index(p, p.heads, head, sequence, 0);
    const auto fetch = [&](int chunk, int stage) {
#if GYRE_CP_ASYNC
        copy_async(stages[stage].keys, key_tiles + min(chunk, chunks - 1), chunk < chunks);
        copy_async(stages[stage].head, head_tiles + min(chunk, chunks - 1), chunk < chunks);
#pragma unroll
        for (int first = 0; first < CHUNK; first += COPIED_TOKENS) {
            const int token = first + own_token;
            const bool is_inside = has_own_columns && chunk * CHUNK + token < tokens;
            ptx::cp_async(&stages[stage].values[token][own_column], is_inside ? values : p.values.data, is_inside ? 16 : 0);
            values += COPIED_TOKENS * p.values.token_stride;
        }
#else
        if (!is_producer || chunk >= chunks) return;
        Stage& to = stages[stage];
        VectorLoader<sizeof(KeyTiles) / sizeof(uint4), THREADS> keys;
        VectorLoader<sizeof(HeadTile) / sizeof(uint4), THREADS> matrices;
        uint4 held[CHUNK / COPIED_TOKENS] = {};
        keys.fetch(reinterpret_cast<uint4*>(&to.keys), reinterpret_cast<const uint4*>(key_tiles + chunk));
        matrices.fetch(reinterpret_cast<uint4*>(&to.head), reinterpret_cast<const uint4*>(head_tiles + chunk));
#pragma unroll
        for (int i = 0; i < CHUNK / COPIED_TOKENS; ++i, values += COPIED_TOKENS * p.values.token_stride) {
            if (has_own_columns && chunk * CHUNK + i * COPIED_TOKENS + own_token < tokens) held[i] = by_words(*reinterpret_cast<const uint4*>(values));
        }
        keys.deposit(reinterpret_cast<uint4*>(&to.keys));
        matrices.deposit(reinterpret_cast<uint4*>(&to.head));
#pragma unroll
        for (int i = 0; i < CHUNK / COPIED_TOKENS; ++i) reinterpret_cast<uint4*>(to.values[i * COPIED_TOKENS + own_token])[own_column / 4] = by_words(held[i]);
#endif
    };
    const auto compute = [&](int stage) {
        if (is_producer) return;
        KeyTiles& keys = stages[stage].keys;
        HeadTile& tile = stages[stage].head;
        const auto decay_at = [&](int at) { return CHANNEL_DECAY ? 1.0f : tile.decays[at]; };
        const auto multiply_matrix = [&](Square& high, Square& low, const Square& a, int matrix) {
            SplitOperand a_parts, b;
            split(a_parts, a);
#pragma unroll
            for (int part = HIGH; part <= LOW; ++part) Atom::load_b(b[part], lane, [&](int row, int at) { return tile.matrices.at(row, matrix + 2 * part + at); });
            multiply_split(high, low, a_parts, b);
        };
        Square updates;
#pragma unroll
        for (int i = 0; i < SQUARE_ACCS; ++i) updates[i] = stages[stage].values[inner(i)][column(i) % CTA_COLUMNS];

        // Q S and K S, each in two sums.
        Square products[2][2] = {};
#pragma unroll
        for (int step = 0; step < KEY_STEPS; ++step) {
            SplitOperand a, b;
            split(a, state[step]);
#pragma unroll
            for (int side = RULE == MAMBA ? QUERIES : KEYS; side >= QUERIES; --side) {
#pragma unroll
                for (int part = HIGH; part <= LOW; ++part) {
                    Atom::load_b(b[part], lane, [&](int row, int at) { return keys.parts[side][part].at(row, step * Atom::K_VECTORS + at); });
                }
                multiply_split(products[side][HIGH], products[side][LOW], a, b);
            }
        }
        pin(products[QUERIES][HIGH]), pin(products[QUERIES][LOW]);
        if constexpr (RULE == GATED_DELTA) {
            Square high = {}, low = {};
#pragma unroll
            for (int i = 0; i < SQUARE_ACCS; ++i) updates[i] = fmaf(-decay_at(inner(i)), products[KEYS][HIGH][i] + products[KEYS][LOW][i], updates[i]);
            multiply_matrix(high, low, updates, HeadTile::SOLVE);
#pragma unroll
            for (int i = 0; i < SQUARE_ACCS; ++i) updates[i] = high[i] + low[i];
        }

        Square decayed, high = {}, low = {};
#pragma unroll
        for (int i = 0; i < SQUARE_ACCS; ++i) decayed[i] = updates[i] * decay_at(CHUNK + inner(i));
        SplitOperand a;
        split(a, decayed);
        multiply_matrix(high, low, updates, HeadTile::SCORES);
#pragma unroll
        for (int step = 0; step < KEY_STEPS; ++step) {
            SplitOperand b;
#pragma unroll
            for (int part = HIGH; part <= LOW; ++part) {
#if GYRE_HIP
                Atom::load_b(b[part], lane, [&](int row, int at) { return keys.transposed(part, step * CHUNK + row, at); });
#else
                Atom::load_b_transposed(b[part], lane, [&](int row, int at) { return keys.parts[UPDATE_KEYS][part].at(row, step * Atom::K_VECTORS + at); });
#endif
            }
            // Tensor cores round towards zero, so the state itself is summed outside them.
            Square change = {};
            multiply_split(change, change, a, b);
#pragma unroll
            for (int i = 0; i < SQUARE_ACCS; ++i) state[step][i] = fmaf(state[step][i], tile.decays[CHANNEL_DECAY ? step * CHUNK + inner(i) : CHUNK - 1], change[i]);
            pin(state[step]);
        }
        Square outputs;
#pragma unroll
        for (int i = 0; i < SQUARE_ACCS; ++i) outputs[i] = fmaf(decay_at(inner(i)), products[QUERIES][HIGH][i] + products[QUERIES][LOW][i], high[i] + low[i]);
        const auto place = [&](int i) { return results + ((inner(i) - inner(0)) * result_stride + column(i) - column(0)); };
        if (tokens_left >= CHUNK && warp_column + Atom::M <= p.value_width) {
#pragma unroll
            for (int i = 0; i < SQUARE_ACCS; ++i) *place(i) = outputs[i];
        } else {
#pragma unroll
            for (int i = 0; i < SQUARE_ACCS; ++i) {
                if (inner(i) < tokens_left && column(i) < p.value_width) *place(i) = outputs[i];
            }
        }
        results += CHUNK * result_stride, tokens_left -= CHUNK;
    };
    run_pipeline<STAGES>(chunks, fetch, [](int) {}, [](int) {}, compute);
#if GYRE_CP_ASYNC
    ptx::cp_async_wait<0>();
#endif

    move_state(nullptr, p.states.new_state(sequence, 0));
}
