// The ConvRot constructors, with the fork's names and arguments. ggml.h includes this at its end.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

// Rotates and quantizes the rows of `x`.
GGML_API struct ggml_tensor *ggml_quantize_i8_convrot(struct ggml_context *ctx, struct ggml_tensor *x, int group);

// `x` is F32, or a result of ggml_quantize_i8_convrot. `bias` may be null, and `group` 0 for no rotation.
GGML_API struct ggml_tensor *ggml_mul_mat_i8_tensorwise(struct ggml_context *ctx, struct ggml_tensor *weights,
                                                        struct ggml_tensor *x, struct ggml_tensor *weight_scales,
                                                        struct ggml_tensor *bias, int group);

#ifdef __cplusplus
}
#endif
