// Preloaded, this makes a llama.cpp that links a BLAS backend behave as one built without it.
void *ggml_backend_blas_reg(void) { return 0; }
