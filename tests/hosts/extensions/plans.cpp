// The two ways of running a graph with extension nodes: whole through a backend's executor, or piece by piece.
#include "plans.h"

#include <algorithm>
#include <vector>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"

struct Executor {
    void *(*create)(ggml_backend_t);
    ggml_status (*compute)(void *state, ggml_cgraph *, ggml_status (*run_pieces)(void *), void *argument);
    void (*destroy)(void *state);
};

// A run of ordinary nodes that ends before node `end`, and then that node, unless the graph ends there.
struct Piece {
    int end;
    uint64_t uid;
    const Kernel *kernel;
};

struct Plan {
    ggml_backend_t backend;
    std::vector<Piece> pieces;
    const Executor *executor = nullptr;
    void *state = nullptr;
};

static const Executor *ask_for_executor(ggml_backend_t backend, const char *name) {
    void *query = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(backend->device), name);
    return query ? reinterpret_cast<const Executor *(*)(ggml_backend_t)>(query)(backend) : nullptr;
}

Plan *create_plan(ggml_backend_t backend, ggml_cgraph *graph, bool is_whole_split) {
    std::vector<Piece> pieces;
    for (int i = 0; i < graph->n_nodes; i++) {
        if (!(graph->nodes[i]->flags & GGML_TENSOR_FLAG_COMPUTE)) continue;
        if (const Kernel *kernel = find_kernel(backend->device, graph->nodes[i])) pieces.push_back({i, ggml_graph_next_uid(), kernel});
    }
    if (pieces.empty()) return nullptr;
    auto is_capture_safe = [](const Piece &piece) { return piece.kernel->flags & GGML_EXT_KERNEL_CAPTURE_SAFE; };
    const bool may_skip_kernels = std::all_of(pieces.begin(), pieces.end(), is_capture_safe);
    pieces.push_back({graph->n_nodes, ggml_graph_next_uid(), nullptr});

    Plan *plan = new Plan{backend, std::move(pieces)};
    if (!is_whole_split) return plan;
    if (may_skip_kernels) plan->executor = ask_for_executor(backend, "ggml_ext_graph_executor_v1");
    if (!plan->executor) plan->executor = ask_for_executor(backend, "ggml_ext_graph_batch_v1");
    if (plan->executor) plan->state = plan->executor->create(backend);
    return plan;
}

// Nothing waits for the backend between the pieces.
static ggml_status run_pieces(const Plan &plan, ggml_cgraph *graph) {
    ggml_backend_t backend = plan.backend;
    int start = 0;
    for (const auto &[end, uid, kernel] : plan.pieces) {
        ggml_status status = GGML_STATUS_SUCCESS;
        if (start < end) {
            ggml_cgraph view = ggml_graph_view(graph, start, end);
            view.uid = uid;
            status = backend->iface.graph_compute(backend, &view);
        }
        if (kernel && status == GGML_STATUS_SUCCESS) {
            stand_in.single_nodes += ggml_backend_dev_type(backend->device) != GGML_BACKEND_DEVICE_TYPE_CPU;
            const ggml_ext_execution_context context = {1, backend, nullptr};
            status = kernel->desc.execute(&context, graph->nodes + end, 1, nullptr, kernel->desc.user_data);
        }
        if (status != GGML_STATUS_SUCCESS) return status;
        start = end + 1;
    }
    return GGML_STATUS_SUCCESS;
}

ggml_status run_plan(Plan *plan, ggml_backend_t backend, ggml_cgraph *graph) {
    if (!plan) return backend->iface.graph_compute(backend, graph);
    if (!plan->state) return run_pieces(*plan, graph);
    stand_in.whole_splits++;
    auto pieces = [&] { return run_pieces(*plan, graph); };
    auto call = [](void *closure) { return (*static_cast<decltype(pieces) *>(closure))(); };
    return plan->executor->compute(plan->state, graph, call, &pieces);
}

void free_plan(Plan *plan) {
    if (!plan) return;
    ggml_backend_synchronize(plan->backend);
    if (plan->state) plan->executor->destroy(plan->state);
    delete plan;
}
