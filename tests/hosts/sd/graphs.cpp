// The graphs that both generations write.
#include <cmath>

#include "model.h"

namespace {

constexpr int64_t HEAD = 128, TIMESTEP_WIDTH = 256, PATCH_VALUES = 64;
// Z-Image keeps keys, values and the input of its widest layer in F16's range with this.
constexpr float PRESCALE = 1.0f / 128;

// `x` is [HEAD, heads, tokens], and `table` [2, 2, HEAD / 2, tokens]: a matrix for each pair.
ggml_tensor *rope(Builder &builder, ggml_tensor *x, ggml_tensor *table) {
    if (ggml_tensor *fused = fused_rope(builder, x, table)) return fused;
    ggml_context *ctx = builder.ctx;
    const int64_t heads = x->ne[1], tokens = x->ne[2];
    auto split = [&](ggml_tensor *pairs) { return ggml_cont(ctx, ggml_permute(ctx, pairs, 3, 0, 1, 2)); };
    auto half = [&](ggml_tensor *both, int index) {
        return ggml_view_3d(ctx, both, both->ne[0], both->ne[1], both->ne[2], both->nb[1], both->nb[2], index * both->nb[3]);
    };
    x = split(ggml_reshape_4d(ctx, ggml_cont(ctx, ggml_permute(ctx, x, 0, 2, 1, 3)), 2, HEAD / 2, tokens, heads));
    table = split(table);
    auto term = [&](int index) {
        ggml_tensor *values = ggml_reshape_4d(ctx, half(x, index), 1, HEAD / 2, tokens, heads);
        return ggml_mul(ctx, ggml_repeat_4d(ctx, values, 2, HEAD / 2, tokens, heads), half(table, index));
    };
    return ggml_reshape_3d(ctx, ggml_add_inplace(ctx, term(0), term(1)), HEAD, tokens, heads);
}

// With `has_lora`, its linears have branches that read their unrotated inputs.
ggml_tensor *z_image_block(Model &model, ggml_tensor *x, ggml_tensor *table, ggml_tensor *timestep, bool has_lora) {
    ggml_context *ctx = model.builder.ctx;
    const int64_t width = x->ne[0], tokens = x->ne[1], heads = width / HEAD, hidden = (width * 8 / 3 + 255) / 256 * 256;
    auto norm = [&](ggml_tensor *y, float epsilon = 1e-5f) {
        return weigh(model.builder, ggml_rms_norm(ctx, y, epsilon), model.noise(y->ne[0], 1, 0.2f, 1));
    };
    auto linear = [&](ggml_tensor *input, int64_t outputs, float prescale = 1) {
        ggml_tensor *y = model.linear(input, outputs, 256, prescale);
        if (!has_lora) return y;
        auto scaled = [&](ggml_tensor *z, float factor) { return factor == 1 ? z : ggml_scale(ctx, z, factor); };
        auto matmul = [&](ggml_tensor *w, ggml_tensor *z) { return scaled(ggml_mul_mat(ctx, w, scaled(z, prescale)), 1 / prescale); };
        ggml_tensor *down = matmul(model.noise(input->ne[0], 8, 2 / std::sqrt(input->ne[0])), input);
        return ggml_add_inplace(ctx, y, ggml_scale_inplace(ctx, matmul(model.noise(8, outputs), down), 0.5f));
    };

    ggml_tensor *modulation = ggml_mul_mat(ctx, model.noise(TIMESTEP_WIDTH, 4 * width, 0.1f), timestep);
    modulation = ggml_add_inplace(ctx, modulation, model.noise(4 * width, 1, 0.1f));
    auto chunk = [&](int index) { return ggml_cont(ctx, ggml_view_1d(ctx, modulation, width, index * width * sizeof(float))); };
    auto modulated = [&](int index) {
        ggml_tensor *normed = norm(x);
        return ggml_add(ctx, normed, ggml_mul(ctx, normed, ggml_reshape_3d(ctx, chunk(index), width, 1, 1)));
    };
    auto add_gated = [&](ggml_tensor *y, int index) { x = ggml_add(ctx, ggml_mul(ctx, norm(y), ggml_tanh(ctx, chunk(index))), x); };

    ggml_tensor *qkv = ggml_reshape_3d(ctx, linear(modulated(0), 3 * width), HEAD, 3 * heads, tokens);
    auto part = [&](int index) { return ggml_view_3d(ctx, qkv, HEAD, heads, tokens, qkv->nb[1], qkv->nb[2], index * heads * qkv->nb[1]); };
    ggml_tensor *q = rope(model.builder, norm(part(0), 1e-6f), table);
    ggml_tensor *k = ggml_cast(ctx, ggml_scale(ctx, rope(model.builder, norm(part(1), 1e-6f), table), PRESCALE), GGML_TYPE_F16);
    ggml_tensor *v = attention_values(model.builder, part(2), PRESCALE);
    ggml_tensor *attended = ggml_flash_attn_ext(ctx, q, k, v, nullptr, 1 / std::sqrt(HEAD) / PRESCALE, 0, 0);
    if (!ggml_backend_supports_op(model.backend.get(), attended)) fail("the device refuses flash attention");
    // The precision of the sums, whose setter each ggml names differently.
    attended->op_params[3] = GGML_PREC_F32;
    attended = ggml_scale(ctx, attended, 1 / PRESCALE);
    attended = ggml_view_3d(ctx, attended, HEAD, heads, tokens, attended->nb[1], attended->nb[2], 0);
    add_gated(linear(ggml_reshape_2d(ctx, attended, width, tokens), width), 1);

    ggml_tensor *input = modulated(2), *gate = linear(input, hidden), *up = linear(input, hidden);
    add_gated(linear(ggml_swiglu_split(ctx, gate, up), width, PRESCALE), 3);
    return x;
}

Tensors z_image_blocks(Model &model, const Arguments &sizes, bool has_lora) {
    const int64_t blocks = std::stoi(sizes.at(0)), width = std::stoi(sizes.at(1)), tokens = std::stoi(sizes.at(2));
    ggml_tensor *x = model.noise(width, tokens), *timestep = model.input(TIMESTEP_WIDTH, 1);
    ggml_tensor *table = ggml_reshape_4d(model.builder.ctx, model.input(2 * HEAD, tokens), 2, 2, HEAD / 2, tokens);
    for (int64_t block = 0; block < blocks; block++) x = z_image_block(model, x, table, timestep, has_lora);
    return {ggml_mul_mat(model.builder.ctx, model.noise(width, PATCH_VALUES), x)};
}

} // namespace

Tensors z_image(Model &model, const Arguments &sizes) { return z_image_blocks(model, sizes, false); }

Tensors z_image_with_lora(Model &model, const Arguments &sizes) { return z_image_blocks(model, sizes, true); }

// Each layer has a group of its own, and the last two share their input.
Tensors mixed_groups(Model &model, const Arguments &) {
    ggml_tensor *narrow = model.linear(model.linear(model.noise(48, 5), 2688, 16), 48, 64, 1, true);
    ggml_tensor *wide = ggml_silu(model.builder.ctx, model.noise(5376, 5));
    ggml_tensor *coarse = model.linear(wide, 40, 256);
    return {narrow, coarse, model.linear(wide, 40, 64, 0.25f, true)};
}

// Z-Image's widest layer, with a few channels beyond the range of F16. The float model takes only the last rows.
Tensors outliers(Model &model, const Arguments &sizes) {
    ggml_context *ctx = model.builder.ctx;
    const int64_t width = 10240, rows = std::stoi(sizes.at(0)), outputs = std::stoi(sizes.at(1)), kept = std::min<int64_t>(rows, 11);
    auto value = [&](int64_t at) { return model.uniform() + (at % width % 3001 == 7 ? 1e5f : 0); };
    ggml_tensor *x = model.weight(GGML_TYPE_F32, width, rows, value);
    if (!model.is_quantized) x = ggml_view_2d(ctx, x, width, kept, x->nb[1], (rows - kept) * x->nb[1]);
    ggml_tensor *plain = model.linear(x, outputs, 256);
    return {plain, model.linear(x, outputs, 256, PRESCALE)};
}

// Gives a node a parameter that ggml ignores and gyre does not know, so gyre lacks it whatever ops it gains.
ggml_tensor *lacking(ggml_tensor *node) {
    node->op_params[15] = 1;
    return node;
}

// Ops that gyre lacks between ones that it has. The first two work in place, and the second on a part.
Tensors lacking_ops(Model &model, const Arguments &) {
    ggml_context *ctx = model.builder.ctx;
    ggml_tensor *x = lacking(ggml_leaky_relu(ctx, ggml_scale(ctx, model.noise(12, 10), 3), 0.2f, true));
    x = lacking(ggml_acc_inplace(ctx, x, ggml_sqr(ctx, model.noise(5, 4)), x->nb[1], x->nb[2], x->nb[3], x->nb[1] + 8));
    ggml_tensor *skip = ggml_scale(ctx, ggml_neg(ctx, x), 2);
    ggml_tensor *inner = ggml_view_2d(ctx, skip, 9, 7, skip->nb[1], skip->nb[1] + 4);
    ggml_tensor *stretched = lacking(ggml_interpolate(ctx, inner, 12, 10, 1, 1, GGML_SCALE_MODE_BILINEAR));
    return {ggml_add(ctx, ggml_mul(ctx, stretched, x), skip)};
}
