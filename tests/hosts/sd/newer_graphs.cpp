// The graphs and commands that only the newer generation has.
#include <algorithm>
#include <cmath>

#include "model.h"
#include "ops.h"

namespace {

// An op that changes no bit. A device hears of an extension op only through an ordinary node that reads it.
ggml_tensor *read_on(Model &model, ggml_tensor *y) { return ggml_cont(model.builder.ctx, y); }

// Every form of the two INT8 ops, with rows along all three axes.
Tensors int8_forms(Model &model, const Arguments &) {
    Builder &builder = model.builder;
    Tensors outputs;
    auto add = [&](ggml_tensor *input, int group, ggml_tensor *input_scales = nullptr) {
        ggml_tensor *weights = model.quants(input->ne[0], 7), *scales = model.scales(input->ne[0], 7), *bias = model.noise(7, 1);
        for (int has = 0; has < 4; has++) {
            const Layer layer = {weights, input, input_scales, has & 1 ? scales : nullptr, has & 2 ? bias : nullptr, nullptr, nullptr};
            outputs.push_back(read_on(model, linear_i8(builder, layer, group)));
        }
    };
    auto batched = [&](ggml_tensor *rows) { return ggml_reshape_4d(builder.ctx, rows, rows->ne[0], 3, 2, 3); };
    for (auto [width, group] : {std::pair{37, 0}, {37, 1}, {256, 1}, {12, 4}, {48, 16}, {192, 64}, {512, 256}}) {
        ggml_tensor *x = batched(model.noise(width, 18));
        add(x, group);
        if (group) add(quantize(builder, x, group), group);
    }
    for (int width : {37, 64}) {
        ggml_tensor *rows = batched(model.quants(width, 18));
        add(rows, 0, model.scales(width, 18));
    }
    return outputs;
}

// Two layers with a bias each. The first one's result is overwritten in place.
Tensors two_layers(Model &model, const Arguments &) {
    ggml_context *ctx = model.builder.ctx;
    ggml_tensor *y = model.linear(ggml_neg(ctx, model.noise(64, 5)), 48, 64, 1, true);
    return {read_on(model, model.linear(ggml_add_inplace(ctx, y, model.noise(48, 1)), 9, 16, 1, true))};
}

// Layers in one of the four-bit forms, with and without a bias, for one row and for many. The last has a gate and a
// residual. The levels of `whole` need no rounding, and its scales are powers of two.
Tensors four_bits(Model &model, const Arguments &form) {
    Builder &builder = model.builder;
    const bool is_whole = form.at(0) == "whole";
    auto linear = [&](ggml_tensor *x, bool has_bias) {
        Layer layer = {model.quants(32, 64), quantize(builder, x, 64), nullptr, nullptr, has_bias ? model.noise(64, 1) : nullptr, nullptr, nullptr};
        layer.weight_scales = is_whole ? model.weight(GGML_TYPE_F32, 64, 1, [](int64_t at) { return 1.0f / (64 << at % 3); }) : model.scales(64, 64);
        if (form.at(0) != "w4a4") {
            layer.codebook = is_whole ? model.weight(GGML_TYPE_F32, 16, 1, [](int64_t at) { return 8 * (at * 7 % 16) - 56; }) : model.noise(16, 1, 90);
            layer.relative_scales = model.weight(GGML_TYPE_F8_E4M3, 4, 64, [](int64_t at) { return 56 + at % 7; });
        }
        return linear_w4(builder, layer, 64);
    };
    Tensors outputs;
    for (int rows : {1, 37}) {
        ggml_tensor *x = ggml_neg(builder.ctx, model.noise(64, rows));
        ggml_tensor *y = linear(ggml_neg(builder.ctx, linear(x, false)), true);
        outputs.push_back(ggml_add(builder.ctx, ggml_mul(builder.ctx, y, model.noise(64, 1)), x));
    }
    return outputs;
}

Tensors embedding(Model &model, const Arguments &) {
    ggml_tensor *table = model.quants(64, 50), *scales = model.scales(64, 50);
    ggml_tensor *ids = model.weight(GGML_TYPE_I32, 6, 1, [](int64_t at) { return at * 17 % 50; });
    ggml_tensor *rows = embedding_i8(model.builder, table, ids, scales, 16);
    return {read_on(model, model.linear(ggml_add_inplace(model.builder.ctx, rows, model.noise(64, 1)), 9, 16))};
}

// A layer whose result has memory already, as a segment's has, and lies over its input.
Tensors overlapping(Model &model, const Arguments &) {
    ggml_context *ctx = model.builder.ctx;
    ggml_tensor *room = model.noise(64, 8), *x = ggml_cpy(ctx, model.noise(64, 8), room);
    ggml_tensor *y = model.linear(x, 48, 0);
    model.bind(y, room);
    return {read_on(model, y)};
}

// Two layers with FP8 weights and one scale each. Their float model has the same weights in F32.
Tensors fp8_layers(Model &model, const Arguments &) {
    ggml_context *ctx = model.builder.ctx;
    ggml_tensor *x = model.noise(256, 21);
    for (ggml_type type : {GGML_TYPE_F8_E4M3, GGML_TYPE_F8_E5M2}) {
        auto value = [&](int64_t at) {
            const int bits = int(40 + 39 * model.uniform()) | (at % 3 == 0) << 7;
            return model.is_quantized ? bits : fp8_value(type, bits);
        };
        ggml_tensor *weights = model.weight(model.is_quantized ? type : GGML_TYPE_F32, 256, 256, value);
        if (!ggml_backend_supports_op(model.backend.get(), ggml_mul_mat(ctx, weights, x))) weights = ggml_cast(ctx, weights, GGML_TYPE_BF16);
        ggml_tensor *y = ggml_mul_mat(ctx, weights, x);
        x = ggml_mul(ctx, y, model.noise(1, 1, 0.01f, 0.1f));
    }
    return {x};
}

// The SiTU gate over two tensors and over the halves of one, or else written out.
Tensors situ(Model &model, const Arguments &) {
    ggml_context *ctx = model.builder.ctx;
    ggml_tensor *both = model.noise(80, 6, 40);
    auto half = [&](int index) { return ggml_cont(ctx, ggml_view_2d(ctx, both, 40, 6, both->nb[1], index * 40 * sizeof(float))); };
    ggml_tensor *up = half(0), *gate = half(1);
    if (model.is_quantized) return {ggml_glu_split(ctx, gate, up, GGML_GLU_OP_SITU), ggml_glu(ctx, both, GGML_GLU_OP_SITU, true)};
    auto bounded = [&](ggml_tensor *x, float bound) { return ggml_scale(ctx, ggml_tanh(ctx, ggml_scale(ctx, x, 1 / bound)), bound); };
    ggml_tensor *result = ggml_mul(ctx, ggml_mul(ctx, bounded(gate, 4), ggml_sigmoid(ctx, gate)), bounded(up, 25));
    return {result, result};
}

// The host writes this node only if the graph's first device takes it, which may be another backend's.
Tensors rope(Model &model, const Arguments &) {
    ggml_context *ctx = model.builder.ctx;
    ggml_tensor *x = ggml_reshape_3d(ctx, model.noise(8, 15), 8, 3, 5), *table = ggml_reshape_4d(ctx, model.noise(16, 5), 2, 2, 4, 5);
    return {ggml_neg(ctx, rope_apply(model.builder, x, table))};
}

// Runs steps that each read a new input through five views, which show three different ranges of it.
void views(const Arguments &arguments) {
    Model model(arguments.at(0), true);
    for (int step = 0; step < 3; step++) {
        model.redraw_inputs();
        print_bits(read(model.step([](Model &model) {
            ggml_context *ctx = model.builder.ctx;
            ggml_tensor *input = model.input(300, 200), *factors = model.noise(300, 1);
            Tensors outputs;
            for (auto [first, rows] : {std::pair{0, 100}, {0, 200}, {100, 100}, {0, 200}, {0, 100}}) {
                outputs.push_back(ggml_mul(ctx, ggml_view_2d(ctx, input, 300, rows, input->nb[1], first * input->nb[1]), factors));
            }
            return outputs;
        })));
    }
}

// Copies a part of the merge's result over `target`, as words if it is made of them.
ggml_tensor *write_back(ggml_context *ctx, ggml_tensor *merged, size_t offset, ggml_tensor *target) {
    const size_t bytes = ggml_nbytes(target), word = bytes % 4 ? 1 : 4;
    auto retyped = [&](ggml_tensor *whole, size_t start) {
        ggml_tensor *view = ggml_view_1d(ctx, whole, bytes / ggml_element_size(whole), start);
        view->type = word == 4 ? GGML_TYPE_I32 : GGML_TYPE_I8;
        view->ne[0] = bytes / word;
        view->nb[0] = word;
        view->nb[1] = view->nb[2] = view->nb[3] = bytes;
        return view;
    };
    return ggml_cpy(ctx, retyped(merged, offset), target->type == GGML_TYPE_I32 ? target : retyped(target, 0));
}

// Runs two layers, merges a LoRA into the weights of both, and runs them again.
void merge(const Arguments &arguments) {
    Model model(arguments.at(0), true);
    auto write = [](Model &model, bool merges) {
        Builder &builder = model.builder;
        Tensors copies;
        ggml_tensor *x = model.noise(256, 21);
        // The second matrix has an odd number of bytes.
        for (auto [outputs, group] : {std::pair{37, 256}, {5, 0}}) {
            const int64_t width = x->ne[0];
            ggml_tensor *weights = model.quants(width, outputs), *scales = model.scales(width, outputs);
            ggml_tensor *down = model.noise(1, width, 0.1f), *up = model.noise(1, outputs);
            x = ggml_neg(builder.ctx, int8_linear(builder, x, weights, scales, nullptr, group, 1));
            ggml_tensor *delta = ggml_cont(builder.ctx, ggml_transpose(builder.ctx, ggml_mul_mat(builder.ctx, up, down)));
            ggml_tensor *merged = lora_merge(builder, weights, scales, delta, group);
            ggml_tensor *status = ggml_new_tensor_1d(builder.ctx, GGML_TYPE_I32, 1);
            ggml_set_output(status);
            copies.push_back(write_back(builder.ctx, merged, 0, status));
            copies.push_back(write_back(builder.ctx, merged, 4, scales));
            copies.push_back(write_back(builder.ctx, merged, 4 + ggml_nbytes(scales), weights));
        }
        return merges ? copies : Tensors{x};
    };
    for (bool merges : {false, false, false, true, false, false}) {
        const Tensors outputs = model.step([&](Model &model) { return write(model, merges); });
        print_bits(read({outputs[0]}));
    }
}

// `arguments` are a form, a device and cases, as for the `linear` command of the harness.
void linear_cases(const Arguments &arguments) {
    for (const std::string &folder : Arguments(arguments.begin() + 2, arguments.end())) {
        Model model(arguments.at(1), true);
        const auto [k, n, m, group] = read_shape(folder);
        auto from_file = [&](const char *name, ggml_type type, int64_t width, int64_t rows) {
            return model.weight(type, width, rows, read_file(folder + "/" + name));
        };
        const Tensors outputs = model.step([&, k = k, n = n, m = m, group = group](Model &model) {
            Layer layer = {from_file("weight", GGML_TYPE_I8, k, n), from_file("x", GGML_TYPE_F32, k, m), nullptr,
                           from_file("weight_scale", GGML_TYPE_F32, n, 1), nullptr, nullptr, nullptr};
            if (std::ifstream(folder + "/bias")) layer.bias = from_file("bias", GGML_TYPE_F32, n, 1);
            if (arguments.at(0) == "packed") layer.input = quantize(model.builder, layer.input, group);
            return Tensors{read_on(model, linear_i8(model.builder, layer, group)), layer.input};
        });
        store(outputs[0], folder + "/y");
        store(outputs[1], folder + "/packed");
    }
}

// What `--flash-attn auto` does with a device that the host does not know: it times attention written out and as one
// node, in graphs where every tensor has memory of its own, and takes the node if that agrees and is 5% faster.
void flash_probe(const Arguments &arguments) {
    const ggml_backend_ptr backend = open_backend(arguments.at(0));
    constexpr int HEADS = 4, RUNS = 5;
    double totals[2] = {}, worst = 0;
    for (auto [tokens, head] : {std::pair{512, 64}, {1024, 128}}) {
        Results results;
        for (bool is_flash : {false, true}) {
            const ggml_context_ptr context = new_context();
            ggml_context *ctx = context.get();
            Tensors inputs;
            auto input = [&, tokens = tokens, head = head](int a, int b, int c) {
                return ggml_permute(ctx, inputs.emplace_back(ggml_new_tensor_3d(ctx, GGML_TYPE_F32, head, HEADS, tokens)), a, b, c, 3);
            };
            ggml_tensor *q = ggml_cont(ctx, input(0, 2, 1)), *k = ggml_cont(ctx, input(0, 2, 1)), *y;
            if (is_flash) {
                y = ggml_flash_attn_ext(ctx, q, ggml_cast(ctx, k, GGML_TYPE_F16), ggml_cast(ctx, input(0, 2, 1), GGML_TYPE_F16), nullptr,
                                        1 / std::sqrt(head), 0, 0);
                y->op_params[3] = GGML_PREC_F32;
            } else {
                y = ggml_mul_mat(ctx, k, q);
                y->op_params[0] = GGML_PREC_F32;
                y = ggml_soft_max_inplace(ctx, ggml_scale_inplace(ctx, y, 1 / std::sqrt(head)));
                y = ggml_cont(ctx, ggml_permute(ctx, ggml_mul_mat(ctx, ggml_cont(ctx, input(1, 2, 0)), y), 0, 2, 1, 3));
            }
            ggml_cgraph *graph = graph_of(ctx, y);
            for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
                if (!ggml_backend_supports_op(backend.get(), ggml_graph_node(graph, i))) fail("a refusal turns flash attention off");
            }
            const ggml_backend_buffer_ptr memory = allocate(ctx, backend.get());
            std::mt19937 generator;
            for (ggml_tensor *tensor : inputs) {
                std::vector<float> values(ggml_nelements(tensor));
                for (float &value : values) value = generator() / 4294967296.0f - 0.5f;
                ggml_backend_tensor_set(tensor, values.data(), 0, ggml_nbytes(tensor));
            }
            std::vector<double> times;
            for (int run = -1; run < RUNS; run++) {
                const double time = milliseconds([&] { ggml_backend_graph_compute(backend.get(), graph); });
                if (run >= 0) times.push_back(time);
            }
            std::sort(times.begin(), times.end());
            totals[is_flash] += times[RUNS / 2];
            results.push_back(read({y})[0]);
        }
        const float *plain = reinterpret_cast<const float *>(results[0].data()), *flash = reinterpret_cast<const float *>(results[1].data());
        for (size_t i = 0; i < results[0].size() / sizeof(float); i++) worst = std::max<double>(worst, std::abs(plain[i] - flash[i]));
    }
    std::printf("milliseconds written out %.3f, flash %.3f\nlargest difference %g\n", totals[0], totals[1], worst);
}

} // namespace

const Generation GENERATION = {
    R"(  forms                      every form of the INT8 ops
  layers                     two INT8 layers
  four_bits w4a4|w4a8|whole  four-bit layers
  embedding                  rows of an INT8 table before an INT8 layer
  overlapping                a layer whose result lies over its input
  fp8                        layers with FP8 weights
  situ                       the SiTU gate
  rope                       RoPE as one node
Further commands:
  merge DEVICE               print the hashes of three steps, of a LoRA merge's status, and of two more steps
  views DEVICE               print the hashes of three steps that read a changing input through several views
  linear f32|packed DEVICE CASE...
                             run the cases of the harness's command of that name
  probe DEVICE               time the graphs by which --flash-attn auto decides
newer.cpp describes the option --run, and ops.h the options --drift and --four-bits.)",
    {{"forms", int8_forms}, {"layers", two_layers}, {"four_bits", four_bits}, {"embedding", embedding}, {"overlapping", overlapping},
     {"fp8", fp8_layers}, {"situ", situ}, {"rope", rope}},
    {{"merge", merge}, {"views", views}, {"linear", linear_cases}, {"probe", flash_probe}},
};
