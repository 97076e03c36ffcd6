// The operator extensions of stable-diffusion.cpp's ggml. Names, argument lists and field order are that ggml's,
// since a backend finds them by name and by offset. Fusion by `match`, workspaces and reusable plans are left out.
#pragma once

#include "ggml-backend.h"

#define GGML_EXT_ABI_VERSION 1

extern "C" {

typedef const struct ggml_ext_op *ggml_ext_op_t;

struct ggml_ext_tensor_desc {
    ggml_type type;
    int64_t ne[GGML_MAX_DIMS];
};

struct ggml_ext_op_desc {
    int abi_version;
    const char *name;
    size_t attributes_size;
    bool (*infer)(ggml_tensor *const *sources, int count, const void *attributes, ggml_ext_tensor_desc *result);
};

struct ggml_ext_execution_context {
    int abi_version;
    ggml_backend_t backend;
    ggml_backend_buffer_t workspace;
};

struct ggml_ext_kernel_desc {
    int abi_version;
    const char *name;
    ggml_op op;
    ggml_ext_op_t custom_op;
    int priority;
    bool (*supports)(ggml_backend_dev_t, const ggml_tensor *node, void *user_data);
    // The stand-in aborts on a kernel that sets one of these four.
    void (*preferred)(), (*match)(), (*optimize)(), (*prepare)();
    ggml_status (*execute)(const ggml_ext_execution_context *, ggml_tensor *const *nodes, int count, void *state,
                           void *user_data);
    void (*destroy)(void *state, void *user_data);
    void *user_data;
};

enum { GGML_EXT_KERNEL_CAPTURE_SAFE = 1, GGML_EXT_KERNEL_REPLAY_REUSABLE = 2 };

// Null if the name is taken.
GGML_API ggml_ext_op_t ggml_ext_register_op(const ggml_ext_op_desc *);
// Null if the op's `infer` declines.
GGML_API ggml_tensor *ggml_ext_op_create(ggml_context *, ggml_ext_op_t, ggml_tensor *const *sources, int count,
                                         const void *attributes);
// Both are null for any node but an extension's.
GGML_API ggml_ext_op_t ggml_ext_op_get(const ggml_tensor *);
GGML_API const void *ggml_ext_op_attributes(const ggml_tensor *);
GGML_API bool ggml_ext_register_kernel_ex(ggml_backend_dev_t, const ggml_ext_kernel_desc *, uint32_t flags);

// What the real ggml lacks: ways to imitate a later revision, and counts for the tests.
struct stand_in_state {
    // The version that a kernel must state.
    int kernel_abi_version;
    // Whether new ops keep their names elsewhere than libstdc++ puts them.
    bool moves_op_names;
    // Calls of a backend's executor, and of the kernels of devices other than the CPU.
    int whole_splits, single_nodes;
};
GGML_API stand_in_state stand_in;
}
