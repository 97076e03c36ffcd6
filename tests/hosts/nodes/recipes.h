// How to draw a node of each kind. Every draw is a statement or an item of a braced list, whose order C++ fixes.
#pragma once

#include "draft.h"

constexpr ggml_type F32 = GGML_TYPE_F32, F16 = GGML_TYPE_F16, I32 = GGML_TYPE_I32;

// A shape that repeats to fill `shape`.
inline Shape part_of(Draft &d, Shape shape) {
    for (int64_t &extent : shape) extent = d.one_in(3) ? 1 : d.one_in(4) && extent % 2 == 0 ? extent / 2 : extent;
    return shape;
}

inline ggml_tensor *any_floats(Draft &d, float low = -4, float high = 4) {
    const ggml_type type = d.float_type();
    return d.floats(type, d.shape(type), low, high);
}

inline ggml_tensor *binary(Draft &d) {
    const auto make = d.pick({ggml_add, ggml_sub, ggml_mul, ggml_div, ggml_add_inplace, ggml_mul_inplace});
    ggml_tensor *a = any_floats(d);
    const ggml_type type = d.one_in(2) ? a->type : d.float_type();
    return make(d.ctx, a, d.floats(type, part_of(d, {a->ne[0], a->ne[1], a->ne[2], a->ne[3]}), 0.5, 2));
}

inline ggml_tensor *unary(Draft &d) {
    const auto function = ggml_unary_op(d.between(0, GGML_UNARY_OP_COUNT - 1));
    const auto make = d.pick({ggml_unary, ggml_unary_inplace});
    const float range = d.pick({1, 4, 30});
    // ggml looks the GELUs up in an F16 table.
    if (function == GGML_UNARY_OP_GELU || function == GGML_UNARY_OP_GELU_QUICK) d.absolute = d.relative = 2e-3;
    return make(d.ctx, any_floats(d, -range, range), function);
}

inline ggml_tensor *with_constants(Draft &d) {
    ggml_tensor *a = any_floats(d, d.one_in(2) ? 0 : -4);
    const float x = d.pick({0.f, -1.f, 0.3f, 1e3f}), y = d.pick({0.f, 1.f, -2.5f});
    switch (d.between(0, 6)) {
        case 0: return d.absolute = 1e-3, ggml_scale_bias(d.ctx, a, x, y);
        case 1: return ggml_scale_inplace(d.ctx, a, x);
        case 2: return ggml_clamp(d.ctx, a, x, y);
        case 3: return ggml_fill(d.ctx, a, x);
        default: return d.pick({ggml_sqr, ggml_sqrt, ggml_log, ggml_sqr_inplace})(d.ctx, a);
    }
}

inline ggml_tensor *gated(Draft &d) {
    const auto function = d.pick({GGML_GLU_OP_REGLU, GGML_GLU_OP_GEGLU, GGML_GLU_OP_SWIGLU, GGML_GLU_OP_GEGLU_ERF, GGML_GLU_OP_GEGLU_QUICK});
    ggml_tensor *a = any_floats(d);
    d.absolute = d.relative = 5e-3;
    if (d.one_in(3)) return ggml_glu(d.ctx, a, function, d.one_in(2));
    ggml_tensor *b = d.floats(a->type, {a->ne[0], a->ne[1], a->ne[2], a->ne[3]}, -2, 2);
    const float limit = d.pick({0.f, 1.f, 7.f});
    if (d.one_in(4)) return d.one_in(2) ? ggml_swiglu_oai(d.ctx, a, b, 1.702, limit) : ggml_swiglu_clamp(d.ctx, a, b, limit);
    return ggml_glu_split(d.ctx, a, b, function);
}

inline ggml_tensor *along_rows(Draft &d) {
    ggml_tensor *a = any_floats(d);
    const float epsilon = d.pick({1e-6f, 1e-2f, 10.f});
    d.absolute = 1e-3;
    switch (d.between(0, 4)) {
        case 0: return ggml_sum_rows(d.ctx, a);
        case 1: return ggml_group_norm(d.ctx, a, d.between(1, 4), epsilon);
        default: return d.pick({ggml_norm, ggml_rms_norm, ggml_norm_inplace, ggml_rms_norm_inplace})(d.ctx, a, epsilon);
    }
}

// ggml's CPU backend leaves the order of equal values open.
inline ggml_tensor *sorted(Draft &d) {
    ggml_tensor *a = d.distinct_floats(d.shape(F32));
    if (d.one_in(2)) return ggml_argsort(d.ctx, a, d.pick({GGML_SORT_ORDER_ASC, GGML_SORT_ORDER_DESC}));
    d.is_order_open = true;
    return ggml_top_k(d.ctx, a, std::min(a->ne[0], d.between(1, 9)));
}

inline ggml_tensor *soft_max(Draft &d) {
    const Shape shape = d.shape(F32);
    ggml_tensor *a = d.dense().floats(F32, shape, -8, 8), *mask = nullptr;
    Shape hidden = part_of(d, shape);
    hidden[0] = shape[0], hidden[1] = shape[1] + d.between(0, 2);
    const ggml_type type = d.pick({F32, F16});
    // ggml asserts that a row hides not every key.
    if (d.one_in(2)) mask = d.dense().floats(type, hidden, -1, 1, shape[0] > 16 ? 4 : 0);
    const float scale = d.pick({1.f, 0.1f, 0.f, -2.f}), bias = mask && d.one_in(2) ? 8 : 0;
    ggml_tensor *node = ggml_soft_max_ext(d.ctx, a, mask, scale, bias);
    if (d.one_in(3)) ggml_soft_max_add_sinks(node, d.floats(F32, {shape[2], 1, 1, 1}));
    return node;
}

inline ggml_tensor *rope(Draft &d) {
    const int mode = d.pick({GGML_ROPE_TYPE_NORMAL, GGML_ROPE_TYPE_NEOX, GGML_ROPE_TYPE_MROPE, GGML_ROPE_TYPE_IMROPE, GGML_ROPE_TYPE_VISION});
    const bool has_sections = mode & GGML_ROPE_TYPE_MROPE, is_vision = mode == GGML_ROPE_TYPE_VISION;
    const Shape shape = {4 * d.between(1, 33), d.extent(4), d.extent(5), d.extent(2)};
    const int rotated = is_vision ? shape[0] / 2 : d.one_in(2) ? shape[0] : 2 * d.between(1, shape[0] / 2);
    ggml_tensor *a = d.floats(d.float_type(), shape);
    ggml_tensor *positions = d.indices(I32, {shape[2] * (has_sections ? 4 : 1), 1, 1, 1}, 200);
    ggml_tensor *factors = d.one_in(3) ? d.floats(F32, {shape[0] / 2, 1, 1, 1}, 0.9, 2) : nullptr;
    int sections[4];
    for (int &pairs : sections) pairs = d.between(0, shape[0] / 4);
    const float base = d.pick({1e4f, 1e6f, 50.f}), scale = d.pick({1.f, 0.25f}), yarn = d.pick({0.f, 0.f, 1.f, 0.6f}), gain = d.pick({1.f, 1.3f});
    d.absolute = 2e-3;
    ggml_tensor *node = has_sections ? ggml_rope_multi(d.ctx, a, positions, factors, rotated, sections, mode, 512, base, scale, yarn, gain, 32, 1)
                                     : d.pick({ggml_rope_ext, ggml_rope_ext_inplace})(d.ctx, a, positions, factors, rotated, mode, 512, base, scale, yarn, gain, 32, 1);
    if (!is_vision && d.one_in(4)) ggml_rope_set_offset(node, 2 * d.between(0, (shape[0] - rotated) / 2));
    return node;
}

inline ggml_tensor *copy(Draft &d) {
    const ggml_type from = d.one_in(5) ? d.weight_type() : d.one_in(9) ? I32 : d.float_type();
    const ggml_type to = d.one_in(2) ? from : from == F32 && d.one_in(2) ? d.cache_type() : d.one_in(9) ? I32 : d.float_type();
    Shape shape = d.shape(ggml_blck_size(from) > ggml_blck_size(to) ? from : to);
    ggml_tensor *a = d.floats(from, shape);
    if (d.one_in(3)) return d.one_in(2) ? ggml_cont(d.ctx, a) : ggml_cast(d.ctx, a, to);
    if (d.one_in(2)) d.shuffle(&shape[1], 3);
    if (d.one_in(4)) shape = {shape[0] * shape[1], shape[2], shape[3], 1};
    return ggml_cpy(d.ctx, a, d.floats(to, shape));
}

inline ggml_tensor *rearranged(Draft &d) {
    const ggml_type type = d.one_in(6) ? I32 : d.float_type();
    Shape shape = d.shape(type), other = shape;
    const int kind = d.between(0, 2), axis = d.between(0, 3);
    ggml_tensor *a = (kind == 0 ? d.dense() : d).floats(type, shape);
    if (kind == 0) {
        size_t offset = 0;
        for (int i = 0; i < 4; i++) {
            other[i] = std::min(shape[i], d.extent(9));
            offset += a->nb[i] * (other[i] ? d.between(0, shape[i] - other[i]) : 0);
        }
        const auto add = d.pick({ggml_acc, ggml_acc_inplace}), set = d.pick({ggml_set_inplace, ggml_set_inplace, ggml_set});
        return (type == F32 && d.one_in(2) ? add : set)(d.ctx, a, d.floats(type, other), a->nb[1], a->nb[2], a->nb[3], offset);
    }
    if (kind == 1) return other[axis] = d.extent(7), ggml_concat(d.ctx, a, d.floats(type, other), axis);
    for (int64_t &extent : other) extent *= d.between(1, 2);
    return ggml_repeat_4d(d.ctx, a, other[0], other[1], other[2], other[3]);
}

inline ggml_tensor *by_index(Draft &d) {
    const int kind = d.between(0, 2);
    const ggml_type type = kind == 0 ? d.weight_type() : kind == 1 ? d.cache_type() : F32;
    const Shape shape = {d.width(type), d.between(1, 9), kind == 2 ? 1 : d.extent(3), kind == 2 ? 1 : d.extent(2)};
    const int64_t rows = std::min(shape[1], d.extent(9)), tokens = d.extent(4);
    ggml_tensor *table = d.floats(type, shape);
    if (kind == 0) return ggml_get_rows(d.ctx, table, d.indices(I32, {rows * tokens, shape[2], shape[3], 1}, shape[1]));
    if (kind == 2) {
        ggml_tensor *a = d.floats(F32, {shape[0], rows, tokens, 1});
        return ggml_add_id(d.ctx, a, table, d.indices(I32, {rows, tokens, 1, 1}, shape[1]));
    }
    ggml_tensor *values = d.floats(d.one_in(6) ? F16 : F32, {shape[0], rows, shape[2], shape[3]});
    const Shape lists = part_of(d, shape);
    return ggml_set_rows(d.ctx, table, values, d.indices(d.pick({I32, GGML_TYPE_I64}), {rows, lists[2], lists[3], 1}, shape[1]));
}

// Each side may round the activations to 8 bits, or to the weights' type. This allows about eight deviations.
inline void allow_for_matmul(Draft &d, ggml_type weights, int64_t k) {
    d.absolute = std::sqrt(k + 1.f) * (weights == F32 ? 1e-5 : weights == F16 ? 1e-3 : 0.015);
}

inline ggml_tensor *matmul(Draft &d) {
    const ggml_type type = d.weight_type();
    const Shape shape = {d.width(type), d.one_in(3) ? 16 * d.between(1, 9) : d.extent(40), d.extent(2), d.one_in(4) ? 2 : 1};
    const Shape batch = {shape[0], d.extent(d.one_in(3) ? 70 : 9), shape[2] * d.pick({1, 1, 2}), shape[3] * d.pick({1, 1, 1, 2})};
    ggml_tensor *weights = d.floats(type, shape);
    allow_for_matmul(d, type, shape[0]);
    return ggml_mul_mat(d.ctx, weights, d.floats(d.one_in(8) ? F16 : F32, batch));
}

inline ggml_tensor *experts(Draft &d) {
    const ggml_type type = d.weight_type();
    const Shape shape = {d.width(type), d.one_in(3) ? 16 * d.between(1, 4) : d.extent(20), d.between(1, 6), 1};
    const int64_t used = d.between(1, shape[2]), tokens = d.extent(d.one_in(3) ? 50 : 5);
    ggml_tensor *weights = d.floats(type, shape);
    ggml_tensor *activations = d.floats(F32, {shape[0], d.one_in(2) ? 1 : used, tokens, 1});
    allow_for_matmul(d, type, shape[0]);
    return ggml_mul_mat_id(d.ctx, weights, activations, d.indices(I32, {used, tokens, 1, 1}, shape[2]));
}

inline ggml_tensor *attention(Draft &d) {
    const ggml_type type = d.cache_type(), value_type = d.one_in(5) ? d.cache_type() : type;
    const int64_t head = d.one_in(6) ? d.pick({8, 40, 72, 80}) : d.pick({32, 64, 64, 96, 128, 128, 256});
    const int64_t value_head = d.one_in(6) ? 64 : head, queries = d.extent(d.one_in(3) ? 70 : 5), keys = d.extent(d.one_in(3) ? 300 : 40);
    const int64_t groups = d.between(1, 2), heads = groups * d.pick({1, 2, 3, 4}), batches = d.pick({1, 1, 2});
    if (head % ggml_blck_size(type) || value_head % ggml_blck_size(value_type)) return nullptr;
    ggml_tensor *q = d.floats(F32, {head, queries, heads, batches}, -2, 2);
    ggml_tensor *k = d.floats(type, {head, keys, groups, batches});
    ggml_tensor *v = d.floats(value_type, {value_head, keys, groups, batches});
    const Shape hidden = {keys, queries + d.between(0, 3), d.one_in(5) ? heads : 1, d.one_in(2) ? batches : 1};
    ggml_tensor *mask = d.one_in(4) ? nullptr : d.dense().floats(F16, hidden, -1, 1, d.pick({0, 1, 2, 9}));
    const float bias = mask && d.one_in(4) ? 8 : 0, cap = d.one_in(4) ? 1.5 : 0;
    ggml_tensor *node = ggml_flash_attn_ext(d.ctx, q, k, v, mask, 2 / std::sqrt(float(head)), bias, cap);
    if (d.one_in(4)) ggml_flash_attn_ext_add_sinks(node, d.floats(F32, {heads, 1, 1, 1}));
    // ggml rounds the queries to the keys' type, and accumulates F16 in F16.
    d.absolute = type == F32 && value_type == F32 ? 1e-4 : 0.015;
    return node;
}

inline ggml_tensor *windowed(Draft &d) {
    const int kind = d.between(0, 3);
    const ggml_type type = d.pick({F16, F32});
    const int64_t channels = d.between(1, 9), s[] = {d.between(1, 3), d.between(1, 2)}, p[] = {d.between(0, 3), d.between(0, 1)};
    const int64_t gap[] = {d.between(1, 2), d.between(1, 2)}, outer = kind == 3 ? channels : 1;
    Shape kernel = {d.between(1, 3), d.between(1, 3), kind == 3 ? d.between(1, 2) : channels, outer * d.between(1, 9)};
    Shape image = {d.between(3, 14), d.between(3, 9), kind == 3 ? d.between(2, 4) : channels, outer * d.extent(2)};
    if (kind == 2) kernel = {kernel[0], channels, kernel[3], 1}, image = {image[0], channels, image[3], 1};
    ggml_tensor *a = d.floats(type, kernel), *b = d.floats(F32, image);
    if (kind == 3) return ggml_im2col_3d(d.ctx, a, b, channels, s[0], s[1], 1, p[0], p[1], p[1], gap[0], gap[1], 1, type);
    if (kind != 0) return ggml_im2col(d.ctx, a, b, s[0], s[1], p[0], p[1], gap[0], gap[1], kind == 1, type);
    allow_for_matmul(d, type, kernel[0] * kernel[1] * channels);
    return ggml_conv_2d_direct(d.ctx, a, b, s[0], s[1], p[0], p[1], gap[0], gap[1]);
}

inline ggml_tensor *convolved(Draft &d) {
    const int kind = d.between(0, 3);
    const ggml_type type = d.pick({F16, F32});
    const int64_t channels = d.between(1, 9), outputs = d.between(1, 9), images = d.between(1, 2);
    const int64_t k[] = {d.between(1, 5), d.between(1, 3), d.between(1, 2)}, size[] = {d.between(9, 40), d.between(5, 9), d.between(3, 4)};
    const int64_t s[] = {d.between(1, 3), d.between(1, 2)}, p[] = {d.between(0, 3), d.between(0, 1)}, gap[] = {d.between(1, 2), d.between(1, 2)};
    const Shape kernels[] = {{k[0], k[1], k[2], channels * outputs}, {k[0], k[1], 1, channels}, {k[0], k[1], outputs, channels}, {k[0], outputs, channels, 1}};
    const Shape plane = {size[0], size[1], channels, images}, inputs[] = {{size[0], size[1], size[2], channels * images}, plane, plane, {size[0], channels, 1, 1}};
    ggml_tensor *a = d.floats(type, kernels[kind]), *b = d.floats(F32, inputs[kind]);
    allow_for_matmul(d, type, k[0] * k[1] * k[2] * channels);
    switch (kind) {
        case 0: return ggml_conv_3d_direct(d.ctx, a, b, s[0], s[1], s[1], p[0], p[1], p[1], gap[0], gap[1], gap[0], channels, images, outputs);
        case 1: return ggml_conv_2d_dw_direct(d.ctx, a, b, s[0], s[1], p[0], p[1], gap[0], gap[1]);
        case 2: return ggml_conv_transpose_2d_p0(d.ctx, a, b, s[0]);
        default: return ggml_conv_transpose_1d(d.ctx, a, b, s[0], 0, 1);
    }
}

inline ggml_tensor *pooled_or_folded(Draft &d) {
    const int64_t k[] = {d.between(1, d.one_in(3) ? 70 : 4), d.between(1, 3)}, s[] = {d.between(1, k[0] + 1), d.between(1, 3)};
    const int64_t p[] = {d.between(0, 3), d.between(0, 1)}, channels = d.between(1, 20);
    if (d.one_in(3)) {
        const ggml_type type = d.float_type();
        d.absolute = 1e-4;
        return ggml_col2im_1d(d.ctx, d.dense().floats(type, {k[0] * channels, d.between(1, 40), 1, 1}), s[0], channels, p[0]);
    }
    const auto pooling = d.pick({GGML_OP_POOL_MAX, GGML_OP_POOL_AVG});
    ggml_tensor *a = d.floats(F32, {k[0] + d.between(0, 90), d.between(3, 6), d.between(1, 3), d.between(1, 2)}, -1, 1, pooling == GGML_OP_POOL_MAX ? 2 : 0);
    return d.one_in(2) ? ggml_pool_1d(d.ctx, a, pooling, k[0], s[0], p[0]) : ggml_pool_2d(d.ctx, a, pooling, k[0], k[1], s[0], s[1], p[0], p[1]);
}

inline ggml_tensor *lightning_indexer(Draft &d) {
    const ggml_type type = d.cache_type();
    const int64_t width = ggml_is_quantized(type) || d.one_in(2) ? d.pick({32, 64, 128, 128}) : d.between(1, 130);
    const int64_t heads = d.between(1, 20), tokens = d.extent(9), keys = d.extent(200), sequences = d.between(1, 2);
    ggml_tensor *q = d.floats(F32, {width, heads, tokens, sequences});
    ggml_tensor *k = d.floats(type, {width, 1, keys, sequences});
    ggml_tensor *weights = d.floats(F32, {heads, tokens, 1, sequences});
    const Shape hidden = {keys, tokens, 1, d.one_in(2) ? sequences : 1};
    allow_for_matmul(d, type == F32 ? F32 : F16, 2 * width * heads);
    return ggml_lightning_indexer(d.ctx, q, k, weights, d.floats(F16, hidden, -1, 1, d.pick({0, 1, 2})));
}

inline ggml_tensor *top_k_mask(Draft &d) {
    const Shape shape = d.shape(F32);
    const auto rows_of = [&](int64_t width) { return Shape{width, shape[1], shape[2], shape[3]}; };
    const int64_t candidates = d.between(1, 40);
    const ggml_type type = d.pick({F16, F32});
    Shape repeated = part_of(d, shape);
    repeated[0] = shape[0];
    ggml_tensor *mask = d.floats(type, repeated, -1, 1, 4);
    ggml_tensor *picks = d.indices(I32, rows_of(d.extent(20)), candidates + 2);
    ggml_tensor *scores = d.one_in(2) ? d.floats(F32, rows_of(candidates), -1, 1, 3) : nullptr;
    ggml_tensor *blocks = d.one_in(2) ? d.indices(I32, {d.between(1, 5), candidates, 1, 1}, shape[0] + 2) : nullptr;
    ggml_tensor *extra = d.one_in(2) ? d.indices(I32, rows_of(d.extent(4)), shape[0] + 2) : nullptr;
    return ggml_top_k_mask(d.ctx, mask, picks, scores, blocks, extra);
}

inline ggml_tensor *hyper_connection(Draft &d) {
    const int kind = d.between(0, 3);
    const int64_t width = d.width(F32), count = d.between(1, 6), tokens = d.extent(9);
    if (kind == 0) {
        ggml_tensor *logits = d.floats(F32, {24, tokens, 1, 1}, -8, 8), *scales = d.floats(F32, {3, 1, 1, 1});
        ggml_tensor *biases = d.floats(F32, {24, 1, 1, 1});
        const float epsilon = d.pick({1e-6f, 0.1f});
        return ggml_dsv4_hc_comb(d.ctx, logits, scales, biases, epsilon, d.between(1, 20));
    }
    ggml_tensor *streams = d.floats(F32, {width, count, tokens, 1});
    if (kind == 1) return ggml_dsv4_hc_pre_gated(d.ctx, streams, d.floats(F32, {width, count, tokens, 1}, -30, 30), 0.25);
    ggml_tensor *weights = d.floats(F32, {count, tokens, 1, 1});
    if (kind == 2) return ggml_dsv4_hc_pre(d.ctx, streams, weights);
    ggml_tensor *x = d.floats(F32, {width, tokens, 1, 1});
    return ggml_dsv4_hc_post(d.ctx, x, streams, weights, d.one_in(2) ? d.floats(F32, {count, count, tokens, 1}) : nullptr);
}

inline ggml_tensor *linear_algebra(Draft &d) {
    const Shape shape = {d.extent(90), d.extent(40), d.extent(2), d.extent(2)};
    if (d.one_in(2)) {
        ggml_tensor *a = d.floats(F32, shape);
        allow_for_matmul(d, F32, shape[1]);
        return ggml_out_prod(d.ctx, a, d.floats(F32, {d.extent(70), shape[1], shape[2] * d.between(1, 2), shape[3] * d.between(1, 2)}));
    }
    // Values this close to each other keep the matrix well conditioned.
    ggml_tensor *a = d.dense().floats(F32, {shape[1], shape[1], shape[2], shape[3]}, 0.95, 1.05);
    d.absolute = 1e-4;
    return ggml_solve_tri(d.ctx, a, d.dense().floats(F32, shape), true, true, false);
}

inline ggml_tensor *resized(Draft &d) {
    if (d.one_in(4)) {
        ggml_tensor *steps = d.floats(F32, {d.extent(5), 1, 1, 1}, 0, 1000);
        d.absolute = 1e-3;
        return ggml_timestep_embedding(d.ctx, steps, d.between(1, 70), 10000);
    }
    ggml_tensor *a = d.floats(d.one_in(8) ? F16 : F32, {d.between(1, 20), d.between(1, 6), d.between(1, 3), d.between(1, 2)});
    if (d.one_in(2)) {
        const Shape to = {d.extent(40), d.extent(12), d.extent(4), d.extent(2)};
        const uint32_t mode = d.pick<uint32_t>({0, 0, 1, 1 | GGML_SCALE_FLAG_ANTIALIAS, 2}) | (d.one_in(3) ? GGML_SCALE_FLAG_ALIGN_CORNERS : 0);
        if (mode & 0xff) d.absolute = 1e-4;
        return ggml_interpolate(d.ctx, a, to[0], to[1], to[2], to[3], mode);
    }
    int p[8];
    for (int i = 0; i < 8; i++) p[i] = d.one_in(2) ? 0 : d.between(0, std::min<int64_t>(3, a->ne[i / 2]));
    return d.pick({ggml_pad_ext, ggml_pad_ext_circular})(d.ctx, a, p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]);
}

// Small ops that fit no other recipe.
inline ggml_tensor *foreign(Draft &d) {
    ggml_tensor *a = any_floats(d);
    d.absolute = 1e-3;
    if (d.one_in(3)) return d.one_in(2) ? ggml_l2_norm(d.ctx, a, 1e-6) : ggml_leaky_relu(d.ctx, a, 0.1, false);
    return d.pick({ggml_sin, ggml_cos, ggml_mean, ggml_sum, ggml_cumsum})(d.ctx, a);
}

// Now and then a node gets a source or a parameter that a later ggml might give a meaning.
inline ggml_tensor *draw_node(Draft &d) {
    ggml_tensor *node = d.pick({binary, unary, with_constants, gated, along_rows, sorted, soft_max, rope, copy, copy, rearranged,
                                by_index, matmul, matmul, experts, attention, windowed, convolved, pooled_or_folded,
                                resized, lightning_indexer, top_k_mask, hyper_connection, linear_algebra, foreign})(d);
    if (!node) return nullptr;
    if (d.one_in(40)) node->src[d.between(6, GGML_MAX_SRC - 1)] = node->src[0];
    if (d.one_in(20) && node->op != GGML_OP_ROPE) node->op_params[d.between(10, 15)] = 1;
    d.guard();
    return node;
}
