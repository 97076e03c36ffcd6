// A model with seeded weights, whose graph is written anew for every step.
#pragma once

#include <random>

#include "sd.h"

// The bytes of each output.
using Results = std::vector<std::vector<char>>;

// Every instance draws the same data. Each step must ask for the same leaves in the same order.
class Model {
  public:
    // Whether to write the host's own nodes, or else the plain float ops that they stand for.
    const bool is_quantized;
    const ggml_backend_ptr backend;
    // The current step's.
    Builder builder;

    Model(const std::string &device, bool is_quantized);

    // Writes a graph and runs it. The outputs are valid until the next step.
    Tensors step(const std::function<Tensors(Model &)> &write);

    // A weight with a value for each index. The type is F32, I32, or one of a byte, which takes the value as that byte.
    ggml_tensor *weight(ggml_type, int64_t width, int64_t rows, const std::function<float(int64_t)> &value);
    ggml_tensor *weight(ggml_type, int64_t width, int64_t rows, std::vector<char> bytes);
    ggml_tensor *noise(int64_t width, int64_t rows, float size = 1, float mean = 0);
    ggml_tensor *quants(int64_t width, int64_t rows);
    // Scales for rows of `width` quants that keep a layer's results about as large as its inputs.
    ggml_tensor *scales(int64_t width, int64_t rows);
    // Noise that lives in the graph's own memory, and is uploaded at every step.
    ggml_tensor *input(int64_t width, int64_t rows);
    // Gives the next step other inputs.
    void redraw_inputs() { inputs.clear(); }
    // Has `node` computed in the memory of `weight`.
    void bind(ggml_tensor *node, ggml_tensor *weight) { bindings.push_back({node, weight}); }
    float uniform() { return int32_t(generator()) / 2147483648.0f; }

    ggml_tensor *linear(ggml_tensor *x, int64_t outputs, int group, float prescale = 1, bool has_bias = false);

  private:
    struct Leaf {
        ggml_tensor *tensor;
        // It is filled with repeats of these.
        std::vector<char> bytes;
    };

    std::mt19937 generator;
    ggml_context_ptr weight_context, graph_context;
    ggml_backend_buffer_ptr weight_memory;
    std::vector<Leaf> weights, inputs;
    std::vector<std::pair<ggml_tensor *, ggml_tensor *>> bindings;
    size_t weights_used = 0, inputs_used = 0;
    std::unique_ptr<Runner> runner;

    ggml_tensor *stored(ggml_type, int64_t width, int64_t rows, int64_t period, const std::function<float(int64_t)> &value);
    static void upload(const std::vector<Leaf> &);
};

Results read(const Tensors &outputs);
// Prints a hash of each result.
void print_bits(const Results &);

// The graphs of both generations, which main.cpp describes.
Tensors z_image(Model &, const Arguments &);
Tensors z_image_with_lora(Model &, const Arguments &);
Tensors mixed_groups(Model &, const Arguments &);
Tensors outliers(Model &, const Arguments &);
Tensors lacking_ops(Model &, const Arguments &);
