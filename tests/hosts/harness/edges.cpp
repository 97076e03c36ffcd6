// What real hosts seldom do: odd nodes, requests that fail, and partial transfers.
#include <numeric>

#include "harness.h"

void supports(const Arguments &arguments) {
    ggml_backend_ptr backend = open_backend(arguments.at(0));
    ggml_context_ptr owner = new_context();
    ggml_context *ctx = owner.get();
    ggml_tensor *x = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 1024, 5);
    ggml_tensor *weights = ggml_new_tensor_2d(ctx, GGML_TYPE_I8, 1024, 8);
    ggml_tensor *scales = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 8);

    auto linear = [&](int group) { return ggml_mul_mat_i8_tensorwise(ctx, weights, x, scales, nullptr, group); };
    auto with_source = [](ggml_tensor *node, int index, ggml_tensor *source) {
        node->src[index] = source;
        return node;
    };
    auto with_parameter = [](ggml_tensor *node, int index, int value) {
        node->op_params[index] = value;
        return node;
    };
    auto blocks = [&](ggml_type type) { return ggml_mul_mat(ctx, ggml_new_tensor_2d(ctx, type, 1024, 8), x); };
    // Hosts ask about a node many times.
    auto ask = [&](const char *label, ggml_tensor *node) {
        ggml_backend_supports_op(backend.get(), node);
        std::printf("%s: %s\n", label, ggml_backend_supports_op(backend.get(), node) ? "accepted" : "refused");
    };

    ask("linear", linear(256));
    ask("linear with F32 sums", with_parameter(linear(256), 0, GGML_PREC_F32));
    ask("view of an unknown type", ggml_transpose(ctx, ggml_new_tensor_2d(ctx, GGML_TYPE_I64, 4, 4)));
    ggml_tensor *unloaded = ggml_dup_tensor(ctx, scales);
    unloaded->data = reinterpret_cast<void *>(1); // As stable-diffusion.cpp marks weights while it measures a graph.
    ask("a placeholder address", with_source(linear(256), 2, unloaded));
    ask("unknown source", with_source(linear(256), 4, scales));
    ask("unknown parameter", with_parameter(linear(256), 9, 1));
    ask("no weight scales", with_source(linear(256), 2, nullptr));
    ask("group 1024", linear(1024));
    ask("activations that must stay F32", with_parameter(blocks(GGML_TYPE_Q8_0), 3, GGML_PREC_F32));
    ask("block weights with a group", with_parameter(blocks(GGML_TYPE_Q8_0), 2, 256));
    ask("block weights with scales", with_source(blocks(GGML_TYPE_Q8_0), 2, scales));
    ask("unknown type", blocks(GGML_TYPE_Q8_K));
    ask("view offset by one byte", ggml_quantize_i8_convrot(ctx, ggml_view_2d(ctx, x, 1024, 4, x->nb[1], 1), 256));
    ask("unknown op", ggml_silu_back(ctx, x, x)); // Only training has it.
}

void failures(const Arguments &arguments) {
    ggml_backend_ptr backend = open_backend(arguments.at(0));
    ggml_context_ptr ctx = new_context();
    ggml_tensor *x = ggml_new_tensor_2d(ctx.get(), GGML_TYPE_F32, 64, 4);
    // The host's CPU backend lacks it too, so it cannot use host fallback.
    ggml_tensor *integers = ggml_new_tensor_2d(ctx.get(), GGML_TYPE_I32, 64, 4);
    ggml_cgraph *refused = graph_of(ctx.get(), ggml_set_name(ggml_mul_mat(ctx.get(), x, integers), "odd"));
    ggml_cgraph *good = graph_of(ctx.get(), ggml_quantize_i8_convrot(ctx.get(), x, 64));
    auto compute = [&](const char *label, ggml_cgraph *graph) {
        std::printf("%s: %d\n", label, ggml_backend_graph_compute(backend.get(), graph));
    };

    compute("tensors without memory", good);
    ggml_backend_buffer_ptr memory = allocate(ctx.get(), backend.get());
    compute("a refused node", refused);
    ggml_backend_buffer_ptr huge(ggml_backend_alloc_buffer(backend.get(), size_t(1) << 60));
    std::printf("an exabyte: %s\n", huge ? "allocated" : "null");
    compute("a good graph afterwards", good);
    // A scheduler asks this of a node that already has memory, and aborts if no backend can reach it.
    ggml_backend_supports_op(backend.get(), ggml_graph_node(refused, -1));
}

void unmarked(const Arguments &arguments) {
    ggml_backend_ptr backend = open_backend(arguments.at(0));
    ggml_context_ptr ctx = new_context();
    ggml_tensor *x = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, 1);
    ggml_tensor *choices[] = {ggml_scale(ctx.get(), x, 2), ggml_scale(ctx.get(), x, 3)};
    ggml_cgraph *graph = ggml_new_graph(ctx.get());
    ggml_build_forward_select(graph, choices, 2, 1);
    ggml_backend_buffer_ptr memory = allocate(ctx.get(), backend.get());

    float value = 5;
    ggml_backend_tensor_set(x, &value, 0, sizeof value);
    if (ggml_backend_graph_compute(backend.get(), graph) != GGML_STATUS_SUCCESS) fail("the graph failed");
    for (ggml_tensor *choice : choices) {
        ggml_backend_tensor_get(choice, &value, 0, sizeof value);
        std::printf("%g\n", value);
    }
}

void transfers(const Arguments &arguments) {
    ggml_backend_ptr backend = open_backend(arguments.at(0));
    ggml_context_ptr ctx = new_context();
    ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I8, 1); // Keeps the next tensor off the buffer's start.
    ggml_tensor *whole = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I8, 12);
    ggml_tensor *view = ggml_view_1d(ctx.get(), whole, 6, 5);
    ggml_backend_buffer_ptr memory = allocate(ctx.get(), backend.get());

    std::vector<int8_t> bytes(12);
    std::iota(bytes.begin(), bytes.end(), 1);
    ggml_backend_buffer_clear(memory.get(), 9);
    ggml_backend_tensor_set(whole, bytes.data(), 1, 3);
    ggml_backend_tensor_memset(view, 7, 1, 2);
    ggml_backend_tensor_set(view, bytes.data(), 4, 2);
    ggml_backend_tensor_get(whole, bytes.data(), 0, 5);
    ggml_backend_tensor_get(whole, bytes.data() + 5, 5, 7);
    for (int8_t byte : bytes) std::printf("%d ", byte);
}
