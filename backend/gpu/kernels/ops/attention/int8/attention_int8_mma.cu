// INT8 attention by warp-level MMA. Each warp has 16 rows, and all share the tiles. The keys and the values of a tile pass
// through the pipeline one after the other, which keeps its stages small. STAGES: those of the pipeline.
#include "ops/attention/int8/softmax.cuh"

constexpr int WARPS = TILE_KEYS / Atom::M, THREADS = WARPS * WARP;
constexpr int VECTORS = sizeof(PackedRows) / sizeof(uint4), OWN_VECTORS = VECTORS / THREADS;
// The columns of B that one load brings.
constexpr int LOAD_N = Atom::B_ATOMS * Atom::N;

union Stage {
    PackedRows keys;
    PackedValues values;
    uint4 vectors[VECTORS];
};

// Multiplies A by LOAD_N rows of `b`, from `first` on.
template <class T, int Subtiles, class B>
GYRE_INLINE void multiply(int* sums, const u32 (&a)[Subtiles][Atom::A_WORDS], B& b, int first) {
#pragma unroll
    for (int k = 0; k < Subtiles; ++k) {
        u32 words[Atom::B_ATOMS * Atom::B_WORDS];
        Atom::load_b(words, threadIdx.x % WARP, [&](u32 row, u32 vector) { return &b.at(row, vector) + (&b.at(first, Atom::K_VECTORS * k) - &b.at(0, 0)); });
#pragma unroll
        for (int n = 0; n < Atom::B_ATOMS; ++n) Mma<T>::multiply(sums + n * Atom::ACCS, a[k], words + n * Atom::B_WORDS);
    }
}

GYRE_KERNEL(THREADS, 1) gyre_attention_int8_mma(const GYRE_IN_PLACE AttentionInt8Params p) {
    Stage* const stages = reinterpret_cast<Stage*>(dynamic_shared());
    const u32 lane = threadIdx.x % WARP, own_row = threadIdx.x / WARP * Atom::M + Atom::first_row(lane);
    begin_kernel();

    uint4 held[OWN_VECTORS];
    // Part 2t is the keys of tile t, and the next its values.
    const auto fetch = [&](u32 part) {
        const uint4* const from = reinterpret_cast<const Stage*>(p.own_tiles())[min(part, 2 * p.kv_tiles - 1)].vectors + threadIdx.x;
#pragma unroll
        for (int i = 0; i < OWN_VECTORS; ++i) {
#if GYRE_CP_ASYNC
            ptx::cp_async(stages[part % STAGES].vectors + threadIdx.x + i * THREADS, from + i * THREADS, 16);
#else
            held[i] = from[i * THREADS];
#endif
        }
#if GYRE_CP_ASYNC
        ptx::cp_async_commit();
#endif
    };
    const auto deposit = [&](u32 part) {
#pragma unroll
        for (int i = 0; i < (GYRE_CP_ASYNC ? 0 : OWN_VECTORS); ++i) stages[part % STAGES].vectors[threadIdx.x + i * THREADS] = held[i];
    };
    // Waits for a part, and starts a later one into the stage that every warp is then done with.
    const auto await = [&](u32 part) -> Stage& {
#if GYRE_CP_ASYNC
        ptx::cp_async_wait<STAGES - 2>();
#endif
        __syncthreads();
        fetch(part + STAGES - 1);
        return stages[part % STAGES];
    };
#pragma unroll
    for (int part = 0; part < STAGES - 1; ++part) fetch(part), deposit(part);

    u32 queries[QK_SUBTILES][Atom::A_WORDS];
#pragma unroll
    for (int word = 0; word < QK_SUBTILES * Atom::A_WORDS; ++word) {
        queries[word / 4][word % 4] = reinterpret_cast<const u32*>(&p.own_queries()[blockIdx.x].at(own_row + word % 2 * 8, word / 2))[lane % 4];
    }
    Int8Softmax softmax(p, blockIdx.x * TILE_KEYS + own_row);
#pragma unroll 1
    for (u32 tile = 0; tile < p.kv_tiles; ++tile) {
        const float2 scales = p.own_tile_scales()[tile];
        PackedRows& keys = await(2 * tile).keys;
        int scores[SCORES] = {};
#pragma unroll
        for (int key = 0; key < TILE_KEYS; key += LOAD_N) multiply<Int8>(scores + key / LOAD_N * LANE_ACCS<LOAD_N>, queries, keys, key);
        deposit(2 * tile + STAGES - 1);

        PackedValues& values = await(2 * tile + 1).values;
        Probabilities probs;
        softmax.exponentiate(scores, scales.x, p.common.positions - tile * TILE_KEYS, probs);
        softmax.weigh(probs, scales.y);
#pragma unroll
        for (int column = 0; column < HEAD; column += LOAD_N) {
            int products[LANE_ACCS<LOAD_N>] = {};
            multiply<Uint8>(products, probs, values, column);
            softmax.accumulate(products, column / LOAD_N * LANE_ACCS<LOAD_N>);
        }
        deposit(2 * tile + STAGES);
    }
#if GYRE_CP_ASYNC
    ptx::cp_async_wait<0>();
#endif
    softmax.store(p, blockIdx.x * TILE_KEYS + own_row);
}
