// Runs layers of experts whose weights are in host memory under ggml's scheduler, and changes or frees those weights at
// each moment that a host may. After each run it prints whether the result is exactly what the weights then gave.
//
// usage: prefetch SCENARIO [pinned]
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-cpp.h"

// A matrix is 5 MiB, which takes three chunks to prefetch.
constexpr int LAYERS = 4, WIDTH = 64, EXPERTS = 320, TOKENS = 32;
// The experts in use are the first, the last, and the two on either side of each MiB's end.
constexpr int PER_MIB = (1 << 20) / (WIDTH * WIDTH * sizeof(float));
static int expert_of(int token) { return token == 0 ? 0 : token == 1 ? EXPERTS - 1 : token / 2 % 4 * PER_MIB + PER_MIB - token % 2; }

static ggml_context_ptr new_context() { return ggml_context_ptr(ggml_init({64 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true})); }

struct Model {
    ggml_context_ptr weights_context = new_context(), context;
    ggml_backend_buffer_ptr buffer;
    ggml_tensor *weights[LAYERS], *x, *ids, *y;
    ggml_cgraph *graph;
    int versions[LAYERS] = {};

    void build() {
        context = new_context();
        y = x = ggml_new_tensor_3d(context.get(), GGML_TYPE_F32, WIDTH, 1, TOKENS);
        ids = ggml_new_tensor_2d(context.get(), GGML_TYPE_I32, 1, TOKENS);
        ggml_set_input(x), ggml_set_input(ids);
        for (ggml_tensor *experts : weights) y = ggml_mul_mat_id(context.get(), experts, y, ids);
        ggml_set_output(y);
        ggml_build_forward_expand(graph = ggml_new_graph(context.get()), y);
    }

    explicit Model(ggml_backend_buffer_type_t type) {
        for (int layer = 0; layer < LAYERS; layer++) {
            weights[layer] = ggml_format_name(ggml_new_tensor_3d(weights_context.get(), GGML_TYPE_F32, WIDTH, WIDTH, EXPERTS), "experts.%d", layer);
        }
        build();
        buffer.reset(ggml_backend_alloc_ctx_tensors_from_buft(weights_context.get(), type));
        ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        ggml_backend_buffer_clear(buffer.get(), 0);
        change();
    }

    // Each expert in use is a multiple of the identity, by a small odd number, so every product is exact.
    float factor(int layer, int expert) const { return 1 + 2 * ((expert + layer + versions[layer]) % 3); }

    void change() {
        for (int layer = 0; layer < LAYERS; layer++) change(layer);
    }

    void change(int layer) {
        versions[layer]++;
        for (int token = 0; token < TOKENS; token++) {
            float *matrix = static_cast<float *>(weights[layer]->data) + expert_of(token) * WIDTH * WIDTH;
            for (int row = 0; row < WIDTH; row++) matrix[row * WIDTH + row] = factor(layer, expert_of(token));
        }
    }

    const char *run(ggml_backend_sched_t scheduler) {
        if (!y->data && !ggml_backend_sched_alloc_graph(scheduler, graph)) return "failed";
        std::vector<float> values(WIDTH * TOKENS, 1);
        std::vector<int32_t> experts;
        for (int token = 0; token < TOKENS; token++) experts.push_back(expert_of(token));
        ggml_backend_tensor_set(x, values.data(), 0, ggml_nbytes(x));
        ggml_backend_tensor_set(ids, experts.data(), 0, ggml_nbytes(ids));
        if (ggml_backend_sched_graph_compute(scheduler, graph) != GGML_STATUS_SUCCESS) return "failed";
        ggml_backend_tensor_get(y, values.data(), 0, ggml_nbytes(y));
        for (int index = 0; index < WIDTH * TOKENS; index++) {
            float expected = 1;
            for (int layer = 0; layer < LAYERS; layer++) expected *= factor(layer, expert_of(index / WIDTH));
            if (values[index] != expected) return "wrong";
        }
        return "right";
    }
};

// Uploads runs of experts, as llama.cpp does with those in use. They cover `*percent` of the matrix.
static bool copy_runs(ggml_backend_t backend, const ggml_tensor *from, ggml_tensor *to, ggml_cgraph *, void *percent) {
    const int reach = PER_MIB / 2 * *static_cast<int *>(percent) / 100;
    for (int middle = 0; middle <= EXPERTS; middle += PER_MIB) {
        const size_t start = std::max(middle - reach, 0) * from->nb[2], end = std::min(middle + reach, EXPERTS) * from->nb[2];
        ggml_backend_tensor_set_async(backend, to, static_cast<const char *>(from->data) + start, start, end - start);
    }
    return true;
}

int main(int count, char **words) {
    const std::string scenario = words[1];
    ggml_backend_load_all();
    ggml_backend_dev_t device = ggml_backend_dev_by_name("GYRE0");
    ggml_backend_ptr gpu(ggml_backend_dev_init(device, nullptr)), cpu(ggml_backend_init_by_name("CPU", nullptr));
    ggml_backend_t backends[] = {gpu.get(), cpu.get()};
    ggml_backend_sched_ptr owned(ggml_backend_sched_new(backends, nullptr, 2, GGML_DEFAULT_GRAPH_SIZE, false, true));
    ggml_backend_sched_t scheduler = owned.get();
    ggml_backend_buffer_type_t type = count > 2 ? ggml_backend_dev_host_buffer_type(device) : ggml_backend_cpu_buffer_type();
    int percent = scenario == "sparse" ? 25 : 75;
    if (scenario != "whole") ggml_backend_sched_set_copy_callback(scheduler, copy_runs, &percent);
    auto model = std::make_unique<Model>(type);
    std::puts(model->run(scheduler));

    if (scenario == "abort") {
        // The third split does not start, when the weights of that one and the next have been asked for or prefetched.
        static int calls = 0;
        const auto set = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), "ggml_backend_set_abort_callback");
        reinterpret_cast<ggml_backend_set_abort_callback_t>(set)(gpu.get(), [](void *) { return ++calls == 3; }, nullptr);
        std::puts(model->run(scheduler));
    }
    if (scenario == "callback") {
        const auto change_next = [](ggml_tensor *node, bool asks, void *data) {
            Model &model = *static_cast<Model *>(data);
            if (!asks && node == ggml_graph_node(model.graph, 1)) model.change(2);
            return true;
        };
        ggml_backend_sched_set_eval_callback(scheduler, change_next, model.get());
    }
    if (scenario == "rewrite") {
        // As a host might that reads its experts from a file when they are needed.
        const auto rewrite = [](ggml_backend_t, const ggml_tensor *from, ggml_tensor *, ggml_cgraph *, void *data) {
            Model &model = **static_cast<std::unique_ptr<Model> *>(data);
            model.change(std::find(model.weights, model.weights + LAYERS, from) - model.weights);
            return false;
        };
        ggml_backend_sched_set_copy_callback(scheduler, rewrite, &model);
    }
    if (scenario == "read-only") {
        const uintptr_t start = reinterpret_cast<uintptr_t>(ggml_backend_buffer_get_base(model->buffer.get())), page = getpagesize();
        const uintptr_t end = (start + ggml_backend_buffer_get_size(model->buffer.get())) / page * page, first = (start + page - 1) / page * page;
        mprotect(reinterpret_cast<void *>(first), end - first, PROT_READ);
        // The scheduler shows a graph's splits only when it allocates the graph.
        ggml_backend_sched_reset(scheduler);
        model->build();
        std::puts(model->run(scheduler));
        mprotect(reinterpret_cast<void *>(first), end - first, PROT_READ | PROT_WRITE);
        return 0;
    }
    if (scenario == "faults") {
        void *simulator = dlopen((std::string(std::getenv("GYRE_GPU_LIBRARIES")) + "/core.so").c_str(), RTLD_NOW);
        const auto fail_call = reinterpret_cast<bool (*)(long)>(dlsym(simulator, "sim_fail_call"));
        for (long calls = 0;; calls++) {
            model->change();
            fail_call(calls);
            const std::string outcome = model->run(scheduler);
            if (fail_call(-1)) break;
            std::puts(outcome.c_str());
            if (outcome == "right") continue;
            // A buffer that a transfer has failed to reach stays unusable.
            owned.reset(scheduler = ggml_backend_sched_new(backends, nullptr, 2, GGML_DEFAULT_GRAPH_SIZE, false, true));
            ggml_backend_sched_set_copy_callback(scheduler, copy_runs, &percent);
            model = std::make_unique<Model>(type);
            for (int attempt = 0; attempt < 2; attempt++) model->run(scheduler);
        }
    }

    model->change();
    std::puts(model->run(scheduler));
    if (scenario == "callback") ggml_backend_sched_set_eval_callback(scheduler, nullptr, nullptr);
    // The new model is likely to have the old one's addresses.
    ggml_backend_sched_reset(scheduler);
    model.reset();
    model = std::make_unique<Model>(type);
    std::puts(model->run(scheduler));
}
