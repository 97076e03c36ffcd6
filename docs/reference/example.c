// Three layers through gyre's C API, each checked against plain C.
//
//     export PKG_CONFIG_PATH=$PREFIX/lib/pkgconfig
//     cc example.c -o example $(pkg-config --cflags --libs gyre) -lm -Wl,-rpath,$PREFIX/lib

#include <gyre.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

static void check(gyre_status status) {
    if (status != GYRE_STATUS_OK) {
        fprintf(stderr, "gyre: %s\n", gyre_last_error());
        exit(1);
    }
}

// Shapes are innermost first, so a C array's sizes come in reverse.
static gyre_tensor input(gyre_graph *graph, gyre_type type, size_t a, size_t b, size_t c, size_t d) {
    gyre_tensor tensor;
    check(gyre_graph_input(graph, &(gyre_desc){.type = type, .rank = 4, .shape = {a, b, c, d}}, &tensor));
    return tensor;
}

// Adds `node` as the graph's one output, and compiles for the first device that runs it.
static gyre_program *compile(gyre_graph *graph, gyre_node node, const gyre_devices *devices, gyre_tensor *result) {
    check(gyre_graph_apply(graph, &node, result));
    check(gyre_graph_mark_output(graph, *result));
    for (size_t i = 0; i < gyre_devices_count(devices); i++) {
        const gyre_device *device = gyre_devices_get(devices, i);
        if (gyre_device_supports(device, graph, *result) == GYRE_STATUS_OK) {
            gyre_program *program;
            check(gyre_program_compile(graph, &device, 1, &program));
            printf("%s runs on %s\n", node.op, gyre_device_name(device));
            return program;
        }
        fprintf(stderr, "%s\n", gyre_last_error());
    }
    fprintf(stderr, "%s has no device\n", node.op);
    exit(1);
}

static float noise(void) {
    return 2.0f * (float)rand() / (float)RAND_MAX - 1.0f;
}

static void fill(void *floats, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof(float); i++) ((float *)floats)[i] = noise();
}

// Stops unless the distance between two arrays is within `tolerance` of the expected one's length.
static void compare(const void *found, const void *expected, size_t bytes, double tolerance) {
    const float *a = found, *b = expected;
    double distance = 0, length = 0;
    for (size_t i = 0; i < bytes / sizeof(float); i++) {
        distance = hypot(distance, a[i] - b[i]);
        length = hypot(length, b[i]);
    }
    printf("    relative error %.1e\n", distance / length);
    if (!(distance <= tolerance * length)) exit(1);
}

// What a ConvRot checkpoint holds: a row of weights, rotated in groups of 64 and then quantized. Gives its scale.
static float rotate_and_quantize(const float *row, int width, int8_t *quants) {
    float rotated[width], largest = 0;
    for (int i = 0; i < width; i++) rotated[i] = row[i] / 8;
    for (int stride = 1; stride < 64; stride *= 4) {
        for (int i = 0; i < width; i++) {
            if (i / stride % 4 != 0) continue;
            const float v[4] = {rotated[i], rotated[i + stride], rotated[i + 2 * stride], rotated[i + 3 * stride]};
            for (int j = 0; j < 4; j++) rotated[i + j * stride] = v[0] + v[1] + v[2] + v[3] - 2 * v[3 - j];
        }
    }
    for (int i = 0; i < width; i++) largest = fmaxf(largest, fabsf(rotated[i]));
    for (int i = 0; i < width; i++) quants[i] = (int8_t)lrintf(rotated[i] / largest * 127);
    return largest / 127;
}

static void convrot_linear(const gyre_devices *devices) {
    enum { K = 128, N = 24, ROWS = 3 };
    float weights[N][K], scales[N], bias[N], x[ROWS][K], y[ROWS][N], expected[ROWS][N];
    int8_t quants[N][K];
    fill(weights, sizeof weights);
    fill(bias, sizeof bias);
    for (int n = 0; n < N; n++) scales[n] = rotate_and_quantize(weights[n], K, quants[n]);

    gyre_graph *graph;
    check(gyre_graph_new(&graph));
    gyre_tensor result, inputs[] = {
        input(graph, GYRE_TYPE_I8, K, N, 1, 1),
        input(graph, GYRE_TYPE_F32, K, ROWS, 1, 1),
        input(graph, GYRE_TYPE_F32, N, 1, 1, 1),
        input(graph, GYRE_TYPE_F32, N, 1, 1, 1),
    };
    const gyre_param params[] = {{"group", 64}};
    const gyre_node node = {"matmul_int8", inputs, COUNT(inputs), params, COUNT(params)};
    gyre_program *program = compile(graph, node, devices, &result);
    gyre_graph_free(graph);

    // The weights are written once, and the program runs many times.
    check(gyre_program_write(program, inputs[0], quants, sizeof quants));
    check(gyre_program_write(program, inputs[2], scales, sizeof scales));
    check(gyre_program_write(program, inputs[3], bias, sizeof bias));
    for (int run = 0; run < 2; run++) {
        fill(x, sizeof x);
        check(gyre_program_write(program, inputs[1], x, sizeof x));
        check(gyre_program_run(program));
        check(gyre_program_read(program, result, y, sizeof y));

        for (int row = 0; row < ROWS; row++) {
            for (int n = 0; n < N; n++) {
                expected[row][n] = bias[n];
                for (int k = 0; k < K; k++) expected[row][n] += weights[n][k] * x[row][k];
            }
        }
        compare(y, expected, sizeof y, 0.02); // Both operands were rounded to 8 bits.
    }
    gyre_program_free(program);
}

static void w4a8_experts(const gyre_devices *devices) {
    enum { K = 64, N = 16, GROUP = 32, EXPERTS = 4, USED = 2, TOKENS = 3 };
    const int32_t chosen[TOKENS][USED] = {{0, 3}, {2, 1}, {3, 2}};
    float scales[EXPERTS][N][K / GROUP], x[TOKENS][K], y[TOKENS][USED][N], expected[TOKENS][USED][N] = {0};
    uint8_t quants[EXPERTS][N][K / 2];
    fill(scales, sizeof scales);
    fill(x, sizeof x);
    for (size_t i = 0; i < sizeof quants; i++) ((uint8_t *)quants)[i] = (uint8_t)rand();

    gyre_graph *graph;
    check(gyre_graph_new(&graph));
    gyre_tensor result, inputs[] = {
        input(graph, GYRE_TYPE_U8, K / 2, N, EXPERTS, 1),
        input(graph, GYRE_TYPE_F32, K, 1, TOKENS, 1),
        input(graph, GYRE_TYPE_F32, K / GROUP, N, EXPERTS, 1),
        input(graph, GYRE_TYPE_I32, USED, TOKENS, 1, 1),
    };
    const gyre_param params[] = {{"group", GROUP}, {"experts", true}};
    const gyre_node node = {"w4a8", inputs, COUNT(inputs), params, COUNT(params)};
    gyre_program *program = compile(graph, node, devices, &result);
    gyre_graph_free(graph);

    check(gyre_program_write(program, inputs[0], quants, sizeof quants));
    check(gyre_program_write(program, inputs[1], x, sizeof x));
    check(gyre_program_write(program, inputs[2], scales, sizeof scales));
    check(gyre_program_write(program, inputs[3], chosen, sizeof chosen));
    check(gyre_program_run(program));
    check(gyre_program_read(program, result, y, sizeof y));
    gyre_program_free(program);

    for (int token = 0; token < TOKENS; token++) {
        for (int use = 0; use < USED; use++) {
            const int expert = chosen[token][use];
            for (int n = 0; n < N; n++) {
                for (int k = 0; k < K; k++) {
                    // Of each 32 weights, the first 16 are low nibbles. The zero point is 8.
                    const int code = quants[expert][n][k / 32 * 16 + k % 16] >> (k % 32 / 16 * 4) & 15;
                    expected[token][use][n] += (float)(code - 8) * scales[expert][n][k / GROUP] * x[token][k];
                }
            }
        }
    }
    compare(y, expected, sizeof y, 0.01); // The activations were rounded to 8 bits.
}

// One new token for each of two sequences, whose keys and values lie in scattered pages of one cache.
static void paged_attention(const gyre_devices *devices) {
    enum { WIDTH = 64, HEADS = 4, CACHE_HEADS = 2, PAGE = 4, ROWS = 6 * PAGE, SEQUENCES = 2, PAGES = 3 };
    const int32_t table[SEQUENCES][PAGES] = {{4, 0, 2}, {5, 1, -1}}, lengths[SEQUENCES] = {11, 6};
    const float scale = 1 / sqrtf(WIDTH);
    float queries[SEQUENCES][HEADS][WIDTH], keys[CACHE_HEADS][ROWS][WIDTH], values[CACHE_HEADS][ROWS][WIDTH];
    float y[SEQUENCES][HEADS][WIDTH], expected[SEQUENCES][HEADS][WIDTH] = {0};
    fill(queries, sizeof queries);
    fill(keys, sizeof keys);
    fill(values, sizeof values);

    // A cache outlives any one program, so it gets a buffer of its own.
    gyre_buffer *cache;
    check(gyre_buffer_new(gyre_devices_get(devices, 0), sizeof keys + sizeof values, &cache));
    check(gyre_buffer_write(cache, 0, keys, sizeof keys));
    check(gyre_buffer_write(cache, sizeof keys, values, sizeof values));

    gyre_graph *graph;
    check(gyre_graph_new(&graph));
    gyre_tensor result, inputs[5];
    const gyre_desc half = {.type = GYRE_TYPE_F32, .rank = 3, .shape = {WIDTH, ROWS, CACHE_HEADS}};
    inputs[0] = input(graph, GYRE_TYPE_F32, WIDTH, 1, HEADS, SEQUENCES);
    check(gyre_graph_input_in(graph, &half, cache, 0, &inputs[1]));
    check(gyre_graph_input_in(graph, &half, cache, sizeof keys, &inputs[2]));
    inputs[3] = input(graph, GYRE_TYPE_I32, PAGES, SEQUENCES, 1, 1);
    inputs[4] = input(graph, GYRE_TYPE_I32, SEQUENCES, 1, 1, 1);
    const gyre_param params[] = {{"scale", scale}, {"causal", true}, {"page_size", PAGE}, {"key_counts", true}};
    const gyre_node node = {"attention", inputs, COUNT(inputs), params, COUNT(params)};
    gyre_program *program = compile(graph, node, devices, &result);
    gyre_graph_free(graph);

    check(gyre_program_write(program, inputs[0], queries, sizeof queries));
    check(gyre_program_write(program, inputs[3], table, sizeof table));
    check(gyre_program_write(program, inputs[4], lengths, sizeof lengths));
    check(gyre_program_run(program));
    check(gyre_program_read(program, result, y, sizeof y));
    gyre_program_free(program);
    gyre_buffer_free(cache);

    for (int s = 0; s < SEQUENCES; s++) {
        for (int head = 0; head < HEADS; head++) {
            const int shared = head / (HEADS / CACHE_HEADS);
            float total = 0;
            for (int position = 0; position < lengths[s]; position++) {
                const int row = table[s][position / PAGE] * PAGE + position % PAGE;
                float score = 0;
                for (int i = 0; i < WIDTH; i++) score += queries[s][head][i] * keys[shared][row][i];
                const float weight = expf(scale * score);
                for (int i = 0; i < WIDTH; i++) expected[s][head][i] += weight * values[shared][row][i];
                total += weight;
            }
            for (int i = 0; i < WIDTH; i++) expected[s][head][i] /= total;
        }
    }
    compare(y, expected, sizeof y, 0.002); // Tensor cores may round the operands to F16.
}

int main(void) {
    gyre_devices *devices;
    check(gyre_devices_open(0, &devices));
    convrot_linear(devices);
    w4a8_experts(devices);
    paged_attention(devices);
    gyre_devices_free(devices);
    puts("All three layers are right.");
}
