#include "ops.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

int host_kernel_calls = 0;

namespace {

enum Flag { PACKED = 1, INPUT_SCALES = 2, WEIGHT_SCALES = 4, BIAS = 8, FOUR_BITS = 16, DRIFTED = 1 << 10 };

struct LinearAttributes {
    // The result's, but for its width.
    int64_t shape[3];
    int32_t group, flags;
};

struct LongerAttributes {
    LinearAttributes usual;
    int64_t factor;
};

struct W4Attributes {
    int64_t shape[3];
    // The kind and whether there is a bias, or in later revisions whether there is a bias and padding.
    int32_t words[2];
};

bool has_kinds() {
    static const std::string revision = options["four-bits"];
    return revision == "kinds";
}

bool drifts(const char *name) {
    static const std::string drift = options["drift"];
    return drift == name;
}

template <class T>
T load(const void *address) {
    T value;
    std::memcpy(&value, address, sizeof value);
    return value;
}

template <class T>
T attributes(const ggml_tensor *node) { return load<T>(ggml_ext_op_attributes(node)); }

const float *floats(const ggml_tensor *tensor) { return static_cast<const float *>(tensor->data); }
const int8_t *bytes(const ggml_tensor *tensor) { return static_cast<const int8_t *>(tensor->data); }

int64_t padded(int64_t rows) { return (rows + 3) / 4 * 4; }

// Each optional source with its flag, in the order in which they follow the first two.
std::vector<std::pair<int, ggml_tensor **>> optional_sources(Layer &layer) {
    std::vector<std::pair<int, ggml_tensor **>> sources = {
        {INPUT_SCALES, &layer.input_scales}, {WEIGHT_SCALES, &layer.weight_scales}, {BIAS, &layer.bias},
        {FOUR_BITS, &layer.codebook},        {FOUR_BITS, &layer.relative_scales},
    };
    if (drifts("order")) std::swap(sources[1], sources[2]);
    return sources;
}

// Arithmetic

void rotate(std::vector<float> &row, int group) {
    if (group < 2) return;
    for (float &value : row) value *= 1 / std::sqrt(float(group));
    for (size_t stride = 1; stride < size_t(group); stride *= 4) {
        for (size_t at = 0; at < row.size(); at++) {
            if (at / stride % 4) continue;
            float &w = row[at], &x = row[at + stride], &y = row[at + 2 * stride], &z = row[at + 3 * stride];
            const float a = w, b = x, c = y, d = z;
            w = ((a + b) + c) - d, x = ((a + b) - c) + d, y = ((a - b) + c) + d, z = ((b - a) + c) + d;
            if (drifts("rotation")) std::swap(w, z);
        }
    }
}

// Rows of quants, with a scale for each.
struct Rows {
    std::vector<int8_t> quants;
    std::vector<float> scales;

    void append(const std::vector<float> &row) {
        float largest = 0;
        for (float value : row) largest = std::max(largest, std::abs(value));
        const float scale = scales.emplace_back(largest / 127);
        for (float value : row) quants.push_back(scale == 0 ? 0 : std::clamp(std::lrint(value * (1 / scale)), -127L, 127L));
    }

    static Rows quantized(const ggml_tensor *x, int group) {
        Rows rows;
        for (const float *start = floats(x); start < floats(x) + ggml_nelements(x); start += x->ne[0]) {
            std::vector<float> row(start, start + x->ne[0]);
            rotate(row, group);
            rows.append(row);
        }
        return rows;
    }

    // Without `scales`, they follow the padded rows.
    static Rows stored(const ggml_tensor *x, const ggml_tensor *scales, int64_t count) {
        Rows rows{{bytes(x), bytes(x) + count * x->ne[0]}, std::vector<float>(count)};
        std::memcpy(rows.scales.data(), scales ? bytes(scales) : bytes(x) + padded(count) * x->ne[0], count * sizeof(float));
        return rows;
    }
};

// The node may lie over its sources, so kernels write it last.
template <class T>
char *store(void *to, const std::vector<T> &values) {
    return std::copy_n(reinterpret_cast<const char *>(values.data()), values.size() * sizeof(T), static_cast<char *>(to));
}

std::vector<float> multiply(const Rows &x, const Layer &layer, const std::function<int(int64_t)> &weight) {
    const int64_t width = layer.input->ne[0];
    std::vector<float> results;
    for (size_t row = 0; row < x.scales.size(); row++) {
        for (int64_t column = 0; column < layer.weights->ne[1]; column++) {
            uint32_t sum = 0;
            for (int64_t i = 0; i < width; i++) sum += weight(column * width + i) * x.quants[row * width + i];
            float &result = results.emplace_back(float(int32_t(sum)) * x.scales[row]);
            if (layer.weight_scales) result *= floats(layer.weight_scales)[column];
            if (layer.bias) result += floats(layer.bias)[column];
        }
    }
    return results;
}

int nibble(const ggml_tensor *weights, int64_t at) { return bytes(weights)[at / 2] >> (at + drifts("nibbles")) % 2 * 4 & 15; }

// Kernels

void run_quantize(ggml_tensor *node) {
    Rows rows = Rows::quantized(node->src[0], attributes<int32_t>(node));
    rows.quants.resize(padded(rows.scales.size()) * node->ne[0]);
    store(store(node->data, rows.quants), rows.scales);
}

void run_linear(ggml_tensor *node) {
    const auto [shape, group, flags] = attributes<LinearAttributes>(node);
    Layer layer = {};
    ggml_tensor **source = node->src;
    layer.weights = *source++, layer.input = *source++;
    for (auto [flag, place] : optional_sources(layer)) *place = flags & flag ? *source++ : nullptr;

    const Rows x = flags & (PACKED | INPUT_SCALES) ? Rows::stored(layer.input, layer.input_scales, shape[0] * shape[1] * shape[2])
                                                   : Rows::quantized(layer.input, group);
    std::vector<float> results = multiply(x, layer, [&](int64_t at) -> int {
        if (!layer.codebook) return bytes(layer.weights)[at];
        const float factor = fp8_value(GGML_TYPE_F8_E4M3, bytes(layer.relative_scales)[at / 16]);
        return std::clamp(std::nearbyint(floats(layer.codebook)[nibble(layer.weights, at)] * factor), -127.0f, 127.0f);
    });
    for (float &result : results) {
        if (flags & DRIFTED) result = std::max(result, 0.0f);
        if (drifts("attributes")) result *= 2 + attributes<LongerAttributes>(node).factor;
    }
    store(node->data, results);
}

// The second kind sums in F32, and does not round its weights to INT8.
std::vector<float> multiply_unrounded(const Rows &x, const Layer &layer) {
    const int64_t width = layer.input->ne[0];
    std::vector<float> results;
    for (size_t row = 0; row < x.scales.size(); row++) {
        for (int64_t column = 0; column < layer.weights->ne[1]; column++) {
            float sum = 0;
            for (int64_t i = 0, at = column * width; i < width; i++, at++) {
                const float factor = floats(layer.weight_scales)[column] * fp8_value(GGML_TYPE_F8_E4M3, bytes(layer.relative_scales)[at / 16]);
                sum += floats(layer.codebook)[nibble(layer.weights, at)] * factor * x.quants[row * width + i];
            }
            results.push_back(sum * x.scales[row] + (layer.bias ? floats(layer.bias)[column] : 0));
        }
    }
    return results;
}

void run_w4(ggml_tensor *node) {
    ggml_tensor **sources = node->src;
    const Rows x = Rows::stored(sources[1], nullptr, ggml_nrows(node));
    if (has_kinds() && attributes<W4Attributes>(node).words[0] == 2) {
        store(node->data, multiply_unrounded(x, {sources[0], sources[1], nullptr, sources[3], sources[5], sources[2], sources[4]}));
        return;
    }
    const Layer layer = {sources[0], sources[1], nullptr, sources[2], sources[3], nullptr, nullptr};
    store(node->data, multiply(x, layer, [&](int64_t at) { return (nibble(layer.weights, at) ^ 8) - 8; }));
}

void run_merge(ggml_tensor *node) {
    const ggml_tensor *weights = node->src[0], *scales = node->src[1], *delta = node->src[2];
    const int64_t width = weights->ne[0];
    Rows merged;
    for (int64_t row = 0; row < weights->ne[1]; row++) {
        std::vector<float> values(floats(delta) + row * width, floats(delta) + (row + 1) * width);
        rotate(values, attributes<int32_t>(node));
        for (int64_t i = 0; i < width; i++) values[i] += bytes(weights)[row * width + i] * floats(scales)[row];
        merged.append(values);
    }
    const std::vector<uint32_t> changed = {1};
    store(store(store(node->data, changed), merged.scales), merged.quants);
}

void run_rope(ggml_tensor *node) {
    const ggml_tensor *x = node->src[0];
    std::vector<float> results;
    for (int64_t head = 0; head < x->ne[1]; head++) {
        for (int64_t token = 0; token < x->ne[2]; token++) {
            const float *row = floats(x) + (head * x->nb[1] + token * x->nb[2]) / sizeof(float);
            for (int64_t i = 0; i < x->ne[0]; i++) {
                const float *factors = floats(node->src[1]) + 2 * (token * x->ne[0] + i);
                results.push_back(row[i / 2 * 2] * factors[0] + row[i / 2 * 2 + 1] * factors[1]);
            }
        }
    }
    store(node->data, results);
}

// Shape rules. They check nothing, so that tests can put any node before a device.

bool gives(ggml_ext_tensor_desc *result, ggml_ext_tensor_desc desc) { return *result = desc, true; }

bool packed_shape(ggml_tensor *const *sources, int, const void *, ggml_ext_tensor_desc *result) {
    const int64_t width = sources[0]->ne[0], rows = ggml_nrows(sources[0]);
    return gives(result, {GGML_TYPE_I8, {width, padded(rows) + (4 * rows + width - 1) / width, 1, 1}});
}

bool linear_shape(ggml_tensor *const *sources, int, const void *attributes, ggml_ext_tensor_desc *result) {
    const auto [shape, group, flags] = load<LinearAttributes>(attributes);
    return gives(result, {GGML_TYPE_F32, {sources[0]->ne[1], shape[0], shape[1], shape[2]}});
}

bool merged_shape(ggml_tensor *const *sources, int, const void *, ggml_ext_tensor_desc *result) {
    return gives(result, {GGML_TYPE_I8, {padded(4 + ggml_nbytes(sources[1]) + ggml_nbytes(sources[0])), 1, 1, 1}});
}

bool rope_shape(ggml_tensor *const *sources, int, const void *, ggml_ext_tensor_desc *result) {
    const int64_t *ne = sources[0]->ne;
    return gives(result, {GGML_TYPE_F32, {ne[0], ne[2], ne[1] * ne[3], 1}});
}

struct Op {
    ggml_ext_op_desc desc;
    void (*run)(ggml_tensor *);
    ggml_ext_op_t registered = nullptr;

    // An op is registered at its first use, which is after plugins have loaded.
    ggml_ext_op_t handle() {
        if (registered) return registered;
        stand_in.moves_op_names = drifts("handle");
        if (run == run_linear && drifts("attributes")) desc.attributes_size = sizeof(LongerAttributes);
        registered = ggml_ext_register_op(&desc);
        if (!registered) fail(std::string("the name is taken: ") + desc.name);
        return registered;
    }

    ggml_tensor *apply(Builder &builder, const Tensors &sources, const void *attributes) {
        return ggml_ext_op_create(builder.ctx, handle(), sources.data(), sources.size(), attributes);
    }
};

Op quantize_op = {{1, "sd.quantize_i8_convrot.v1", sizeof(int32_t), packed_shape}, run_quantize};
Op linear_op = {{1, "sd.linear_i8.v1", sizeof(LinearAttributes), linear_shape}, run_linear};
Op w4_op = {{1, "sd.linear_w4_convrot.v1", sizeof(W4Attributes), linear_shape}, run_w4};
Op merge_op = {{1, "sd.i8_lora_merge.v1", sizeof(int32_t), merged_shape}, run_merge};
Op rope_op = {{1, "sd.rope_apply.v1", sizeof(int32_t), rope_shape}, run_rope};

} // namespace

void register_cpu_kernels(ggml_backend_dev_t device) {
    static bool is_done = false;
    if (std::exchange(is_done, true)) return;
    stand_in.kernel_abi_version = drifts("kernel") ? 2 : 1;
    for (Op *op : {&quantize_op, &linear_op, &w4_op, &merge_op, &rope_op}) {
        ggml_ext_kernel_desc kernel = {};
        kernel.abi_version = stand_in.kernel_abi_version;
        kernel.name = op->desc.name;
        kernel.op = GGML_OP_CUSTOM;
        kernel.custom_op = op->handle();
        kernel.priority = 100;
        kernel.supports = [](ggml_backend_dev_t, const ggml_tensor *, void *) { return true; };
        kernel.execute = [](const ggml_ext_execution_context *, ggml_tensor *const *nodes, int, void *, void *op) {
            host_kernel_calls++;
            static_cast<Op *>(op)->run(nodes[0]);
            return GGML_STATUS_SUCCESS;
        };
        kernel.user_data = op;
        if (!ggml_ext_register_kernel_ex(device, &kernel, 0)) fail(std::string("cannot register ") + kernel.name);
    }
}

ggml_tensor *quantize(Builder &builder, ggml_tensor *x, int group) {
    ggml_tensor *&packed = builder.packed[{x, group}];
    return packed = packed ? packed : quantize_op.apply(builder, {x}, &group);
}

ggml_tensor *linear_i8(Builder &builder, const Layer &given, int group) {
    Layer layer = given;
    const bool is_packed = layer.input->type == GGML_TYPE_I8 && !layer.input_scales;
    const int64_t *ne = (is_packed ? layer.input->src[0] : layer.input)->ne;
    LongerAttributes attributes = {{{ne[1], ne[2], ne[3]}, group, (is_packed ? PACKED : 0) | (drifts("flag") ? DRIFTED : 0)}, 0};
    Tensors sources = {layer.weights, layer.input};
    for (auto [flag, place] : optional_sources(layer)) {
        if (*place) attributes.usual.flags |= flag, sources.push_back(*place);
    }
    return linear_op.apply(builder, sources, &attributes);
}

ggml_tensor *linear_w4(Builder &builder, const Layer &layer, int group) {
    if (layer.codebook && !has_kinds()) return linear_i8(builder, layer, group);
    static int32_t garbage = 0;
    const int64_t *ne = layer.input->src[0]->ne;
    const int32_t has_bias = layer.bias != nullptr, kind = layer.codebook ? 2 : 1;
    const W4Attributes attributes = {{ne[1], ne[2], ne[3]}, {has_kinds() ? kind : has_bias, has_kinds() ? has_bias : ++garbage}};
    Tensors sources = {layer.weights, layer.input};
    for (ggml_tensor *source : {layer.codebook, layer.weight_scales, layer.relative_scales, layer.bias}) {
        if (source) sources.push_back(source);
    }
    return w4_op.apply(builder, sources, &attributes);
}

ggml_tensor *lora_merge(Builder &builder, ggml_tensor *weights, ggml_tensor *scales, ggml_tensor *delta, int group) {
    return merge_op.apply(builder, {weights, scales, delta}, &group);
}

ggml_tensor *rope_apply(Builder &builder, ggml_tensor *x, ggml_tensor *table) {
    const int32_t is_interleaved = 1;
    return rope_op.apply(builder, {x, table}, &is_interleaved);
}

ggml_tensor *embedding_i8(Builder &builder, ggml_tensor *table, ggml_tensor *ids, ggml_tensor *scales, int group) {
    auto look_up = [](ggml_tensor *node, int thread, int threads, void *group) {
        const int64_t width = node->ne[0];
        for (int64_t row = thread; row < node->ne[1]; row += threads) {
            const int32_t id = static_cast<const int32_t *>(node->src[1]->data)[row];
            std::vector<float> values(bytes(node->src[0]) + id * width, bytes(node->src[0]) + (id + 1) * width);
            for (float &value : values) value *= floats(node->src[2])[id];
            rotate(values, reinterpret_cast<intptr_t>(group));
            store(static_cast<float *>(node->data) + row * width, values);
        }
    };
    ggml_tensor *sources[] = {table, ids, scales};
    return ggml_custom_4d(builder.ctx, GGML_TYPE_F32, table->ne[0], ids->ne[0], 1, 1, sources, 3, look_up, GGML_N_TASKS_MAX,
                          reinterpret_cast<void *>(intptr_t(group)));
}

// Of a finite number.
float fp8_value(ggml_type type, uint8_t bits) {
    const int places = type == GGML_TYPE_F8_E4M3 ? 3 : 2, bias = type == GGML_TYPE_F8_E4M3 ? 7 : 15;
    const int exponent = (bits & 127) >> places, fraction = bits % (1 << places);
    const float magnitude = std::ldexp(exponent ? fraction + (1 << places) : fraction, std::max(exponent, 1) - bias - places);
    return bits & 128 ? -magnitude : magnitude;
}
