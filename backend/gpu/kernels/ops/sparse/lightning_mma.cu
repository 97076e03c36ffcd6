// The lightning indexer on tensor cores, for keys in F16 or in blocks. Rows of F16 keys are whole aligned vectors.
//
// A warp's 64 keys are its A fragments. The queries come from lightning_pack as B fragments, through L1, since a CTA's
// warps take the same tokens. So there is no shared memory and no barrier, and each warp skips its own hidden tiles.
#include "arch/mma.cuh"
#include "ops/sparse/lightning.cuh"

using Atom = Mma<Float16<false>>;
static_assert(Atom::ROW_LANES == QUAD && Atom::N == PACKED_HEADS, "a quad holds the rows of A and B that its accumulators do");
static_assert(Atom::A_WORDS == 4 && Atom::LANE_ROWS == 2 && Atom::ADJACENT_COLUMNS == 2, "A's words alternate between two rows");
constexpr int STEPS = QUAD * PART / Atom::K;
constexpr int PART_WORDS = PART / 2;

struct LightningMmaParams {
    LightningProblem problem;
    // Has room for one more.
    const PackedHeads* packed;
};

struct Queries {
    u32 words[PART_WORDS];
    float2 weights;

    GYRE_INLINE void load(const PackedHeads& from) {
#pragma unroll
        for (int i = 0; i < PART_WORDS / 4; ++i) {
            const uint4 four = from.fragments[i][threadIdx.x % WARP];
            words[4 * i] = four.x, words[4 * i + 1] = four.y, words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
        }
        weights = reinterpret_cast<const float2*>(from.weights)[threadIdx.x % QUAD];
    }
};

GYRE_KERNEL(THREADS, 2) gyre_lightning_mma(const LightningMmaParams params) {
    begin_kernel();
    const LightningProblem& p = params.problem;
    const LightningTask<Atom::LANE_ROWS> task(p);
    if (task.sequence >= p.sequences) return;

    // The quad's key `i` is a row of atom `i / 2`.
    u32 keys[QUAD][STEPS][Atom::A_WORDS];
    const auto word = [&](int i, int at) -> u32& { return keys[i / 2][at / 2][at % 2 * 2 + i % 2]; };
    if (p.keys.values.has_blocks()) {
        StoredSubBlock stored[QUAD * Atom::LANE_ROWS] = {};
#pragma unroll
        for (int i = 0; i < QUAD * Atom::LANE_ROWS; ++i) p.load_key_block(stored[i], task.key_row(p, i));
#pragma unroll
        for (int i = 0; i < QUAD * Atom::LANE_ROWS; ++i) {
            float part[PART];
            p.decode_key_block(part, stored[i]);
#pragma unroll
            for (int at = 0; at < PART_WORDS; ++at) word(i, at) = pack_pair<false>(part[2 * at], part[2 * at + 1]);
        }
    } else {
#pragma unroll
        for (int i = 0; i < QUAD * Atom::LANE_ROWS; ++i) {
#pragma unroll
            for (int at = 0; at < PART_WORDS; at += 4) {
                const int vector = p.vector(at / 2) / 2;
                const uint4 four = 8 * vector < p.width ? reinterpret_cast<const uint4*>(task.key_row(p, i))[vector] : make_uint4(0, 0, 0, 0);
                word(i, at) = four.x, word(i, at + 1) = four.y, word(i, at + 2) = four.z, word(i, at + 3) = four.w;
            }
        }
    }

    const int atoms = divide_up(p.heads, PACKED_HEADS);
    // Each atom's queries are fetched while those before them are multiplied.
    Queries next{};
    int fetched = -1;
    task.run(p, [&](int token, float (&sums)[QUAD * Atom::LANE_ROWS]) {
        const int first = (task.sequence * p.tokens + token) * atoms;
        if (fetched != first) next.load(params.packed[fetched = first]);
#pragma unroll 1
        while (fetched < first + atoms) {
            const Queries queries = next;
            next.load(params.packed[++fetched]);
            float acc[QUAD][Atom::ACCS] = {};
#pragma unroll
            for (int i = 0; i < STEPS * QUAD; ++i) Atom::multiply(acc[i % QUAD], keys[i % QUAD][i / QUAD], queries.words + i / QUAD * Atom::B_WORDS);
#pragma unroll
            for (int i = 0; i < QUAD * Atom::LANE_ROWS; ++i) {
                const auto relu = [&](int c) { return fmaxf(acc[i / 2][Atom::index(i % 2, c)], 0.0f); };
                sums[i] = fmaf(queries.weights.y, relu(1), fmaf(queries.weights.x, relu(0), sums[i]));
            }
        }
    });
}
