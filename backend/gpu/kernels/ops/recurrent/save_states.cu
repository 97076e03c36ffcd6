// Before an update in place, copies each state whose row another sequence will overwrite. Usually there is none.
#include "ops/recurrent/states.cuh"

constexpr int THREADS = 256;

struct SaveStatesParams {
    StateRows states;
};

// The grid is the parts of a state by the sequences.
GYRE_KERNEL(THREADS, 4) gyre_save_states(const SaveStatesParams p) {
    begin_kernel();
    const StateRows& states = p.states;
    const int sequence = blockIdx.y;
    const i64 row = states.row(sequence);
    if (!states.is_saved(row, sequence)) return;
    const float* __restrict__ from = states.table + row * states.width;
    float* __restrict__ to = states.saved + sequence * states.width;
#pragma unroll 8
    for (i64 at = blockIdx.x * THREADS + threadIdx.x; at < states.width; at += gridDim.x * THREADS) to[at] = from[at];
}
