// Ops by name, on numbers that can be checked by eye. Each parameter is set so that it shows in the result.

#include <math.h>

#include "check.h"

static const gyre_device *device;
static gyre_graph *graph;

static gyre_tensor constant(const gyre_desc *desc, const void *data, size_t bytes) {
    gyre_buffer *buffer;
    gyre_tensor tensor;
    OK(gyre_buffer_new(device, bytes, &buffer));
    OK(gyre_buffer_write(buffer, 0, data, bytes));
    OK(gyre_graph_input_in(graph, desc, buffer, 0, &tensor));
    gyre_buffer_free(buffer);
    return tensor;
}

#define VALUES(type, desc, ...) constant(desc, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}))
#define FLOATS(...) VALUES(float, DESC(F32, COUNT(((float[]){__VA_ARGS__}))), __VA_ARGS__)
#define GIVES(tensor, ...) gives(__LINE__, tensor, (float[]){__VA_ARGS__}, COUNT(((float[]){__VA_ARGS__})))
#define OP(...) apply(graph, NODE(__VA_ARGS__))

static void gives(int line, gyre_tensor result, const float *expected, size_t count) {
    result = OP("copy", INPUTS(result), PARAMS({"to", GYRE_TYPE_F32}));
    OK(gyre_graph_mark_output(graph, result));
    gyre_program *program = compile(graph, device);
    float found[count];
    OK(gyre_program_run(program));
    OK(gyre_program_read(program, result, found, sizeof found));
    gyre_program_free(program);
    for (size_t i = 0; i < count; i++) {
        if (fabsf(found[i] - expected[i]) <= 1e-4f) continue;
        fprintf(stderr, "line %d: value %zu is %g, not %g\n", line, i, found[i], expected[i]);
        exit(1);
    }
}

static gyre_tensor view(gyre_tensor source, const gyre_desc *desc) {
    OK(gyre_graph_view(graph, desc, source, 0, &source));
    return source;
}

static void maps(gyre_tensor x) {
    const gyre_tensor pair = FLOATS(2, -1);
    GIVES(OP("square", INPUTS(x)), 1, 4, 9, 16);
    GIVES(OP("scale", INPUTS(x), PARAMS({"factor", 2}, {"offset", -1})), 1, 3, 5, 7);
    GIVES(OP("clamp", INPUTS(x), PARAMS({"low", 2}, {"high", 3})), 2, 2, 3, 3);
    GIVES(OP("fill", INPUTS(pair), PARAMS({"value", 9})), 9, 9);
    GIVES(OP("add", INPUTS(x, pair)), 3, 1, 5, 3);
    GIVES(OP("sub", INPUTS(x), PARAMS({"halves", 1}, {"swapped", 1})), 2, 2);
    GIVES(OP("mul", INPUTS(x), PARAMS({"halves", 1})), 3, 8);
    GIVES(OP("div", INPUTS(x, pair)), 0.5, -2, 1.5, -4);
    GIVES(OP("gated_relu", INPUTS(pair, pair)), 4, 0);
    GIVES(OP("clamped_swiglu", INPUTS(x, x), PARAMS({"sharpness", 0}, {"limit", 3}, {"offset", 1})), 1, 3, 6, 6);
    GIVES(OP("situ", INPUTS(FLOATS(99, 99), FLOATS(99, -99)), PARAMS({"gate_cap", 2}, {"cap", 3})), 6, -6);
}

static void rows(gyre_tensor x) {
    GIVES(OP("rms_norm", INPUTS(x), PARAMS({"epsilon", 8.5})), 0.25, 0.5, 0.75, 1);
    GIVES(OP("layer_norm", INPUTS(x), PARAMS({"epsilon", 2.75})), -0.75, -0.25, 0.25, 0.75);
    GIVES(OP("sum_rows", INPUTS(x)), 10);
    GIVES(OP("softmax", INPUTS(FLOATS(1, 2), FLOATS(0, -1), FLOATS(logf(4))),
             PARAMS({"scale", logf(2)}, {"mask", 1}, {"sinks", 1})),
          2 / (6 + 4 / expf(1)), 4 / expf(1) / (6 + 4 / expf(1)));
    GIVES(OP("argsort", INPUTS(x), PARAMS({"descending", 1}, {"count", 2})), 3, 2);

    const gyre_tensor unit = FLOATS(1, 0, 0, 0), at = VALUES(int32_t, DESC(I32, 4), 1, 2, 3, 4);
    const gyre_tensor first = view(at, DESC(I32, 1));
    GIVES(OP("rope_adjacent", INPUTS(unit, first), PARAMS({"pairs", 2}, {"base", 100}, {"magnitude", 2})),
          2 * cosf(1), 2 * sinf(1), 0, 0);
    GIVES(OP("rope_halves", INPUTS(unit, first), PARAMS({"pairs", 2}, {"base", 100}, {"frequency_scale", 0.5})),
          cosf(0.5), 0, sinf(0.5), 0);
    GIVES(OP("rope_sections", INPUTS(unit, at), PARAMS({"pairs", 2}, {"base", 100}, {"sections", 0}, {"sections", 2})),
          cosf(2), 0, sinf(2), 0);
}

static void products_and_moves(gyre_tensor x) {
    const gyre_tensor square = view(x, DESC(F32, 2, 2)), pair = FLOATS(1, -2), one = VALUES(int32_t, DESC(I32, 1), 1);
    GIVES(OP("matmul", INPUTS(square, pair)), -3, -5);
    GIVES(OP("matmul_id", INPUTS(view(x, DESC(F32, 2, 1, 2)), pair, one)), -5);
    const gyre_tensor packed = OP("quantize_convrot", INPUTS(FLOATS(2, 2, 2, 2)), PARAMS({"group", 4}));
    GIVES(OP("matmul_int8", INPUTS(VALUES(int8_t, DESC(I8, 4), 1, 2, 3, 4), packed, FLOATS(0.5))), 10);

    GIVES(OP("get_rows", INPUTS(square, one)), 3, 4);
    GIVES(OP("add_rows", INPUTS(pair, square, one)), 4, 2);
    GIVES(OP("set_rows", INPUTS(pair, one, VALUES(float, DESC(F32, 2, 2), 5, 6, 7, 8))), 5, 6, 1, -2);
    GIVES(OP("repeat", INPUTS(pair), PARAMS({"shape", 2}, {"shape", 2})), 1, -2, 1, -2);
    GIVES(OP("concat", INPUTS(square, pair), PARAMS({"axis", 1})), 1, 2, 3, 4, 1, -2);

    gyre_tensor flat;
    const gyre_tensor transposed = view(x, &(gyre_desc){GYRE_TYPE_F32, 2, {2, 2}, {8, 4}});
    OK(gyre_graph_apply_into(graph, NODE("copy", INPUTS(transposed), PARAMS({"to", GYRE_TYPE_F16})), DESC(F16, 4), &flat));
    gyre_desc desc;
    OK(gyre_graph_desc(graph, flat, &desc));
    EXPECT(desc.type == GYRE_TYPE_F16 && desc.rank == 1 && desc.shape[0] == 4 && desc.strides[0] == 2);
    GIVES(flat, 1, 3, 2, 4);
}

static void images(gyre_tensor x) {
    const gyre_tensor square = view(x, DESC(F32, 2, 2)), pair = FLOATS(1, -2);
    GIVES(OP("convolution", INPUTS(pair, x, FLOATS(10)), PARAMS({"size", 2}, {"stride", 2}, {"padding", 1}, {"bias", 1})),
          8, 6, 14);
    GIVES(OP("unfold_line", INPUTS(x), PARAMS({"size", 2}, {"dilation", 2})), 1, 3, 2, 4);
    GIVES(OP("unfold_plane", INPUTS(square), PARAMS({"size", 1}, {"size", 2}, {"to", GYRE_TYPE_F16})), 1, 3, 2, 4);
    GIVES(OP("unfold_volume", INPUTS(view(x, DESC(F32, 2, 1, 1, 2))), PARAMS({"channels", 2})), 1, 3, 2, 4);
    GIVES(OP("pad", INPUTS(pair), PARAMS({"shape", 4}, {"start", 1})), 0, 1, -2, 0);
    GIVES(OP("pad_wrapped", INPUTS(pair), PARAMS({"shape", 3}, {"start", -1})), -2, 1, -2);
    GIVES(OP("upscale", INPUTS(pair), PARAMS({"shape", 4})), 1, 1, -2, -2);
    GIVES(OP("group_norm", INPUTS(view(x, DESC(F32, 1, 1, 4))), PARAMS({"groups", 2}, {"epsilon", 0.75})),
          -0.5, 0.5, -0.5, 0.5);
    GIVES(OP("timesteps", INPUTS(FLOATS(1)), PARAMS({"width", 4}, {"max_period", 4})),
          cosf(1), cosf(0.5), sinf(1), sinf(0.5));
}

// Two tokens, through a state of one value that starts at 10.
static void recurrences(gyre_tensor x) {
    GIVES(OP("ssm_conv", INPUTS(x, FLOATS(1, 0, 10))), 31, 42);
    const gyre_tensor ones = VALUES(float, DESC(F32, 1, 1, 2), 1, 1), halves = VALUES(float, DESC(F32, 1, 1, 2), 0.5, 0.5);
    gyre_tensor states, y = OP("gated_linear_attention", INPUTS(ones, ones, view(x, DESC(F32, 1, 1, 2)), halves, FLOATS(10)),
                               PARAMS({"scale", 2}, {"snapshots", 2}));
    GIVES(y, 12, 10);
    OK(gyre_graph_result(graph, y, 1, &states));
    GIVES(states, 5, 6);
    OK(gyre_device_supports(device, graph, states));
    INVALID(gyre_graph_result(graph, y, 2, &states), "has no result number 2");
}

int main(void) {
    gyre_devices *devices;
    OK(gyre_devices_open(1, &devices));
    device = gyre_devices_get(devices, 0);
    void (*const groups[])(gyre_tensor) = {maps, rows, products_and_moves, images, recurrences};
    for (size_t i = 0; i < COUNT(groups); i++) {
        graph = new_graph();
        groups[i](FLOATS(1, 2, 3, 4));
        gyre_graph_free(graph);
    }

    // The test holds this list of ops against the manual.
    graph = new_graph();
    INVALID(gyre_graph_apply(graph, NODE("", INPUTS(0)), &(gyre_tensor){0}), "there are ");
    puts(strstr(gyre_last_error(), "there are ") + strlen("there are "));
    gyre_graph_free(graph), gyre_devices_free(devices);
}
