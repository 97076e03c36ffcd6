#include <algorithm>
#include <cmath>

#include "model.h"

std::map<std::string, std::string> options;

namespace {

const char USAGE[] = R"(usage: GGML_BACKEND_PATH=PLUGIN sd COMMAND
  bits DEVICE GRAPH          run three steps, which must agree, and print a hash of each output
  compare DEVICE GRAPH       do the same, and print each output's error against the float model on the host's CPU
  time DEVICE STEPS GRAPH    print the least, median and greatest milliseconds of the steps after the third
A GRAPH is one of:
  z_image BLOCKS WIDTH TOKENS
                             blocks of Z-Image, and its last projection
  lora BLOCKS WIDTH TOKENS   the same with a LoRA that is applied at run time
  groups                     layers with several rotation groups
  outliers ROWS OUTPUTS      a layer whose input passes F16's range
  lacking                    ops that gyre lacks
Each step's graph is written over the last one, as the host does it, or elsewhere with --graphs=moving.
)";

// `words` are a graph's name and its arguments.
std::function<Tensors(Model &)> graph_named(const Arguments &words) {
    std::map<std::string, Graph> graphs = {
        {"z_image", z_image}, {"lora", z_image_with_lora}, {"groups", mixed_groups}, {"outliers", outliers}, {"lacking", lacking_ops},
    };
    graphs.insert(GENERATION.graphs.begin(), GENERATION.graphs.end());
    return [graph = graphs.at(words.at(0)), rest = Arguments(words.begin() + 1, words.end())](Model &model) { return graph(model, rest); };
}

Results repeat(const Arguments &arguments) {
    const auto graph = graph_named({arguments.begin() + 1, arguments.end()});
    Model model(arguments.at(0), true);
    const Results first = read(model.step(graph));
    for (int step = 1; step < 3; step++) {
        if (read(model.step(graph)) != first) fail("the steps differ");
    }
    print_bits(first);
    return first;
}

void bits(const Arguments &arguments) { repeat(arguments); }

void compare(const Arguments &arguments) {
    const Results found = repeat(arguments);
    Model model("CPU", false);
    const Results expected = read(model.step(graph_named({arguments.begin() + 1, arguments.end()})));
    for (size_t i = 0; i < found.size(); i++) {
        const float *values = reinterpret_cast<const float *>(found[i].data()), *end = values + found[i].size() / sizeof(float);
        if (!std::all_of(values, end, [](float value) { return std::isfinite(value); })) fail("a result is not finite");
        const float *wanted = reinterpret_cast<const float *>(expected[i].data());
        double errors = 0, squares = 0;
        // The float model may have only the last rows.
        for (const float *value = end - expected[i].size() / sizeof(float); value < end; value++, wanted++) {
            errors += std::pow(*value - *wanted, 2);
            squares += std::pow(*wanted, 2);
        }
        std::printf("nmse %g\n", errors / squares);
    }
}

void time_steps(const Arguments &arguments) {
    const auto graph = graph_named({arguments.begin() + 2, arguments.end()});
    Model model(arguments.at(0), true);
    std::vector<double> times;
    Tensors outputs;
    for (int step = -3; step < std::stoi(arguments.at(1)); step++) {
        const double time = milliseconds([&] { outputs = model.step(graph); });
        if (step >= 0) times.push_back(time);
    }
    std::sort(times.begin(), times.end());
    std::printf("milliseconds %.2f %.2f %.2f\n", times.at(0), times[times.size() / 2], times.back());
    print_bits(read(outputs));
}

} // namespace

int main(int count, char **words) {
    Arguments arguments;
    for (const std::string &word : Arguments(words + 1, words + count)) {
        const size_t sign = word.find('=');
        if (word.rfind("--", 0) == 0 && sign != word.npos) {
            options[word.substr(2, sign - 2)] = word.substr(sign + 1);
        } else {
            arguments.push_back(word);
        }
    }
    std::map<std::string, Command> commands = {{"bits", bits}, {"compare", compare}, {"time", time_steps}};
    commands.insert(GENERATION.commands.begin(), GENERATION.commands.end());
    if (arguments.size() < 2 || !commands.count(arguments[0])) fail(USAGE + std::string(GENERATION.usage));
    load_backends();
    commands.at(arguments[0])({arguments.begin() + 1, arguments.end()});
}
