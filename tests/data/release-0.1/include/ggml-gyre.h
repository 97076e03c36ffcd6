// gyre as a ggml backend that a host links in. The host need export nothing, so it may be static and stripped.
//
//     ggml_backend_register(ggml_backend_gyre_reg());

#ifndef GGML_GYRE_H
#define GGML_GYRE_H

#include "ggml-backend.h"
#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

// Every ggml has this, but declares it only in a private header.
GGML_API void ggml_log_internal(enum ggml_log_level level, const char *format, ...);

// One of the host's functions.
struct gyre_ggml_function {
    const char *name;
    void (*address)(void);
};

// Called by ggml_backend_gyre_reg alone.
ggml_backend_reg_t gyre_ggml_registry(const struct gyre_ggml_function *functions, size_t count);

// gyre's registry, or null with the reason in ggml's log. Every call, from any thread, gives the same one.
//
// It asks ggml's registry which devices there are. So call it after the host's own backends are loaded, and never
// from that registry's constructor.
static inline ggml_backend_reg_t ggml_backend_gyre_reg(void) {
#define GYRE_PASS(function) {#function, (void (*)(void))function}
    const struct gyre_ggml_function functions[] = {
        GYRE_PASS(ggml_op_name),
        GYRE_PASS(ggml_op_desc),
        GYRE_PASS(ggml_type_name),
        GYRE_PASS(ggml_nbytes),
        GYRE_PASS(ggml_tensor_overhead),
        GYRE_PASS(ggml_graph_n_nodes),
        GYRE_PASS(ggml_graph_nodes),
        GYRE_PASS(ggml_log_internal),
        GYRE_PASS(ggml_backend_cpu_buffer_type),
        GYRE_PASS(ggml_backend_cpu_buffer_from_ptr),
        GYRE_PASS(ggml_backend_buft_alloc_buffer),
        GYRE_PASS(ggml_backend_buft_is_host),
        GYRE_PASS(ggml_backend_buffer_get_type),
        GYRE_PASS(ggml_backend_buffer_free),
        GYRE_PASS(ggml_backend_dev_by_type),
        GYRE_PASS(ggml_backend_dev_backend_reg),
        GYRE_PASS(ggml_backend_dev_init),
        GYRE_PASS(ggml_backend_free),
        GYRE_PASS(ggml_backend_dev_supports_op),
        GYRE_PASS(ggml_backend_graph_compute),
        GYRE_PASS(ggml_backend_tensor_get),
        GYRE_PASS(ggml_backend_tensor_set),
    };
#undef GYRE_PASS
    return gyre_ggml_registry(functions, sizeof functions / sizeof functions[0]);
}

#ifdef __cplusplus
}
#endif

#endif
