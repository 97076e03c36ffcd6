// Linked into a program of llama.cpp, this prints each node that ggml's scheduler keeps from the first backend of a graph.
// Its two functions take the place of ggml's own, which they call. With REFUSED_OP set to an op's name, every device
// but ggml's CPU seems to refuse that op.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>
#include <string>

#include "ggml-backend.h"
#include "log.h"

#define ORIGINAL(function) reinterpret_cast<decltype(&function)>(dlsym(RTLD_NEXT, #function))

// llama.cpp prints from a thread that it does not wait for, so on a busy machine its summary would be lost.
static const int FLUSHES_AT_EXIT = std::atexit([] { common_log_flush(common_log_main()); });

bool ggml_backend_dev_supports_op(ggml_backend_dev_t device, const ggml_tensor *node) {
    static const auto original = ORIGINAL(ggml_backend_dev_supports_op);
    static const char *const refused = std::getenv("REFUSED_OP");
    const bool is_refused = refused && !std::strcmp(refused, ggml_op_desc(node)) && std::strcmp(ggml_backend_dev_name(device), "CPU");
    return !is_refused && original(device, node);
}

static std::string describe(const ggml_tensor *tensor) {
    std::string text = ggml_type_name(tensor->type);
    for (int axis = 0; axis < GGML_MAX_DIMS; axis++) text += (axis ? "," : "[") + std::to_string(tensor->ne[axis]);
    if (!ggml_is_contiguous(tensor)) {
        for (int axis = 0; axis < GGML_MAX_DIMS; axis++) text += (axis ? "," : " by ") + std::to_string(tensor->nb[axis]);
    }
    return text + "]";
}

static bool computes_nothing(const ggml_tensor *node) {
    const ggml_op op = node->op;
    return op == GGML_OP_NONE || op == GGML_OP_VIEW || op == GGML_OP_RESHAPE || op == GGML_OP_PERMUTE || op == GGML_OP_TRANSPOSE;
}

// Every graph comes through here, even those with which llama.cpp finds out whether to spell a fused op out.
void ggml_backend_sched_split_graph(ggml_backend_sched_t scheduler, ggml_cgraph *graph) {
    static const auto original = ORIGINAL(ggml_backend_sched_split_graph);
    static std::set<std::string> printed;
    original(scheduler, graph);
    const ggml_backend_t first = ggml_backend_sched_get_backend(scheduler, 0);
    const auto print = [&](const std::string &fact) {
        const std::string line = ggml_backend_name(first) + (" " + fact);
        if (printed.insert(line).second) std::fprintf(stderr, "\nplacement %s\n", line.c_str());
    };
    int splits = 0;
    bool is_in_split = false;
    for (int index = 0; index < ggml_graph_n_nodes(graph); index++) {
        ggml_tensor *node = ggml_graph_node(graph, index);
        if (computes_nothing(node)) continue;
        const bool is_on_first = ggml_backend_sched_get_tensor_backend(scheduler, node) == first;
        splits += is_on_first && !is_in_split;
        is_in_split = is_on_first;
        if (is_on_first) continue;
        std::string fact = std::string(ggml_backend_supports_op(first, node) ? "kept " : "refused ") + ggml_op_desc(node) + " " + describe(node) + " of";
        for (const ggml_tensor *source : node->src) {
            if (source) fact += " " + describe(source);
        }
        print(fact);
    }
    print("splits " + std::to_string(splits));
}
