// Draws seeded nodes, and checks that whatever a device accepts matches ggml's CPU backend and writes only its result.
#include <unistd.h>

#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <map>
#include <optional>
#include <string>

#include "recipes.h"

static const char USAGE[] = R"(usage: GGML_BACKEND_PATH=PLUGIN nodes DEVICE FIRST_SEED COUNT [SECONDS]
It prints each wrong node, and then how many of each op were refused, matched, or only guarded because ggml's CPU
backend could not run them. It stops early after SECONDS.)";

// A NaN in every float type, so that a read between an operand's values shows as well.
constexpr uint8_t UNUSED = 0xff;

static sigjmp_buf *escape;
static char last_words[64];

static void on_signal(int number) {
    if (escape) siglongjmp(*escape, 1);
    (void)!write(STDOUT_FILENO, last_words, std::strlen(last_words));
    _exit(128 + number);
}

// ggml states most of its conditions as assertions. This is false if `body` broke one.
template <class Body>
static bool survives(Body body) {
    sigjmp_buf here;
    if (sigsetjmp(here, 1)) return escape = nullptr, false;
    escape = &here;
    body();
    return escape = nullptr, true;
}

struct Outcome {
    std::vector<float> values;
    std::string fault;
};

static std::vector<float> as_floats(ggml_type type, const Bytes &bytes, size_t count) {
    std::vector<float> values(count);
    if (count == 0) return values;
    if (type == F32) std::memcpy(values.data(), bytes.data(), bytes.size());
    else if (type == I32) std::copy_n(reinterpret_cast<const int32_t *>(bytes.data()), count, values.begin());
    else ggml_get_type_traits(type)->to_float(bytes.data(), values.data(), count);
    return values;
}

// All tensors share one buffer, which is compared whole before and after.
static Outcome run(Draft &draft, ggml_tensor *node, ggml_backend_t backend) {
    const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(draft.ctx, backend));
    if (!buffer) return {{}, "there is no memory"};
    uint8_t *base = static_cast<uint8_t *>(ggml_backend_buffer_get_base(buffer.get()));
    const auto start = [&](const ggml_tensor *tensor) { return static_cast<uint8_t *>(tensor->data) - base; };
    Bytes before(ggml_backend_buffer_get_size(buffer.get()), UNUSED), after = before;
    for (const Draft::Operand &operand : draft.operands) {
        const size_t size = ggml_type_size(operand.tensor->type);
        for_each_block(operand.tensor, [&](size_t offset, size_t number) {
            std::memcpy(&before[start(operand.tensor) + offset], &operand.values[number * size], size);
        });
    }
    ggml_tensor *whole = ggml_new_tensor_1d(draft.ctx, GGML_TYPE_I8, before.size());
    ggml_backend_tensor_alloc(buffer.get(), whole, base);
    ggml_backend_tensor_set(whole, before.data(), 0, before.size());
    ggml_cgraph *graph = ggml_new_graph(draft.ctx);
    ggml_build_forward_expand(graph, node);
    if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) return {{}, "it was accepted, and then failed"};
    ggml_backend_tensor_get(whole, after.data(), 0, after.size());

    const size_t size = ggml_type_size(node->type);
    Bytes result(ggml_row_size(node->type, ggml_nelements(node)));
    for_each_block(node, [&](size_t offset, size_t number) {
        std::memcpy(&result[number * size], &after[start(node) + offset], size);
        std::memcpy(&after[start(node) + offset], &before[start(node) + offset], size);
    });
    if (before != after) {
        const auto stray = std::mismatch(before.begin(), before.end(), after.begin()).first - before.begin();
        return {{}, "it wrote outside its result, " + std::to_string(stray - start(node)) + " bytes from the start"};
    }
    Outcome outcome{as_floats(node->type, result, ggml_nelements(node)), ""};
    for (auto row = outcome.values.begin(); draft.is_order_open && row != outcome.values.end(); row += node->ne[0]) {
        std::sort(row, row + node->ne[0]);
    }
    return outcome;
}

static std::string difference(const Draft &draft, ggml_type type, const Outcome &ours, const Outcome &reference) {
    // A last bit that differs before rounding to the result's type may become its own last bit.
    const float relative = draft.relative + (type == F16 ? 0x1p-10 : type == GGML_TYPE_BF16 ? 0x1p-7 : 0);
    for (size_t i = 0; i < ours.values.size(); i++) {
        const float found = ours.values[i], wanted = reference.values[i];
        if (found == wanted || (std::isnan(found) && std::isnan(wanted))) continue;
        if (std::isfinite(wanted) && std::abs(found - wanted) <= draft.absolute + relative * std::abs(wanted)) continue;
        return "value " + std::to_string(i) + " is " + std::to_string(found) + ", not " + std::to_string(wanted);
    }
    return "";
}

static void describe(const char *role, const ggml_tensor *tensor) {
    const int64_t *ne = tensor->ne;
    const size_t *nb = tensor->nb;
    std::printf("  %s %s [%ld %ld %ld %ld] strides [%zu %zu %zu %zu] offset %zu\n", role, ggml_type_name(tensor->type), ne[0],
                ne[1], ne[2], ne[3], nb[0], nb[1], nb[2], nb[3], tensor->view_offs);
}

static void report(uint64_t seed, const ggml_tensor *node, const std::string &fault) {
    std::printf("seed %lu: %s is wrong: %s\n  parameters", seed, ggml_op_desc(node), fault.c_str());
    for (int32_t word : node->op_params) std::printf(" %x", word);
    std::printf("\n");
    describe("result", node);
    for (const ggml_tensor *source : node->src) {
        if (source) describe("source", source);
    }
    std::fflush(stdout);
}

// The node's op and what became of it, or nothing if ggml would not make the node.
static std::optional<std::string> verify(uint64_t seed, ggml_backend_t device, ggml_backend_t cpu) {
    Draft draft(seed, true), dense(seed, false);
    ggml_tensor *node = nullptr, *twin = nullptr;
    if (!survives([&] { node = draw_node(draft); }) || !node) return std::nullopt;
    const std::string op = ggml_op_name(node->op);
    if (!ggml_backend_supports_op(device, node)) return op + " refused";
    Outcome ours = run(draft, node, device), reference{{}, "it did not run"};
    survives([&] {
        twin = draw_node(dense);
        if (ggml_backend_supports_op(cpu, twin)) reference = run(dense, twin, cpu);
    });
    if (ours.fault.empty() && !reference.fault.empty()) return op + " guarded";
    if (ours.fault.empty()) ours.fault = difference(draft, node->type, ours, reference);
    if (ours.fault.empty()) return op + " matched";
    report(seed, node, ours.fault);
    return op + " wrong";
}

int main(int count, char **words) {
    if (count != 4 && count != 5) return std::fprintf(stderr, "%s\n", USAGE), 2;
    ggml_backend_load_all();
    const ggml_backend_ptr device(ggml_backend_init_by_name(words[1], nullptr)), cpu(ggml_backend_init_by_name("CPU", nullptr));
    if (!device || !cpu) return std::fprintf(stderr, "cannot open %s and the CPU\n", words[1]), 2;
    // An assertion on another thread could not be survived.
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu.get()));
    reinterpret_cast<ggml_backend_set_n_threads_t>(ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads"))(cpu.get(), 1);
    ggml_set_abort_callback([](const char *) {});
    for (int number : {SIGABRT, SIGFPE, SIGSEGV}) std::signal(number, on_signal);

    const uint64_t first = std::stoull(words[2]), end = first + std::stoull(words[3]);
    const int64_t deadline = count == 5 ? ggml_time_ms() + 1000 * std::stoll(words[4]) : INT64_MAX;
    std::map<std::string, int> tally;
    bool is_right = true;
    for (uint64_t seed = first; seed < end && ggml_time_ms() < deadline; seed++) {
        std::snprintf(last_words, sizeof last_words, "seed %lu crashed\n", seed);
        if (const auto verdict = verify(seed, device.get(), cpu.get())) {
            tally[*verdict]++;
            is_right &= verdict->find("wrong") == std::string::npos;
        }
    }
    for (const auto &[verdict, nodes] : tally) std::printf("%s %d\n", verdict.c_str(), nodes);
    return is_right ? 0 : 1;
}
