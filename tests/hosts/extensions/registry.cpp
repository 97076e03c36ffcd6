// Extension ops, their nodes, and each device's kernels for them.
#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "ggml-impl.h"
#include "plans.h"

stand_in_state stand_in = {1, false, 0, 0};

// Private in the real ggml too, which has these two fields in this order.
struct ggml_ext_op {
    std::string name;
    ggml_ext_op_desc desc;
};

namespace {

struct DeviceKernels {
    std::set<std::string> names;
    // By falling priority.
    std::list<Kernel> kernels;
};

// It is never held while a kernel's callback runs.
std::mutex lock;
std::list<ggml_ext_op> ops;
std::map<ggml_backend_dev_t, DeviceKernels> devices;

// Its address tells an extension's node from a plain custom one.
void marker(ggml_tensor *, int, int, void *) { GGML_ABORT("an extension's node reached a backend's own graph_compute"); }

} // namespace

ggml_ext_op_t ggml_ext_register_op(const ggml_ext_op_desc *desc) {
    const std::lock_guard guard(lock);
    auto is_namesake = [&](const ggml_ext_op &op) { return op.name == desc->name; };
    if (desc->abi_version != 1 || std::any_of(ops.begin(), ops.end(), is_namesake)) return nullptr;
    GGML_ASSERT(sizeof(ggml_custom_op_params) + desc->attributes_size <= GGML_MAX_OP_PARAMS);
    ggml_ext_op &op = ops.emplace_back(ggml_ext_op{desc->name, *desc});
    op.desc.name = stand_in.moves_op_names ? reinterpret_cast<const char *>(8) : op.name.c_str();
    return &op;
}

ggml_tensor *ggml_ext_op_create(ggml_context *ctx, ggml_ext_op_t op, ggml_tensor *const *sources, int count,
                                const void *attributes) {
    ggml_ext_tensor_desc result = {};
    if (!op->desc.infer(sources, count, attributes, &result)) return nullptr;
    const int64_t *ne = result.ne;
    ggml_tensor *node = ggml_custom_4d(ctx, result.type, ne[0], ne[1], ne[2], ne[3], const_cast<ggml_tensor **>(sources),
                                       count, marker, 1, const_cast<ggml_ext_op *>(op));
    // The padding after the task count is whatever was on the stack.
    static int32_t garbage = 0x5eed;
    node->op_params[3] = ++garbage;
    std::copy_n(static_cast<const char *>(attributes), op->desc.attributes_size,
                reinterpret_cast<char *>(node->op_params) + sizeof(ggml_custom_op_params));
    return node;
}

ggml_ext_op_t ggml_ext_op_get(const ggml_tensor *node) {
    if (!node || node->op != GGML_OP_CUSTOM) return nullptr;
    ggml_custom_op_params params;
    std::memcpy(&params, node->op_params, sizeof params);
    return params.fun == marker ? static_cast<ggml_ext_op_t>(params.userdata) : nullptr;
}

const void *ggml_ext_op_attributes(const ggml_tensor *node) {
    return ggml_ext_op_get(node) ? reinterpret_cast<const char *>(node->op_params) + sizeof(ggml_custom_op_params) : nullptr;
}

bool ggml_ext_register_kernel_ex(ggml_backend_dev_t device, const ggml_ext_kernel_desc *desc, uint32_t flags) {
    const bool is_whole = device && desc->name && *desc->name && desc->supports && desc->execute;
    const bool has_its_op = desc->custom_op ? desc->op == GGML_OP_CUSTOM : desc->op > GGML_OP_NONE && desc->op < GGML_OP_COUNT;
    const bool has_valid_flags = flags <= 3 && flags != GGML_EXT_KERNEL_REPLAY_REUSABLE;
    if (desc->abi_version != stand_in.kernel_abi_version || !is_whole || !has_its_op || !has_valid_flags) return false;
    GGML_ASSERT(!desc->preferred && !desc->match && !desc->optimize && !desc->prepare);
    GGML_ASSERT(!(flags & GGML_EXT_KERNEL_REPLAY_REUSABLE));

    const std::lock_guard guard(lock);
    auto &[names, kernels] = devices[device];
    if (!names.insert(desc->name).second) return false;
    auto ranks_lower = [&](const Kernel &other) { return other.desc.priority < desc->priority; };
    kernels.insert(std::find_if(kernels.begin(), kernels.end(), ranks_lower), {*desc, flags});
    return true;
}

const Kernel *find_kernel(ggml_backend_dev_t device, const ggml_tensor *node) {
    if (node->view_src) return nullptr;
    std::vector<const Kernel *> candidates;
    {
        const std::lock_guard guard(lock);
        for (const Kernel &kernel : devices[device].kernels) {
            if (kernel.desc.op == node->op && kernel.desc.custom_op == ggml_ext_op_get(node)) candidates.push_back(&kernel);
        }
    }
    for (const Kernel *kernel : candidates) {
        if (kernel->desc.supports(device, node, kernel->desc.user_data)) return kernel;
    }
    return nullptr;
}
