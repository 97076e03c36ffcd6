// The lightning indexer in F32, for any card and any keys. A quad holds four keys.
#include "ops/sparse/lightning.cuh"

struct LightningF32Params {
    LightningProblem problem;
};

GYRE_KERNEL(THREADS, 2) gyre_lightning_f32(const LightningF32Params params) {
    begin_kernel();
    const LightningProblem& p = params.problem;
    const LightningTask<1> task(p);
    if (task.sequence >= p.sequences) return;
    float keys[QUAD][PART];
    if (p.keys.values.has_blocks()) {
        StoredSubBlock stored[QUAD] = {};
#pragma unroll
        for (int i = 0; i < QUAD; ++i) p.load_key_block(stored[i], task.key_row(p, i));
#pragma unroll
        for (int i = 0; i < QUAD; ++i) p.decode_key_block(keys[i], stored[i]);
    } else {
#pragma unroll
        for (int i = 0; i < QUAD; ++i) p.load_floats(keys[i], p.keys.values, task.key_row(p, i));
    }

    // Each head's query is fetched while the one before it is multiplied. That of `fetched`'s first head is here.
    float next[PART] = {};
    int fetched = -1;
    task.run(p, [&](int token, float (&sums)[QUAD]) {
        const float* const weights = reinterpret_cast<const float*>(p.weights.row(token, task.sequence));
        if (fetched != token) p.load_query(next, 0, token, task.sequence);
        fetched = min(token + 1, p.tokens - 1);
        float score = 0.0f;
#pragma unroll 1
        for (int head = 0; head < p.heads; ++head) {
            float query[PART], dots[QUAD] = {};
#pragma unroll
            for (int i = 0; i < PART; ++i) query[i] = next[i];
            const bool is_last = head + 1 == p.heads;
            p.load_query(next, is_last ? 0 : head + 1, is_last ? fetched : token, task.sequence);
            const float weight = weights[head];
#pragma unroll
            for (int i = 0; i < QUAD * PART; ++i) dots[i % QUAD] = fmaf(query[i / QUAD], keys[i % QUAD][i / QUAD], dots[i % QUAD]);
            score = fmaf(weight, fmaxf(task.total(dots, 0), 0.0f), score);
        }
#pragma unroll
        for (int i = 0; i < QUAD; ++i) sums[i] = threadIdx.x % QUAD == i ? score : 0.0f;
    });
}
