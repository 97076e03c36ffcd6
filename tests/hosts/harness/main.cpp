#include <map>

#include "harness.h"

static const char USAGE[] = R"(usage: GGML_BACKEND_PATH=PLUGIN harness COMMAND
  devices                    list the devices, and load the plugin a second time
  copy PLUGIN                name the devices of a second plugin file, loaded with GYRE_DEVICES unset
  linear f32 DEVICE CASE...  run ConvRot linears on F32 activations
  linear packed DEVICE CASE...
                             pack the activations first
  linear PACKER DEVICE CASE...
                             pack on the device PACKER, with ggml's scheduler between the two
  supports DEVICE            ask about good and bad nodes
  failures DEVICE            make requests that cannot succeed
  unmarked DEVICE            run a graph with a node that is not marked for computing
  transfers DEVICE           write, fill and read parts of a tensor
  background DEVICE          order two backends with events, through pinned memory
  repeats DEVICE             run one graph again and again, editing it in place
  aborts DEVICE              stop a graph through the abort callback
  endure DEVICE KIND N       run N graphs of changing shape, N loads of a model, N graphs on each of four threads,
                             or exit with N backends busy: KIND is graphs, loads, threads or exit
  faults DEVICE              fail each call to a simulated card in turn
  planning DEVICE TOKENS LAYERS...
                             time the planning of graphs of these sizes
  weights DEVICE TYPE K N reads|all
                             multiply by a matrix, read it back and, with all, write it in every way
A CASE is a folder with the text file shape (K N M G) and the raw files x, weight, weight_scale and maybe bias.
The raw files y and packed are written there.)";

static void devices(const Arguments &) {
    static const char *const TYPES[] = {"CPU", "GPU", "IGPU", "ACCEL"};
    std::printf("longest name: %d\n", GGML_MAX_NAME);
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        ggml_backend_dev_props properties;
        ggml_backend_dev_get_props(device, &properties);
        std::printf("%s: %s of %s, %s memory\n", properties.name, TYPES[properties.type],
                    ggml_backend_reg_name(ggml_backend_dev_backend_reg(device)),
                    ggml_backend_buft_is_host(ggml_backend_dev_buffer_type(device)) ? "host" : "own");
    }
    if (ggml_backend_reg_t first = ggml_backend_reg_by_name("GYRE")) {
        const bool same = ggml_backend_load(std::getenv("GGML_BACKEND_PATH")) == first;
        std::printf("second load: %s registry\n", same ? "same" : "another");
    }
}

static void copy(const Arguments &arguments) {
    unsetenv("GYRE_DEVICES");
    ggml_backend_reg_t registry = ggml_backend_load(arguments.at(0).c_str());
    if (!registry) fail("cannot load " + arguments.at(0));
    for (size_t i = 0; i < ggml_backend_reg_dev_count(registry); i++) {
        std::printf("%s\n", ggml_backend_dev_name(ggml_backend_reg_dev_get(registry, i)));
    }
}

int main(int count, char **words) {
    const std::map<std::string, void (*)(const Arguments &)> commands = {
        {"devices", devices},   {"copy", copy},         {"linear", linear},       {"supports", supports},
        {"failures", failures}, {"unmarked", unmarked}, {"transfers", transfers}, {"background", background},
        {"repeats", repeats},   {"aborts", aborts},     {"weights", weights},     {"endure", endure},
        {"faults", faults},     {"planning", planning},
    };
    if (count < 2 || !commands.count(words[1])) fail(USAGE);
    load_backends();
    commands.at(words[1])(Arguments(words + 2, words + count));
}
