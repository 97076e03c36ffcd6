// The newer generation's extension ops: their nodes, and their kernels on the host's CPU backend.
//
// `--drift=NAME` imitates a later revision, in which something has changed under the same name:
//   flag        the linear has a flag that nobody has seen, which clamps its results at zero
//   attributes  its attributes are longer, and end in a factor for its results
//   order       its bias comes before its weight scales
//   rotation    the rotation has other signs
//   handle      an op keeps its name elsewhere
//   kernel      a kernel must state a later version
//   nibbles     four-bit weights have the even column in the high nibble
//
// `--four-bits=kinds` imitates the earlier revisions, in which the four-bit op has a kind and also takes a codebook.
#pragma once

#include "ggml-ext.h"
#include "sd.h"

// The sources of a linear layer. Only the first two are needed.
struct Layer {
    // I8 [K, N], or [K / 2, N] with four bits.
    ggml_tensor *weights;
    // F32, the result of `quantize`, or I8 rows with `input_scales`.
    ggml_tensor *input;
    ggml_tensor *input_scales, *weight_scales, *bias;
    // Together they make the weights four-bit: 16 levels, and an E4M3 factor for each 16 weights.
    ggml_tensor *codebook, *relative_scales;
};

// Calls of the INT8 kernels below, which a device that takes the ops spares the host.
extern int host_kernel_calls;

void register_cpu_kernels(ggml_backend_dev_t);

ggml_tensor *quantize(Builder &, ggml_tensor *x, int group);
ggml_tensor *linear_i8(Builder &, const Layer &, int group);
// Four-bit weights times packed activations, as the revision writes that. Without a codebook, the nibbles are signed.
ggml_tensor *linear_w4(Builder &, const Layer &, int group);
// Bytes: a 32-bit status, the new scales and the new weights.
ggml_tensor *lora_merge(Builder &, ggml_tensor *weights, ggml_tensor *scales, ggml_tensor *delta, int group);
ggml_tensor *rope_apply(Builder &, ggml_tensor *x, ggml_tensor *table);
// Rows of an INT8 table. This is a plain custom node, with a callback of its own.
ggml_tensor *embedding_i8(Builder &, ggml_tensor *table, ggml_tensor *ids, ggml_tensor *scales, int group);

float fp8_value(ggml_type, uint8_t bits);
