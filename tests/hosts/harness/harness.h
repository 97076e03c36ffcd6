// A small ggml host. It reports what happened, one fact a line, and the tests verify it.
#pragma once

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "ggml-cpp.h"

using Arguments = std::vector<std::string>;

[[noreturn]] inline void fail(const std::string &why) {
    std::fprintf(stderr, "harness: %s\n", why.c_str());
    std::exit(1);
}

// Marks each line of the log with its level, and loads the plugin.
inline void load_backends() {
    auto log = [](ggml_log_level level, const char *text, void *) {
        static const char *const LEVELS[] = {"none", "debug", "info", "warn", "error", "continued"};
        std::fprintf(stderr, "[%s] %s", LEVELS[level], text);
    };
    ggml_log_set(log, nullptr);
    ggml_backend_load_all();
}

inline ggml_backend_ptr open_backend(const std::string &device) {
    ggml_backend_ptr backend(ggml_backend_init_by_name(device.c_str(), nullptr));
    if (!backend) fail("cannot open " + device);
    return backend;
}

// Room for a few tensors and graphs, whose data will be in a backend's buffers.
inline ggml_context_ptr new_context() {
    return ggml_context_ptr(ggml_init({64 * ggml_tensor_overhead() + 4 * ggml_graph_overhead(), nullptr, true}));
}

// Gives every tensor of `ctx` zeroed memory.
inline ggml_backend_buffer_ptr allocate(ggml_context *ctx, ggml_backend_t backend) {
    ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(ctx, backend));
    if (!buffer) fail("cannot allocate tensors");
    ggml_backend_buffer_clear(buffer.get(), 0);
    return buffer;
}

inline ggml_cgraph *graph_of(ggml_context *ctx, ggml_tensor *result) {
    ggml_cgraph *graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, result);
    return graph;
}

inline void set_abort_callback(ggml_backend_t backend, ggml_abort_callback callback, void *argument) {
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend));
    reinterpret_cast<ggml_backend_set_abort_callback_t>(
        ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_abort_callback"))(backend, callback, argument);
}

template <class Work>
double milliseconds(Work work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

inline std::vector<char> read_file(const std::string &path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) fail("cannot read " + path);
    return {std::istreambuf_iterator<char>(file), {}};
}

inline void store(const ggml_tensor *tensor, const std::string &path) {
    std::vector<char> bytes(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
    if (!std::ofstream(path, std::ios::binary).write(bytes.data(), bytes.size())) fail("cannot write " + path);
}

// The inputs, outputs, rows and group of a CASE, which main.cpp describes.
inline std::array<int64_t, 4> read_shape(const std::string &folder) {
    int64_t k, n, m, group;
    if (!(std::ifstream(folder + "/shape") >> k >> n >> m >> group)) fail("cannot read " + folder + "/shape");
    return {k, n, m, group};
}

// The commands, which main.cpp describes.
void linear(const Arguments &arguments);
void supports(const Arguments &arguments);
void failures(const Arguments &arguments);
void unmarked(const Arguments &arguments);
void transfers(const Arguments &arguments);
void background(const Arguments &arguments);
void repeats(const Arguments &arguments);
void aborts(const Arguments &arguments);
void endure(const Arguments &arguments);
void faults(const Arguments &arguments);
void planning(const Arguments &arguments);
void weights(const Arguments &arguments);
