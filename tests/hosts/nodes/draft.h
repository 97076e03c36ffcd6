// One random node in the making. A seed gives the same node twice: with dense operands for ggml's CPU backend,
// which misreads some views, and with the same values behind random views for the device.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "ggml-cpp.h"

using Shape = std::array<int64_t, 4>;
using Bytes = std::vector<uint8_t>;

// The standard's distributions differ between libraries, so a seed would not name one node everywhere.
struct Dice {
    std::mt19937_64 bits;

    int64_t between(int64_t low, int64_t high) { return low + bits() % (high - low + 1); }
    float real(float low, float high) { return low + (high - low) * (bits() >> 40) / float(1 << 24); }
    bool one_in(int count) { return bits() % count == 0; }
    template <class T>
    T pick(std::initializer_list<T> choices) {
        return choices.begin()[bits() % choices.size()];
    }
    template <class T>
    void shuffle(T *first, int64_t count) {
        for (int64_t i = 1; i < count; i++) std::swap(first[i], first[between(0, i)]);
    }
};

// Calls `visit(offset, number)` for each block of a tensor, in the order of a dense one.
template <class Visit>
void for_each_block(const ggml_tensor *tensor, Visit visit) {
    const size_t *strides = tensor->nb;
    const int64_t blocks = tensor->ne[0] / ggml_blck_size(tensor->type);
    size_t number = 0;
    for (int64_t w = 0; w < tensor->ne[3]; w++)
        for (int64_t z = 0; z < tensor->ne[2]; z++)
            for (int64_t y = 0; y < tensor->ne[1]; y++)
                for (int64_t x = 0; x < blocks; x++)
                    visit(x * strides[0] + y * strides[1] + z * strides[2] + w * strides[3], number++);
}

// Every weight format that the host can quantize to without an importance matrix, whether or not gyre supports it.
inline std::vector<ggml_type> quantized_types() {
    std::vector<ggml_type> types;
    for (int number = 0; number < GGML_TYPE_COUNT; number++) {
        const ggml_type type = ggml_type(number);
        const ggml_type_traits *traits = ggml_get_type_traits(type);
        if (traits->is_quantized && traits->to_float && !ggml_quantize_requires_imatrix(type)) types.push_back(type);
    }
    return types;
}

struct Draft : Dice {
    struct Operand {
        ggml_tensor *tensor;
        Bytes values;
    };

    // Draws only the views, so that both forms draw the rest alike.
    Dice views;
    bool has_views;
    ggml_context_ptr owner{ggml_init({64 * ggml_tensor_overhead() + ggml_graph_overhead(), nullptr, true})};
    ggml_context *ctx = owner.get();
    std::vector<Operand> operands;
    // A value may be off by `absolute`, and by `relative` times its size, on top of the rounding of its type.
    float absolute = 1e-5, relative = 1e-5;
    bool is_order_open = false;

    Draft(uint64_t seed, bool has_views) : Dice{std::mt19937_64(seed)}, views{std::mt19937_64(~seed)}, has_views(has_views) {}

    int64_t extent(int64_t most) { return one_in(60) ? 0 : one_in(3) ? 1 : between(1, most); }
    int64_t width(ggml_type type) {
        const int64_t block = ggml_blck_size(type);
        return block > 1 ? block * between(1, block < 256 ? 9 : 2) : one_in(3) ? 4 << between(0, 6) : extent(one_in(4) ? 300 : 20);
    }
    Shape shape(ggml_type type) { return {width(type), extent(6), extent(3), extent(3)}; }
    ggml_type float_type() { return one_in(3) ? pick({GGML_TYPE_F16, GGML_TYPE_F16, GGML_TYPE_BF16}) : GGML_TYPE_F32; }
    // The types that llama.cpp allows for a KV cache.
    ggml_type cache_type() {
        return one_in(3) ? pick({GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, GGML_TYPE_Q4_1, GGML_TYPE_Q5_0, GGML_TYPE_Q5_1, GGML_TYPE_IQ4_NL})
                         : pick({GGML_TYPE_F16, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_F32});
    }
    ggml_type weight_type() {
        static const std::vector<ggml_type> types = quantized_types();
        return one_in(3) ? types[bits() % types.size()] : cache_type();
    }

    // Values between `low` and `high`. Of every `hidden`, one is minus infinity.
    ggml_tensor *floats(ggml_type type, Shape shape, float low = -1, float high = 1, int hidden = 0) {
        std::vector<float> values(count(shape));
        for (float &value : values) value = hidden && one_in(hidden) ? -INFINITY : real(low, high);
        Bytes bytes(ggml_row_size(type, values.size()));
        if (type == GGML_TYPE_I32) {
            std::transform(values.begin(), values.end(), reinterpret_cast<int32_t *>(bytes.data()), [](float value) { return value * 999; });
        } else if (!values.empty()) {
            ggml_quantize_chunk(type, values.data(), bytes.data(), 0, values.size() / shape[0], shape[0], nullptr);
        }
        return operand(type, shape, bytes);
    }

    // F32 values between -1 and 1, no two of which are equal.
    ggml_tensor *distinct_floats(Shape shape) {
        Bytes bytes(count(shape) * sizeof(float));
        float *values = reinterpret_cast<float *>(bytes.data());
        for (int64_t i = 0; i < count(shape); i++) values[i] = 2 * (i + real(0, 0.5)) / count(shape) - 1;
        shuffle(values, count(shape));
        return operand(GGML_TYPE_F32, shape, bytes);
    }

    // Numbers below `limit`. Those of a row differ, if there are enough.
    ggml_tensor *indices(ggml_type type, Shape shape, int64_t limit) {
        const size_t size = ggml_type_size(type);
        Bytes bytes(count(shape) * size);
        std::vector<int64_t> numbers(limit);
        std::iota(numbers.begin(), numbers.end(), 0);
        for (int64_t i = 0; i < count(shape); i++) {
            if (i % shape[0] == 0) shuffle(numbers.data(), limit);
            std::memcpy(&bytes[i * size], &numbers[i % shape[0] % limit], size);
        }
        return operand(type, shape, bytes);
    }

    // Keeps the next operand dense, where ggml's constructor wants that.
    Draft &dense() { return is_next_dense = true, *this; }

    // Memory that belongs to no operand.
    void guard() { ggml_new_tensor_1d(ctx, GGML_TYPE_I8, 512); }

private:
    bool is_next_dense = false;

    static int64_t count(Shape shape) { return shape[0] * shape[1] * shape[2] * shape[3]; }

    ggml_tensor *operand(ggml_type type, Shape shape, const Bytes &values) {
        guard();
        const bool is_view = !std::exchange(is_next_dense, false) && has_views && views.one_in(2);
        operands.push_back({is_view ? view(type, shape) : ggml_new_tensor(ctx, type, 4, shape.data()), values});
        guard();
        return operands.back().tensor;
    }

    // A window of a larger tensor, at an offset, whose axes may lie in another order.
    ggml_tensor *view(ggml_type type, Shape shape) {
        int axes[4] = {0, 1, 2, 3};
        if (views.one_in(3)) views.shuffle(axes + 1, 3);
        if (views.one_in(8) && !ggml_is_quantized(type)) views.shuffle(axes, 4);
        Shape inner, outer;
        int64_t start[4];
        for (int axis = 0; axis < 4; axis++) {
            const int64_t spare = views.one_in(2) ? 0 : axis ? views.between(1, 2) : views.pick({1, 2, 3, 4, 8, 16});
            start[axis] = views.pick<int64_t>({0, spare, views.between(0, spare)});
            inner[axis] = shape[axes[axis]];
            outer[axis] = inner[axis] + spare * (axis ? 1 : ggml_blck_size(type));
        }
        ggml_tensor *whole = ggml_new_tensor(ctx, type, 4, outer.data());
        const size_t *strides = whole->nb, offset = count(shape) ? std::inner_product(start, start + 4, strides, size_t(0)) : 0;
        ggml_tensor *window = ggml_view_4d(ctx, whole, inner[0], inner[1], inner[2], inner[3], strides[1], strides[2], strides[3], offset);
        return ggml_permute(ctx, window, axes[0], axes[1], axes[2], axes[3]);
    }
};
