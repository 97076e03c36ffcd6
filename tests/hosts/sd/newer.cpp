// How the generation with operator extensions writes and runs a graph.
//
// `--run=callback` gives its scheduler an evaluation callback, and `--run=direct` does without the scheduler. Either
// bypasses a backend's executor.
#include <algorithm>
#include <utility>

#include "ops.h"

ggml_tensor *int8_linear(Builder &builder, ggml_tensor *x, ggml_tensor *weights, ggml_tensor *scales, ggml_tensor *bias,
                         int group, float prescale) {
    ggml_context *ctx = builder.ctx;
    if (prescale != 1) x = ggml_scale(ctx, x, prescale);
    if (group) x = quantize(builder, x, group);
    ggml_tensor *y = linear_i8(builder, {weights, x, nullptr, scales, prescale == 1 ? bias : nullptr, nullptr, nullptr}, group);
    if (prescale == 1) return y;
    y = ggml_scale(ctx, y, 1 / prescale);
    return bias ? ggml_add_inplace(ctx, y, bias) : y;
}

ggml_tensor *weigh(Builder &builder, ggml_tensor *normed, ggml_tensor *weights) { return ggml_mul(builder.ctx, normed, weights); }

ggml_tensor *attention_values(Builder &builder, ggml_tensor *values, float factor) {
    ggml_context *ctx = builder.ctx;
    values = ggml_permute(ctx, ggml_scale(ctx, ggml_cont(ctx, values), factor), 0, 2, 1, 3);
    ggml_tensor *cast = ggml_cast(ctx, values, GGML_TYPE_F16);
    if (!ggml_backend_supports_op(builder.backend, cast)) cast = ggml_cast(ctx, ggml_cont(ctx, values), GGML_TYPE_F16);
    return ggml_reshape_3d(ctx, cast, cast->ne[0], cast->ne[1], cast->ne[2]);
}

ggml_tensor *fused_rope(Builder &builder, ggml_tensor *x, ggml_tensor *table) {
    ggml_tensor *node = rope_apply(builder, x, table);
    return ggml_backend_supports_op(builder.backend, node) ? node : nullptr;
}

namespace {

constexpr size_t MAX_TENSORS = 16384;

bool is_view(const ggml_tensor *node) {
    return node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE || node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE;
}

class ScheduledRunner : public Runner {
    ggml_backend_t backend;
    // The scheduler's last resort, unless `backend` is the CPU's itself.
    ggml_backend_ptr cpu;
    ggml_backend_sched_ptr scheduler;
    ggml_gallocr_ptr allocator;
    int measured_nodes = 0, steps = 0;

    ggml_backend_sched_ptr new_scheduler(ggml_cgraph *graph) const {
        ggml_backend_t backends[] = {backend, cpu.get()};
        ggml_backend_buffer_type_t pinned = ggml_backend_dev_host_buffer_type(ggml_backend_get_device(backend));
        ggml_backend_buffer_type_t types[] = {ggml_backend_get_default_buffer_type(backend), pinned ? pinned : ggml_backend_cpu_buffer_type()};
        return ggml_backend_sched_ptr(ggml_backend_sched_new(backends, types, cpu ? 2 : 1, ggml_graph_size(graph), false, false));
    }

    bool fits(const ggml_tensor *node) const {
        ggml_backend_buffer_type_t type = ggml_backend_get_default_buffer_type(backend);
        const size_t most = ggml_backend_buft_get_max_size(type);
        auto is_small = [&](const ggml_tensor *tensor) { return !tensor || ggml_backend_buft_get_alloc_size(type, tensor) <= most; };
        return is_small(node) && std::all_of(node->src, node->src + GGML_MAX_SRC, is_small);
    }

    // Offers each node once, in order. The scheduler places those that are refused.
    void pin(ggml_backend_sched_t to, ggml_cgraph *graph) const {
        for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
            ggml_tensor *node = ggml_graph_node(graph, i);
            if (is_view(node)) continue;
            if (!fits(node)) fail("the host would pin a node to its CPU");
            if (ggml_backend_supports_op(backend, node)) ggml_backend_sched_set_tensor_backend(to, node, backend);
        }
    }

    // Splits a copy of `graph` to learn its size. The copy's weights have an empty buffer, and their own addresses.
    // The first time, they count as not yet loaded, and have a placeholder.
    void measure(ggml_cgraph *graph) const {
        const size_t bytes = MAX_TENSORS * ggml_tensor_overhead() + ggml_graph_overhead_custom(ggml_graph_size(graph), false);
        ggml_context_ptr ctx(ggml_init({bytes, nullptr, true}));
        ggml_backend_buffer_ptr empty(ggml_backend_alloc_buffer(backend, 0));
        ggml_backend_buffer_set_usage(empty.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        std::map<ggml_tensor *, ggml_tensor *> copies = {{nullptr, nullptr}};
        const std::function<ggml_tensor *(ggml_tensor *)> copy_of = [&](ggml_tensor *tensor) {
            if (copies.count(tensor)) return copies[tensor];
            ggml_tensor *copy = copies[tensor] = ggml_dup_tensor(ctx.get(), tensor);
            *copy = *tensor;
            copy->view_src = copy_of(tensor->view_src);
            for (ggml_tensor *&source : copy->src) source = copy_of(source);
            if (copy->buffer) copy->buffer = empty.get();
            if (copy->buffer && !copy->view_src && !scheduler) copy->data = reinterpret_cast<void *>(ggml_backend_get_alignment(backend));
            return copy;
        };
        ggml_cgraph *copied = ggml_new_graph_custom(ctx.get(), ggml_graph_size(graph), false);
        for (int i = 0; i < ggml_graph_n_nodes(graph); i++) ggml_build_forward_expand(copied, copy_of(ggml_graph_node(graph, i)));
        const ggml_backend_sched_ptr measuring = new_scheduler(copied);
        pin(measuring.get(), copied);
        size_t sizes[2] = {};
        ggml_backend_sched_reserve_size(measuring.get(), copied, sizes);
    }

    ggml_status run_scheduled(ggml_cgraph *graph, const std::function<void()> &write_inputs) {
        if (!scheduler) scheduler = new_scheduler(graph);
        ggml_backend_sched_reset(scheduler.get());
        pin(scheduler.get(), graph);
        if (!ggml_backend_sched_alloc_graph(scheduler.get(), graph)) fail("cannot allocate the graph");
        for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
            ggml_tensor *node = ggml_graph_node(graph, i);
            if (!is_view(node) && ggml_backend_sched_get_tensor_backend(scheduler.get(), node) != backend) {
                std::printf("refused %s\n", ggml_op_desc(node));
            }
        }
        write_inputs();
        auto wants_nothing = [](ggml_tensor *, bool is_question, void *) { return !is_question; };
        if (options["run"] == "callback") ggml_backend_sched_set_eval_callback(scheduler.get(), wants_nothing, nullptr);
        return ggml_backend_sched_graph_compute(scheduler.get(), graph);
    }

    ggml_status run_directly(ggml_cgraph *graph, const std::function<void()> &write_inputs) {
        if (!allocator) allocator.reset(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend)));
        if (!ggml_gallocr_alloc_graph(allocator.get(), graph)) fail("cannot allocate the graph");
        write_inputs();
        return ggml_backend_graph_compute(backend, graph);
    }

  public:
    explicit ScheduledRunner(ggml_backend_t backend) : backend(backend) {
        ggml_backend_dev_t host = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
        if (ggml_backend_get_device(backend) != host) cpu = open_backend("CPU");
        ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend));
        if (cpu && ggml_backend_reg_get_proc_address(registry, "ggml_ext_cpu_parallel_v1")) fail("the host would take it for a CPU");
        register_cpu_kernels(host);
    }

    void run(ggml_cgraph *graph, const std::function<void()> &write_inputs) override {
        // The real host remembers a measurement by all of a graph's metadata, which changes once the weights are loaded.
        if (std::exchange(measured_nodes, ggml_graph_n_nodes(graph)) != ggml_graph_n_nodes(graph) || steps == 1) measure(graph);
        steps++;
        const stand_in_state before = stand_in;
        const int calls_before = host_kernel_calls;
        const ggml_status status = options["run"] == "direct" ? run_directly(graph, write_inputs) : run_scheduled(graph, write_inputs);
        if (status != GGML_STATUS_SUCCESS) fail("the graph failed");
        std::printf("step: %d whole splits, %d single nodes, %d host kernels\n", stand_in.whole_splits - before.whole_splits,
                    stand_in.single_nodes - before.single_nodes, host_kernel_calls - calls_before);
    }
};

} // namespace

std::unique_ptr<Runner> new_runner(ggml_backend_t backend) { return std::make_unique<ScheduledRunner>(backend); }
