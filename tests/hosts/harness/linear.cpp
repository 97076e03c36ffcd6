// Runs ConvRot linears that are given as files.
#include "harness.h"

namespace {

void load(ggml_tensor *tensor, const std::string &path) {
    const std::vector<char> bytes = read_file(path);
    ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
}

// Without a `packer`, `backend` runs the whole graph and no scheduler is used.
void run_case(const std::string &folder, bool packs, ggml_backend_t packer, ggml_backend_t backend) {
    const auto [k, n, m, group] = read_shape(folder);

    ggml_context_ptr model = new_context();
    ggml_tensor *weights = ggml_new_tensor_2d(model.get(), GGML_TYPE_I8, k, n);
    ggml_tensor *scales = ggml_new_tensor_1d(model.get(), GGML_TYPE_F32, n);
    ggml_tensor *bias = std::ifstream(folder + "/bias") ? ggml_new_tensor_1d(model.get(), GGML_TYPE_F32, n) : nullptr;
    ggml_backend_buffer_ptr model_memory = allocate(model.get(), backend);
    ggml_backend_buffer_set_usage(model_memory.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

    ggml_context_ptr ctx = new_context();
    ggml_tensor *x = ggml_new_tensor_2d(ctx.get(), GGML_TYPE_F32, k, m);
    ggml_tensor *packed = packs ? ggml_quantize_i8_convrot(ctx.get(), x, group) : nullptr;
    ggml_tensor *y = ggml_mul_mat_i8_tensorwise(ctx.get(), weights, packs ? packed : x, scales, bias, group);
    ggml_cgraph *graph = graph_of(ctx.get(), y);

    ggml_backend_ptr last_resort = packer ? open_backend("CPU") : nullptr;
    ggml_backend_sched_ptr scheduler;
    ggml_backend_buffer_ptr memory;
    if (packer) {
        ggml_backend_t backends[] = {backend, packer, last_resort.get()};
        scheduler.reset(ggml_backend_sched_new(backends, nullptr, 3, GGML_DEFAULT_GRAPH_SIZE, false, false));
        ggml_set_input(x);
        ggml_set_output(x);
        ggml_set_output(packed);
        ggml_backend_sched_set_tensor_backend(scheduler.get(), packed, packer);
        if (!ggml_backend_sched_alloc_graph(scheduler.get(), graph)) fail("cannot allocate the graph");
    } else {
        memory = allocate(ctx.get(), backend);
    }
    auto compute = [&] {
        const ggml_status status = packer ? ggml_backend_sched_graph_compute(scheduler.get(), graph)
                                          : ggml_backend_graph_compute(backend, graph);
        if (status != GGML_STATUS_SUCCESS) fail(folder + ": " + ggml_status_to_string(status));
    };

    // The first run has zeros for weights, so a device that remembers weights by their address is caught.
    load(x, folder + "/x");
    compute();
    load(weights, folder + "/weight");
    load(scales, folder + "/weight_scale");
    if (bias) load(bias, folder + "/bias");
    compute();

    store(y, folder + "/y");
    if (packs) store(packed, folder + "/packed");
    std::printf("%s multiplied the result of %s\n",
                ggml_backend_name(packer ? ggml_backend_sched_get_tensor_backend(scheduler.get(), y) : backend),
                ggml_op_name(y->src[1]->op));
}

} // namespace

void linear(const Arguments &arguments) {
    const std::string &form = arguments.at(0);
    ggml_backend_ptr packer = form == "f32" || form == "packed" ? nullptr : open_backend(form);
    ggml_backend_ptr backend = open_backend(arguments.at(1));
    for (size_t i = 2; i < arguments.size(); i++) {
        run_case(arguments[i], form != "f32", packer.get(), backend.get());
    }
}
