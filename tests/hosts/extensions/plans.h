// What the patched ggml-backend.cpp calls, and what the two files of the extensions share.
#pragma once

#include "ggml-ext.h"

struct Kernel {
    ggml_ext_kernel_desc desc;
    uint32_t flags;
};

// The kernel of the highest priority on `device` that takes `node`, or null.
const Kernel *find_kernel(ggml_backend_dev_t device, const ggml_tensor *node);

struct Plan;

// Null if no registered kernel takes a node of `graph`. Only a plan that `is_whole_split` may go to an executor.
Plan *create_plan(ggml_backend_t backend, ggml_cgraph *graph, bool is_whole_split);
// Without a plan, the backend gets the graph as it is.
ggml_status run_plan(Plan *plan, ggml_backend_t backend, ggml_cgraph *graph);
void free_plan(Plan *plan);
