// The generation of commit 97d2990, whose ggml has the INT8 ops built in.
#include "sd.h"

const Generation GENERATION = {"", {}, {}};

ggml_tensor *int8_linear(Builder &builder, ggml_tensor *x, ggml_tensor *weights, ggml_tensor *scales, ggml_tensor *bias,
                         int group, float prescale) {
    ggml_context *ctx = builder.ctx;
    if (prescale != 1) {
        ggml_tensor *y = ggml_mul_mat_i8_tensorwise(ctx, weights, ggml_scale(ctx, x, prescale), scales, nullptr, group);
        y = ggml_scale(ctx, y, 1 / prescale);
        return bias ? ggml_add_inplace(ctx, y, bias) : y;
    }
    if (group) {
        ggml_tensor *&packed = builder.packed[{x, group}];
        x = packed = packed ? packed : ggml_quantize_i8_convrot(ctx, x, group);
    }
    return ggml_mul_mat_i8_tensorwise(ctx, weights, x, scales, bias, group);
}

ggml_tensor *weigh(Builder &builder, ggml_tensor *normed, ggml_tensor *weights) { return ggml_mul_inplace(builder.ctx, normed, weights); }

ggml_tensor *attention_values(Builder &builder, ggml_tensor *values, float factor) {
    ggml_context *ctx = builder.ctx;
    values = ggml_cont(ctx, ggml_permute(ctx, values, 0, 2, 1, 3));
    values = ggml_reshape_3d(ctx, values, values->ne[0], values->ne[1], values->ne[2]);
    return ggml_cast(ctx, ggml_scale(ctx, values, factor), GGML_TYPE_F16);
}

ggml_tensor *fused_rope(Builder &, ggml_tensor *, ggml_tensor *) { return nullptr; }

namespace {

// Asks about every node, and then gives the backend the whole graph. The real host turns to a scheduler at a refusal.
struct DirectRunner : Runner {
    ggml_backend_t backend;
    ggml_gallocr_ptr allocator;

    explicit DirectRunner(ggml_backend_t backend)
        : backend(backend), allocator(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend))) {}

    void run(ggml_cgraph *graph, const std::function<void()> &write_inputs) override {
        for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
            ggml_tensor *node = ggml_graph_node(graph, i);
            if (!ggml_backend_supports_op(backend, node)) std::printf("refused %s\n", ggml_op_desc(node));
        }
        if (!ggml_gallocr_alloc_graph(allocator.get(), graph)) fail("cannot allocate the graph");
        write_inputs();
        if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) fail("the graph failed");
    }
};

} // namespace

std::unique_ptr<Runner> new_runner(ggml_backend_t backend) { return std::make_unique<DirectRunner>(backend); }
