#include <gyre.h>
#include <stdio.h>

int main(void) {
    gyre_devices *devices = NULL;
    gyre_graph *graph = NULL;
    gyre_program *program = NULL;
    gyre_tensor x, y;
    float data[] = {1, 2, 3};
    const gyre_desc row = {.type = GYRE_TYPE_F32, .rank = 1, .shape = {3}};
    const gyre_param twice = {"factor", 2};
    const gyre_node node = {.op = "scale", .inputs = &x, .input_count = 1, .params = &twice, .param_count = 1};

    // Each call gives 0, GYRE_STATUS_OK, unless it fails.
    bool failed = gyre_devices_open(0, &devices) || gyre_graph_new(&graph);
    const gyre_device *best = gyre_devices_get(devices, 0);
    failed = failed
        || gyre_graph_input(graph, &row, &x)
        || gyre_graph_apply(graph, &node, &y)
        || gyre_graph_mark_output(graph, y)
        || gyre_program_compile(graph, &best, 1, &program)
        || gyre_program_write(program, x, data, sizeof data)
        || gyre_program_run(program)
        || gyre_program_read(program, y, data, sizeof data);
    if (failed) fprintf(stderr, "%s\n", gyre_last_error());
    else printf("%g %g %g\n", data[0], data[1], data[2]);

    gyre_program_free(program);
    gyre_graph_free(graph);
    gyre_devices_free(devices);
    return failed;
}
