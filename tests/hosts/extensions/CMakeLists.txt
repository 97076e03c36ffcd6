# A stand-in for the ggml of newer stable-diffusion.cpp, which no package ships: that of the llama.cpp at HOST_SOURCE,
# with operator extensions and longer tensor names. It also names SITU and F8_E5M2, but cannot compute them.
cmake_minimum_required(VERSION 3.21)
project(gyre_extensions_host C CXX)

include(../host_options.cmake)
copy_for_patching(${HOST_SOURCE}/ggml)

patch(include/ggml.h "#ifndef GGML_MAX_NAME" "#define GGML_MAX_NAME 160\n#ifndef GGML_MAX_NAME")
patch(include/ggml.h "GGML_GLU_OP_SWIGLU_CLAMP," "GGML_GLU_OP_SWIGLU_CLAMP, GGML_GLU_OP_SITU,")
patch(src/ggml.c "\"SWIGLU_CLAMP\"," "\"SWIGLU_CLAMP\", \"SITU\",")
patch(src/ggml.c "static_assert(GGML_GLU_OP_COUNT == " "static_assert(GGML_GLU_OP_COUNT == 1 + ")
patch(include/ggml.h "GGML_TYPE_COUNT   = " "GGML_TYPE_F8_E5M2, GGML_TYPE_COUNT = 1 + ")
patch(src/ggml.c "[GGML_TYPE_F8_E4M3] = {"
      "[GGML_TYPE_F8_E5M2] = {.type_name = \"f8_e5m2\", .blck_size = 1, .type_size = 1}, [GGML_TYPE_F8_E4M3] = {")
# It has three more ops, so most have other numbers.
patch(include/ggml.h "GGML_OP_ACC," "GGML_OP_ADD1, GGML_OP_ACC,")
patch(include/ggml.h "GGML_OP_SOFT_MAX," "GGML_OP_DIAG_MASK_INF, GGML_OP_DIAG_MASK_ZERO, GGML_OP_SOFT_MAX,")
patch(src/ggml.c "\"ACC\"," "\"ADD1\", \"ACC\",")
patch(src/ggml.c "\"SOFT_MAX\"," "\"DIAG_MASK_INF\", \"DIAG_MASK_ZERO\", \"SOFT_MAX\",")
patch(src/ggml.c "static_assert(GGML_OP_COUNT == " "static_assert(GGML_OP_COUNT == 3 + ")

set(backend src/ggml-backend.cpp)
patch(${backend} "#include \"ggml-impl.h\"" "#include \"ggml-impl.h\"\n#include \"plans.h\"")
# A device is never asked about an extension's node, only the kernels that are registered for it.
patch(${backend} "return device->iface.supports_op(device, op);"
      "return find_kernel(device, op) || (!ggml_ext_op_get(op) && device->iface.supports_op(device, op));")
# A graph that is run directly gets a plan for that one run.
patch(${backend} "return backend->iface.graph_compute(backend, cgraph);" [[
    Plan *plan = create_plan(backend, cgraph, false);
    const ggml_status status = run_plan(plan, backend, cgraph);
    free_plan(plan);
    return status;]])
# The scheduler plans each split as it makes it, also when it only measures.
patch(${backend} "// graph view of this split" "Plan *plan;")
patch(${backend} "ggml_backend_graph_optimize(sched->backends[split->backend_id], &split->graph, &opt_params);" [[
    ggml_backend_graph_optimize(sched->backends[split->backend_id], &split->graph, &opt_params);
    split->plan = create_plan(sched->backends[split->backend_id], &split->graph, sched->n_copies == 1 && !sched->callback_eval);]])
patch(${backend} "ggml_backend_graph_compute_async(split_backend, &split->graph)" "run_plan(split->plan, split_backend, &split->graph)")
set(free_plans "for (int i = 0; i < sched->n_splits; i++) free_plan(sched->splits[i].plan);")
patch(${backend} "// reset splits" "${free_plans}")
patch(${backend} "if (sched == NULL) {\n        return;\n    }" "if (sched == NULL) return;\n${free_plans}")

file(COPY ggml-ext.h DESTINATION ${patched}/include)
file(COPY plans.h DESTINATION ${patched}/src)
add_subdirectory(${patched} host)
target_sources(ggml-base PRIVATE registry.cpp plans.cpp)
# The scheduler's work is part of what the benchmark of a step measures.
target_compile_options(ggml-base PRIVATE -O2)
file(COPY ${patched}/include DESTINATION ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
