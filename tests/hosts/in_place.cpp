// Runs ops in place under ggml's scheduler, as llama.cpp does, and compares them with the host's CPU backend alone.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "ggml-cpp.h"

static const char USAGE[] = R"(usage: GGML_BACKEND_PATH=PLUGIN in_place DEVICE GRAPH
  lacking   an op that gyre lacks overwrites a result of the device
  state     such an op overwrites a tensor that lives on the device
  after     an op that gyre has overwrites the result of one that it lacks
  both      gyre lacks both ops
  input     an op that gyre has overwrites an input of the graph
  up        such an op comes after weights on the CPU, and before weights on the device
  up-lacking  the same with an op that gyre lacks
  down      the op has weights on the CPU, and overwrites a result of the device
  up-twice, down-twice  a second in-place op follows, and then a view
  part-up   the device writes a part of a result of the CPU, and then reads it whole
  layers    three layers alike, in each of which the op lies between weights on the CPU
  part      the CPU writes a part of a result of the device, which the device then reads whole
It prints the backend of the in-place op, and whether two runs gave the same values as on the CPU.)";

[[noreturn]] static void fail(const std::string &why) {
    std::fprintf(stderr, "in_place: %s\n", why.c_str());
    std::exit(1);
}

// Gives a node a parameter that ggml ignores and gyre does not know, so gyre lacks it whatever ops it gains.
static ggml_tensor *lacking(ggml_tensor *node) {
    node->op_params[15] = 1;
    return node;
}

struct Leaves {
    // Weights on the device, a weight on the CPU, and an input.
    ggml_tensor *x, *y, *on_cpu, *input;
};

// Returns the in-place op, and sets `end` to what the graph goes on with.
static ggml_tensor *overwrite(ggml_context *ctx, ggml_cgraph *nodes, const std::string &graph, const Leaves &leaves, ggml_tensor *&end) {
    const auto [x, y, on_cpu, input] = leaves;
    auto accumulate = [&, y = y](ggml_tensor *whole) {
        ggml_tensor *part = ggml_cont(ctx, ggml_view_2d(ctx, y, 5, 4, y->nb[1], 0));
        return lacking(ggml_acc_inplace(ctx, whole, part, whole->nb[1], whole->nb[2], whole->nb[3], whole->nb[1] + 8));
    };
    ggml_tensor *product = ggml_mul(ctx, x, y);
    if (graph == "lacking") return end = accumulate(product);
    if (graph == "state") return end = accumulate(x);
    if (graph == "after") return end = ggml_add_inplace(ctx, lacking(ggml_cumsum(ctx, product)), y);
    if (graph == "both") return end = accumulate(lacking(ggml_cumsum(ctx, product)));
    if (graph == "input") return end = ggml_add_inplace(ctx, input, product);
    if (graph == "up") return end = ggml_scale_inplace(ctx, ggml_mul(ctx, product, on_cpu), 3);
    if (graph == "up-lacking") return end = accumulate(ggml_mul(ctx, product, on_cpu));
    if (graph == "down") return end = ggml_add_inplace(ctx, product, on_cpu);
    auto rows = [&](ggml_tensor *whole) { return ggml_view_2d(ctx, whole, 12, 3, whole->nb[1], 2 * whole->nb[1]); };
    ggml_tensor *in_place = nullptr;
    if (graph == "up-twice" || graph == "down-twice") {
        const bool is_up = graph == "up-twice";
        in_place = is_up ? ggml_scale_inplace(ctx, ggml_mul(ctx, product, on_cpu), 3) : ggml_add_inplace(ctx, product, on_cpu);
        end = ggml_add(ctx, ggml_reshape_2d(ctx, ggml_relu_inplace(ctx, in_place), 12, 10), is_up ? y : on_cpu);
    } else if (graph == "part-up") {
        ggml_tensor *whole = ggml_mul(ctx, input, on_cpu);
        in_place = ggml_cpy(ctx, ggml_cont(ctx, rows(product)), rows(whole));
        ggml_build_forward_expand(nodes, whole);
        ggml_build_forward_expand(nodes, in_place);
        end = ggml_mul(ctx, whole, x);
    } else if (graph == "layers") {
        end = input;
        for (int layer = 0; layer < 3; layer++) {
            ggml_tensor *on_device = ggml_add(ctx, end, x);
            in_place = ggml_add_inplace(ctx, on_device, ggml_mul(ctx, on_device, on_cpu));
            end = ggml_add(ctx, ggml_reshape_2d(ctx, in_place, 12, 10), on_cpu);
        }
    } else if (graph == "part") {
        ggml_tensor *part = rows(product), *factor = ggml_cont(ctx, rows(ggml_mul(ctx, input, on_cpu)));
        in_place = ggml_cpy(ctx, factor, part);
        ggml_build_forward_expand(nodes, product);
        ggml_build_forward_expand(nodes, in_place);
        ggml_build_forward_expand(nodes, ggml_mul(ctx, input, on_cpu));
        end = ggml_mul(ctx, product, x);
    } else {
        fail(USAGE);
    }
    return in_place;
}

// The first of `backends` holds the weights, and the last is the CPU's.
static std::vector<float> run(std::vector<ggml_backend_t> backends, const std::string &name) {
    const ggml_init_params room{64 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true};
    const ggml_context_ptr for_device(ggml_init(room)), for_cpu(ggml_init(room)), nodes(ggml_init(room));
    ggml_context *ctx = nodes.get();
    ggml_tensor *x = ggml_new_tensor_2d(for_device.get(), GGML_TYPE_F32, 12, 10), *y = ggml_dup_tensor(for_device.get(), x);
    const Leaves leaves{x, y, ggml_dup_tensor(for_cpu.get(), x), ggml_dup_tensor(ctx, x)};
    ggml_set_input(leaves.input);
    const ggml_backend_buffer_ptr weights[] = {
        ggml_backend_buffer_ptr(ggml_backend_alloc_ctx_tensors(for_device.get(), backends.front())),
        ggml_backend_buffer_ptr(ggml_backend_alloc_ctx_tensors(for_cpu.get(), backends.back()))};
    for (const auto &buffer : weights) {
        if (!buffer) fail("cannot allocate the weights");
        ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    }
    std::vector<float> values(ggml_nelements(x)), results;
    auto fill = [&](ggml_tensor *leaf, int period) {
        // Small integers, so that every result is exact.
        for (size_t i = 0; i < values.size(); i++) values[i] = int(i % period) - 2;
        if (leaf->buffer) ggml_backend_tensor_set(leaf, values.data(), 0, ggml_nbytes(leaf));
    };
    fill(x, 7), fill(y, 5), fill(leaves.on_cpu, 9);

    ggml_cgraph *graph = ggml_new_graph(ctx);
    ggml_tensor *end, *in_place = overwrite(ctx, graph, name, leaves, end);
    // The scheduler puts a view where the memory is, and not where the in-place op ran.
    ggml_tensor *result = ggml_add(ctx, ggml_scale(ctx, ggml_reshape_2d(ctx, end, 12, 10), 2), y);
    ggml_set_output(result);
    ggml_build_forward_expand(graph, result);
    const ggml_backend_sched_ptr scheduler(
        ggml_backend_sched_new(backends.data(), nullptr, backends.size(), GGML_DEFAULT_GRAPH_SIZE, false, true));
    if (!ggml_backend_sched_alloc_graph(scheduler.get(), graph)) fail("cannot allocate the graph");
    for (int turn = 0; turn < 2; turn++) {
        fill(leaves.input, 11 + turn);
        if (ggml_backend_sched_graph_compute(scheduler.get(), graph) != GGML_STATUS_SUCCESS) fail("the graph failed");
        ggml_backend_tensor_get(result, values.data(), 0, ggml_nbytes(result));
        results.insert(results.end(), values.begin(), values.end());
    }
    if (backends.size() > 1) std::printf("on %s\n", ggml_backend_name(ggml_backend_sched_get_tensor_backend(scheduler.get(), in_place)));
    return results;
}

int main(int count, char **words) {
    if (count != 3) fail(USAGE);
    ggml_backend_load_all();
    const ggml_backend_ptr device(ggml_backend_init_by_name(words[1], nullptr)), cpu(ggml_backend_init_by_name("CPU", nullptr));
    if (!device || !cpu) fail(std::string("cannot open the CPU and ") + words[1]);
    const std::vector<float> found = run({device.get(), cpu.get()}, words[2]), expected = run({cpu.get()}, words[2]);
    std::printf("%s\n", found == expected ? "equal" : "different");
}
