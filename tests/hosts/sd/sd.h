// A stand-in for stable-diffusion.cpp. older.cpp and newer.cpp each give it one generation's way of writing and
// running a graph. It reports what happened, one fact a line, and the tests verify it.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "../harness/harness.h"

using Tensors = std::vector<ggml_tensor *>;

// What one graph is written in.
struct Builder {
    ggml_context *ctx;
    // The host asks it about some nodes, and writes others in place of those that it refuses.
    ggml_backend_t backend;
    // Layers with the same input and group share its packed form.
    std::map<std::pair<ggml_tensor *, int>, ggml_tensor *> packed;
};

// `bias` may be null, and `group` 0 for no rotation. The input is multiplied by `prescale`, and the result divided by it.
ggml_tensor *int8_linear(Builder &, ggml_tensor *x, ggml_tensor *weights, ggml_tensor *scales, ggml_tensor *bias, int group,
                         float prescale);
// Multiplies the result of an RMS norm by its weights.
ggml_tensor *weigh(Builder &, ggml_tensor *normed, ggml_tensor *weights);
// Takes `values` from [head, heads, tokens] in F32 to [head, tokens, heads] in F16, times `factor`.
ggml_tensor *attention_values(Builder &, ggml_tensor *values, float factor);
// RoPE as one node, or null if the generation or the device has none.
ggml_tensor *fused_rope(Builder &, ggml_tensor *x, ggml_tensor *table);

// Gives the graphs of one model memory, and runs them.
struct Runner {
    virtual ~Runner() = default;
    // Calls `write_inputs` once the graph has memory, and returns when the backend has finished.
    virtual void run(ggml_cgraph *, const std::function<void()> &write_inputs) = 0;
};
std::unique_ptr<Runner> new_runner(ggml_backend_t);

class Model;
// Writes a graph, and returns its outputs.
using Graph = Tensors (*)(Model &, const Arguments &);
using Command = void (*)(const Arguments &);

// What a generation adds to the program.
struct Generation {
    const char *usage;
    std::map<std::string, Graph> graphs;
    std::map<std::string, Command> commands;
};
extern const Generation GENERATION;

// The command line's words of the form --NAME=VALUE. A name that was not given has an empty value.
extern std::map<std::string, std::string> options;
