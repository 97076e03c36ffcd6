// These check nothing, so that tests can put bad nodes before the support check.
#include "ggml.h"

struct ggml_tensor *ggml_quantize_i8_convrot(struct ggml_context *ctx, struct ggml_tensor *x, int group) {
    // Rows of quants up to a multiple of four, then as many rows as hold one F32 scale for each real row.
    const int64_t width = x->ne[0], rows = ggml_nrows(x);
    const int64_t height = (rows + 3) / 4 * 4 + (4 * rows + width - 1) / width;
    struct ggml_tensor *node = ggml_new_tensor_2d(ctx, GGML_TYPE_I8, width, height);
    node->op = GGML_OP_QUANTIZE_I8_CONVROT;
    node->op_params[0] = group;
    node->src[0] = x;
    return node;
}

struct ggml_tensor *ggml_mul_mat_i8_tensorwise(struct ggml_context *ctx, struct ggml_tensor *weights,
                                               struct ggml_tensor *x, struct ggml_tensor *weight_scales,
                                               struct ggml_tensor *bias, int group) {
    const int64_t *shape = x->op == GGML_OP_QUANTIZE_I8_CONVROT ? x->src[0]->ne : x->ne;
    struct ggml_tensor *node = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, weights->ne[1], shape[1], shape[2], shape[3]);
    struct ggml_tensor *sources[] = {weights, x, weight_scales, bias};
    for (int i = 0; i < 4; i++) {
        node->src[i] = sources[i];
    }
    node->op = GGML_OP_MUL_MAT;
    node->op_params[2] = group;
    return node;
}
