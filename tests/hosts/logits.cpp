// Runs a model through libllama's public interface: a prompt, and then single tokens. It reports where the nodes
// ran and how far the logits are from an earlier run's, one fact a line, and the tests verify it.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <numeric>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "llama-cpp.h"

static const char USAGE[] = R"(usage: logits --model FILE [OPTION VALUE]...
  --device NAMES     the devices to use, or none for the host's CPU; without it llama.cpp chooses
  --split MODE       how to divide the model between them: layer, row or tensor
  --shares NUMBERS   in what proportions
  --rpc SERVERS      add the devices of these RPC servers, through the backend that GGML_BACKEND_PATH names
  --batch N          how many of the prompt's tokens run at a time
  --layers N         how many layers to offload, the output layer included
  --on-cpu PATTERN   keep the matching weights on the CPU, as --n-cpu-moe does
  --moe-cache MIB    cache experts from the CPU on the device, as --moe-cache-mib does
  --cpu-share N      leave N percent of that cache's misses to the CPU
  --flash on|off     flash attention; without it llama.cpp chooses
  --cache TYPE       the type of the KV cache
  --text FILE        take the tokens from a text, and not from a seeded generator
  --prompt N         tokens in the prompt (40)
  --singles N        tokens decoded one by one after it (4)
  --sequences N      run N prompts together; then the first is copied, and all of them decode together
  --drafts N         follow each single token with N others, and take those back, as speculative decoding does
  --greedy on        let each of those be the model's own choice, and print them as text
  --then-load PLUGIN load another plugin file, with GYRE_DEVICES unset
  --write FILE       save the logits of every token
  --against FILE     print the KL divergence and the normalized mean squared error from saved logits)";

[[noreturn]] static void fail(const std::string &why) {
    std::fprintf(stderr, "logits: %s\n", why.c_str());
    std::exit(1);
}

// Reads the scheduler's own account of a graph, which it logs one piece to a call.
struct Placement {
    std::string backend;
    std::map<std::string, int> counts;

    static void log(ggml_log_level level, const char *text, void *self) {
        Placement &placement = *static_cast<Placement *>(self);
        char word[64];
        if (std::sscanf(text, " ## SPLIT #%*d: %63s", word) == 1) {
            placement.backend = word;
            placement.counts[placement.backend + " splits"]++;
        } else if (std::sscanf(text, "node #%*d ( %63[^)]", word) == 1) {
            placement.counts[placement.backend + " " + word]++;
        } else if (level != GGML_LOG_LEVEL_DEBUG) {
            std::fputs(text, stderr);
        }
    }

    // A graph that llama.cpp reuses is not scheduled again, and prints nothing.
    void print(const char *phase) {
        for (const auto &[what, count] : counts) std::printf("%s %s %d\n", phase, what.c_str(), count);
        counts.clear();
    }
};

struct Options : std::map<std::string, std::string> {
    const char *get(const std::string &name) const { return count(name) ? at(name).c_str() : nullptr; }
    int number(const std::string &name, int otherwise) const { return count(name) ? std::stoi(at(name)) : otherwise; }
    std::vector<std::string> list(const std::string &name) const {
        std::vector<std::string> items;
        std::istringstream text(count(name) ? at(name) : "");
        for (std::string item; std::getline(text, item, ',');) items.push_back(item);
        return items;
    }
};

static std::string read_file(const char *path) {
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    if (!file) fail(std::string("cannot read ") + path);
    std::string bytes(file.tellg(), '\0');
    file.seekg(0).read(bytes.data(), bytes.size());
    return bytes;
}

static void add_server(const std::string &address) {
    ggml_backend_reg_t rpc = ggml_backend_reg_by_name("RPC");
    if (!rpc) fail("the RPC backend is not loaded");
    const auto add = reinterpret_cast<ggml_backend_reg_t (*)(const char *)>(ggml_backend_reg_get_proc_address(rpc, "ggml_backend_rpc_add_server"));
    ggml_backend_reg_t server = add(address.c_str());
    if (!server) fail("cannot reach " + address);
    ggml_backend_register(server);
}

static llama_model_ptr load_model(const Options &options) {
    static ggml_backend_dev_t devices[9];
    static llama_model_tensor_buft_override overrides[2];
    llama_model_params parameters = llama_model_default_params();
    parameters.n_gpu_layers = options.number("--layers", parameters.n_gpu_layers);
    ggml_backend_dev_t *next = devices;
    for (const std::string &name : options.list("--device")) {
        if (next + 1 == std::end(devices)) fail("there are too many devices");
        if (!(*next++ = ggml_backend_dev_by_name(name.c_str())) && name != "none") fail("there is no device " + name);
        parameters.devices = devices;
    }
    static float shares[64];
    float *share = shares;
    for (const std::string &number : options.list("--shares")) {
        if (share == std::end(shares)) fail("there are too many shares");
        *share++ = std::stof(number);
        parameters.tensor_split = shares;
    }
    for (const std::string &mode : options.list("--split")) {
        parameters.split_mode = mode == "row" ? LLAMA_SPLIT_MODE_ROW : LLAMA_SPLIT_MODE_LAYER;
#ifndef WITHOUT_SNAPSHOTS // Such a llama.cpp is also too old to split tensors.
        if (mode == "tensor") parameters.split_mode = LLAMA_SPLIT_MODE_TENSOR;
#endif
    }
    if (const char *pattern = options.get("--on-cpu")) {
        overrides[0] = {pattern, ggml_backend_cpu_buffer_type()};
        parameters.tensor_buft_overrides = overrides;
    }
    llama_model_ptr model(llama_model_load_from_file(options.get("--model"), parameters));
    if (!model) fail("cannot load the model");
    return model;
}

static llama_context_ptr open_context(const Options &options, llama_model *model, int tokens, int sequences) {
    llama_context_params parameters = llama_context_default_params();
    parameters.n_seq_max = sequences;
    parameters.kv_unified = parameters.kv_unified || sequences > 1;
    parameters.n_ctx = tokens * sequences;
#ifndef WITHOUT_SNAPSHOTS
    parameters.n_rs_seq = options.number("--drafts", 0);
#endif
#ifndef WITHOUT_MOE_CACHE
    parameters.moe_cache_size = size_t(options.number("--moe-cache", 0)) << 20;
    parameters.moe_cache_cpu_share = options.number("--cpu-share", 0) / 100.0f;
#endif
    parameters.n_ubatch = options.number("--batch", parameters.n_ubatch);
    // Tests run side by side, and ggml's threads spin while they wait for a core.
    parameters.n_threads = parameters.n_threads_batch = 1;
    if (const char *flash = options.get("--flash")) {
        parameters.flash_attn_type = flash == std::string("on") ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    if (const char *cache = options.get("--cache")) {
        int type = 0;
        while (ggml_type_name(ggml_type(type)) != std::string(cache)) {
            if (++type == GGML_TYPE_COUNT) fail(std::string("there is no cache type ") + cache);
        }
        parameters.type_k = parameters.type_v = ggml_type(type);
    }
    llama_context_ptr context(llama_init_from_model(model, parameters));
    if (!context) fail("cannot make a context");
    return context;
}

static std::vector<llama_token> choose_tokens(const Options &options, const llama_vocab *vocabulary, int count) {
    std::vector<llama_token> tokens(count);
    if (const char *path = options.get("--text")) {
        const std::string text = read_file(path);
        tokens.resize(text.size());
        if (llama_tokenize(vocabulary, text.data(), text.size(), tokens.data(), tokens.size(), false, false) < count) {
            fail("the text is too short");
        }
    } else {
        std::minstd_rand random;
        for (llama_token &token : tokens) token = random() % llama_vocab_n_tokens(vocabulary);
    }
    return tokens;
}

// Runs `count` tokens of each of `sequences` from `position` on, and appends their logits. Each sequence has `length`
// of the `tokens`. The `drafts` after them leave no trace.
struct Step {
    std::vector<llama_seq_id> sequences;
    int position, count, drafts;

    void decode(llama_context *context, const std::vector<llama_token> &tokens, int length, int width, std::vector<float> &logits) {
        std::vector<llama_token> batched;
        std::vector<llama_pos> positions;
        std::vector<llama_seq_id *> owners;
        for (llama_seq_id &sequence : sequences) {
            for (int i = 0; i < count + drafts; i++) {
                batched.push_back(i < count ? tokens[sequence * length + position + i] : i);
                positions.push_back(position + i);
                owners.push_back(&sequence);
            }
        }
        std::vector<int8_t> wanted(batched.size(), 1);
        std::vector<int32_t> owner_counts(batched.size(), 1);
        llama_batch batch = llama_batch_get_one(batched.data(), batched.size());
        batch.pos = positions.data();
        batch.n_seq_id = owner_counts.data();
        batch.seq_id = owners.data();
        batch.logits = wanted.data();
        if (llama_decode(context, batch) != 0) fail("decoding failed");
        for (int i = 0; i < batch.n_tokens; i++) {
            const float *row = llama_get_logits_ith(context, i);
            if (positions[i] < position + count) logits.insert(logits.end(), row, row + width);
        }
        for (const llama_seq_id sequence : sequences) {
            if (drafts && !llama_memory_seq_rm(llama_get_memory(context), sequence, position + count, -1)) fail("cannot take the drafts back");
        }
    }
};

static double log_sum_exp(const float *row, size_t width) {
    const float largest = *std::max_element(row, row + width);
    double sum = 0;
    for (size_t i = 0; i < width; i++) sum += std::exp(row[i] - largest);
    return largest + std::log(sum);
}

static void compare(const char *phase, const float *ours, const float *reference, size_t rows, size_t width) {
    double divergence = 0, error = 0, energy = 0;
    for (size_t row = 0; row < rows; row++, ours += width, reference += width) {
        const double our_total = log_sum_exp(ours, width), total = log_sum_exp(reference, width);
        for (size_t i = 0; i < width; i++) {
            divergence += std::exp(reference[i] - total) * ((reference[i] - total) - (ours[i] - our_total));
            error += double(ours[i] - reference[i]) * (ours[i] - reference[i]);
            energy += double(reference[i]) * reference[i];
        }
    }
    if (rows) std::printf("%s kl %g\n%s nmse %g\n", phase, divergence / rows, phase, error / energy);
}

int main(int count, char **words) {
    Options options;
    for (int i = 1; i < count; i += 2) {
        if (i + 1 == count || std::string(USAGE).find(words[i] + std::string(" ")) == std::string::npos) fail(USAGE);
        options[words[i]] = words[i + 1];
    }
    if (!options.get("--model")) fail(USAGE);
    static Placement placement;
    setenv("GGML_SCHED_DEBUG", "2", 1);
    llama_log_set(Placement::log, &placement);
    ggml_backend_load_all();
    if (const char *plugin = options.get("--then-load")) {
        unsetenv("GYRE_DEVICES");
        if (!ggml_backend_load(plugin)) fail(std::string("cannot load ") + plugin);
    }
    for (const std::string &address : options.list("--rpc")) add_server(address);

    const int prompt = options.number("--prompt", 40), singles = options.number("--singles", 4);
    const int prompts = options.number("--sequences", 1), sequences = prompts + options.count("--sequences");
    const int length = prompt + singles, drafts = options.number("--drafts", 0);
    const llama_model_ptr model = load_model(options);
    const llama_context_ptr context = open_context(options, model.get(), length + drafts, sequences);
    const llama_vocab *vocabulary = llama_model_get_vocab(model.get());
    const size_t width = llama_vocab_n_tokens(vocabulary);
    std::vector<llama_token> tokens = choose_tokens(options, vocabulary, length * sequences);
    std::vector<float> logits;
    placement.counts.clear();
    std::vector<llama_seq_id> order(prompts);
    std::iota(order.begin(), order.end(), 0);
    Step{order, 0, prompt, 0}.decode(context.get(), tokens, length, width, logits);
    placement.print("prompt");
    if (sequences > prompts) {
        llama_memory_seq_cp(llama_get_memory(context.get()), 0, prompts, -1, -1);
        order.push_back(prompts);
    }
    std::string text;
    for (int i = 0; i < singles; i++) {
        if (options.get("--greedy")) {
            tokens[prompt + i] = std::max_element(logits.end() - width, logits.end()) - (logits.end() - width);
            text += llama_vocab_get_text(vocabulary, tokens[prompt + i]);
        }
        Step{order, prompt + i, 1, drafts}.decode(context.get(), tokens, length, width, logits);
        // A new order makes llama.cpp move recurrent states between the rows of their cache.
        if (i % 2) std::rotate(order.begin(), order.begin() + 1, order.end());
        if (i == 0) placement.print("single");
    }
    if (!text.empty()) std::printf("text %s\n", text.c_str());

    const size_t bytes = logits.size() * sizeof(float);
    if (const char *path = options.get("--write")) {
        std::ofstream(path, std::ios::binary).write(reinterpret_cast<const char *>(logits.data()), bytes);
    }
    if (const char *path = options.get("--against")) {
        const std::string saved = read_file(path);
        if (saved.size() != bytes) fail("the saved logits have another size");
        const float *reference = reinterpret_cast<const float *>(saved.data());
        compare("prompt", logits.data(), reference, prompt * prompts, width);
        const size_t start = prompt * prompts * width;
        compare("single", logits.data() + start, reference + start, singles * sequences, width);
    }
}
