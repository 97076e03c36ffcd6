#include "model.h"

#include <cmath>
#include <string_view>

namespace {

constexpr size_t MAX_WEIGHTS = 1024, MAX_NODES = 8192;
// A prime, so that no two rows of a large matrix are alike.
constexpr int64_t PERIOD = 200003;

template <class T>
std::vector<char> bytes_of(int64_t count, const std::function<T(int64_t)> &value) {
    std::vector<T> values(count);
    for (int64_t i = 0; i < count; i++) values[i] = value(i);
    const char *start = reinterpret_cast<const char *>(values.data());
    return {start, start + count * sizeof(T)};
}

} // namespace

Model::Model(const std::string &device, bool is_quantized)
    : is_quantized(is_quantized), backend(open_backend(device)),
      weight_context(ggml_init({MAX_WEIGHTS * ggml_tensor_overhead(), nullptr, true})), runner(new_runner(backend.get())) {}

Tensors Model::step(const std::function<Tensors(Model &)> &write) {
    const size_t bytes = 2 * MAX_NODES * ggml_tensor_overhead() + ggml_graph_overhead_custom(MAX_NODES, false);
    if (graph_context && options["graphs"] != "moving") {
        ggml_reset(graph_context.get());
    } else {
        // It is made while the last one lives, so that no node keeps its address.
        graph_context.reset(ggml_init({bytes, nullptr, true}));
    }
    builder = {graph_context.get(), backend.get(), {}};
    weights_used = inputs_used = 0;
    bindings.clear();

    const Tensors outputs = write(*this);
    ggml_cgraph *graph = ggml_new_graph_custom(builder.ctx, MAX_NODES, false);
    for (ggml_tensor *output : outputs) {
        // A copy is there for what it overwrites.
        if (output->op != GGML_OP_CPY) ggml_set_output(output);
        ggml_build_forward_expand(graph, output);
    }
    if (!weight_memory) {
        weight_memory = allocate(weight_context.get(), backend.get());
        ggml_backend_buffer_set_usage(weight_memory.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        upload(weights);
    }
    for (auto [node, weight] : bindings) node->buffer = weight->buffer, node->data = weight->data;
    runner->run(graph, [&] { upload(inputs); });
    return outputs;
}

void Model::upload(const std::vector<Leaf> &leaves) {
    for (const auto &[tensor, bytes] : leaves) {
        for (size_t at = 0; at < ggml_nbytes(tensor); at += bytes.size()) {
            ggml_backend_tensor_set(tensor, bytes.data(), at, std::min(bytes.size(), ggml_nbytes(tensor) - at));
        }
    }
}

ggml_tensor *Model::weight(ggml_type type, int64_t width, int64_t rows, std::vector<char> bytes) {
    if (weights_used == weights.size()) weights.push_back({ggml_new_tensor_2d(weight_context.get(), type, width, rows), std::move(bytes)});
    return weights[weights_used++].tensor;
}

ggml_tensor *Model::stored(ggml_type type, int64_t width, int64_t rows, int64_t period, const std::function<float(int64_t)> &value) {
    const int64_t count = weights_used < weights.size() ? 0 : std::min(width * rows, period);
    auto byte = [&](int64_t at) { return char(int(value(at))); };
    return weight(type, width, rows,
                  type == GGML_TYPE_F32   ? bytes_of<float>(count, value)
                  : type == GGML_TYPE_I32 ? bytes_of<int32_t>(count, value)
                                          : bytes_of<char>(count, byte));
}

ggml_tensor *Model::weight(ggml_type type, int64_t width, int64_t rows, const std::function<float(int64_t)> &value) {
    return stored(type, width, rows, width * rows, value);
}

ggml_tensor *Model::noise(int64_t width, int64_t rows, float size, float mean) {
    return stored(GGML_TYPE_F32, width, rows, PERIOD, [&](int64_t) { return mean + size * uniform(); });
}

ggml_tensor *Model::quants(int64_t width, int64_t rows) {
    auto code = [&](int64_t) { return float(int(generator() % 255) - 127); };
    return stored(is_quantized ? GGML_TYPE_I8 : GGML_TYPE_F32, width, rows, PERIOD, code);
}

ggml_tensor *Model::scales(int64_t width, int64_t rows) {
    return noise(rows, 1, 0.005f / std::sqrt(width), 0.015f / std::sqrt(width));
}

ggml_tensor *Model::input(int64_t width, int64_t rows) {
    if (inputs_used == inputs.size()) inputs.push_back({nullptr, bytes_of<float>(width * rows, [&](int64_t) { return uniform(); })});
    ggml_tensor *tensor = inputs[inputs_used++].tensor = ggml_new_tensor_2d(builder.ctx, GGML_TYPE_F32, width, rows);
    ggml_set_input(tensor);
    return tensor;
}

ggml_tensor *Model::linear(ggml_tensor *x, int64_t outputs, int group, float prescale, bool has_bias) {
    ggml_context *ctx = builder.ctx;
    ggml_tensor *matrix = quants(x->ne[0], outputs), *factors = scales(x->ne[0], outputs);
    ggml_tensor *bias = has_bias ? noise(outputs, 1) : nullptr;
    if (is_quantized) return int8_linear(builder, x, matrix, factors, bias, group, prescale);

    // Each pair of base-4 digits that sums to 3 flips the sign.
    ggml_tensor *rotation = weight(GGML_TYPE_F32, group, group, [=](int64_t at) {
        float value = 1 / std::sqrt(group);
        for (int digit = 1; digit < group; digit *= 4) value *= at % group / digit % 4 + at / group / digit % 4 == 3 ? -1 : 1;
        return value;
    });
    ggml_tensor *rotated = ggml_mul_mat(ctx, rotation, ggml_reshape_2d(ctx, x, group, ggml_nelements(x) / group));
    ggml_tensor *y = ggml_mul(ctx, ggml_mul_mat(ctx, matrix, ggml_reshape(ctx, rotated, x)), factors);
    return bias ? ggml_add(ctx, y, bias) : y;
}

Results read(const Tensors &outputs) {
    Results results;
    for (ggml_tensor *output : outputs) {
        ggml_backend_tensor_get(output, results.emplace_back(ggml_nbytes(output)).data(), 0, ggml_nbytes(output));
    }
    return results;
}

void print_bits(const Results &results) {
    for (const std::vector<char> &bytes : results) {
        std::printf("bits %016zx\n", std::hash<std::string_view>()({bytes.data(), bytes.size()}));
    }
}
