// What a host may do with a layer's weights, which a device may keep in another form.
#include <cstring>
#include <random>

#include "harness.h"

namespace {

using Bytes = std::vector<char>;
using Floats = std::vector<float>;

const int64_t TOKENS = 3;

Floats draw(size_t count) {
    static std::minstd_rand random;
    Floats values(count);
    for (float &value : values) value = random() * 2.0f / random.max() - 1;
    return values;
}

Bytes read(const ggml_tensor *tensor) {
    Bytes bytes(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
    return bytes;
}

Floats read_floats(const ggml_tensor *tensor) {
    Floats values(ggml_nelements(tensor));
    ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
    return values;
}

void report(const char *what, const Floats &found, const Floats &expected) {
    double error = 0, size = 1e-30;
    for (size_t i = 0; i < expected.size(); i++) {
        error += (found.at(i) - expected[i]) * (found.at(i) - expected[i]);
        size += expected[i] * expected[i];
    }
    std::printf("%s: %g\n", what, error / size);
}

// A matrix on a device, and what the host believes it to hold.
struct Layer {
    ggml_backend_t backend;
    ggml_type type;
    int64_t k, n;
    ggml_context_ptr ctx = new_context();
    ggml_tensor *weights = ggml_new_tensor_2d(ctx.get(), type, k, n);
    ggml_tensor *spare = ggml_dup_tensor(ctx.get(), weights);
    ggml_tensor *x = ggml_new_tensor_2d(ctx.get(), GGML_TYPE_F32, k, TOKENS);
    ggml_tensor *first = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I32, 1);
    ggml_tensor *second_row = ggml_view_1d(ctx.get(), weights, k, weights->nb[1]);
    ggml_tensor *matmul = ggml_mul_mat(ctx.get(), weights, x);
    ggml_tensor *lookup = ggml_get_rows(ctx.get(), weights, first);
    ggml_tensor *replacement = ggml_cpy(ctx.get(), spare, weights);
    ggml_cgraph *graph = ggml_new_graph(ctx.get());
    ggml_backend_buffer_ptr memory = allocate(ctx.get(), backend);
    Floats activations = draw(k * TOKENS);
    Bytes known = encode(n);

    // Uploads as llama.cpp does with no mmap: in the background, in chunks that end anywhere.
    Layer(const char *name, ggml_backend_t backend, ggml_type type, int64_t k, int64_t n)
        : backend(backend), type(type), k(k), n(n) {
        ggml_set_name(weights, name);
        ggml_backend_tensor_set(x, activations.data(), 0, ggml_nbytes(x));
        upload_in_chunks();
    }

    void upload_in_chunks() {
        const size_t cut = known.size() / 3 + 1;
        ggml_backend_tensor_set_async(backend, weights, known.data() + cut, cut, known.size() - cut);
        ggml_backend_tensor_set_async(backend, weights, known.data(), 0, cut);
    }

    Bytes encode(int64_t rows) const {
        Bytes bytes(rows * weights->nb[1]);
        ggml_quantize_chunk(type, draw(rows * k).data(), bytes.data(), 0, rows, k, nullptr);
        return bytes;
    }

    Floats decode(const Bytes &bytes) const {
        Floats values(bytes.size() / weights->nb[1] * k);
        ggml_get_type_traits(type)->to_float(bytes.data(), values.data(), values.size());
        return values;
    }

    Bytes known_row(size_t row) const {
        return Bytes(known.begin() + row * weights->nb[1], known.begin() + (row + 1) * weights->nb[1]);
    }

    void run(std::initializer_list<ggml_tensor *> results) {
        ggml_graph_clear(graph);
        for (ggml_tensor *result : results) ggml_build_forward_expand(graph, result);
        if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) fail("a graph failed");
    }

    void multiply(const char *what) {
        run({matmul});
        const Floats matrix = decode(known);
        Floats expected(n * TOKENS);
        for (size_t at = 0; at < expected.size(); at++) {
            const float *row = &matrix[at % n * k], *token = &activations[at / n * k];
            for (int64_t i = 0; i < k; i++) expected[at] += row[i] * token[i];
        }
        report(what, read_floats(matmul), expected);
    }

    void read_back(const char *what) const { report(what, decode(read(weights)), decode(known)); }
};

void reads(Layer &layer) {
    layer.multiply("near: the first matmul");
    layer.read_back("rounded: the whole matrix");
    const Bytes whole = read(layer.weights);
    Bytes part(layer.weights->nb[1] + 7), fetched(whole.size());
    const size_t offset = whole.size() - part.size() - 3;
    ggml_backend_tensor_get(layer.weights, part.data(), offset, part.size());
    ggml_backend_tensor_get_async(layer.backend, layer.weights, fetched.data(), 0, fetched.size());
    ggml_backend_tensor_copy_async(layer.backend, layer.backend, layer.weights, layer.spare);
    ggml_backend_synchronize(layer.backend);
    const Bytes row = read(layer.second_row);
    std::printf("exact: a part: %d\n", std::memcmp(part.data(), &whole[offset], part.size()) != 0);
    std::printf("exact: a view: %d\n", std::memcmp(row.data(), &whole[row.size()], row.size()) != 0);
    std::printf("exact: in the background: %d\n", fetched != whole);
    std::printf("exact: a copy: %d\n", read(layer.spare) != whole);
}

void writes(Layer &layer) {
    const Bytes row = layer.encode(1);
    std::memcpy(&layer.known[row.size()], row.data(), row.size());
    ggml_backend_tensor_set(layer.second_row, row.data(), 0, row.size());
    std::printf("exact: a row that was written: %d\n", read(layer.second_row) != row);
    layer.multiply("near: after a row was written");

    layer.known = layer.encode(layer.n);
    ggml_backend_tensor_set(layer.weights, layer.known.data(), 0, layer.known.size());
    layer.read_back("exact: new weights");
    layer.multiply("near: with new weights");

    layer.known = layer.encode(layer.n);
    layer.upload_in_chunks();
    layer.multiply("near: with new weights in chunks");

    for (int round = 0; round < 2; round++) {
        layer.known = layer.encode(layer.n);
        ggml_backend_tensor_set(layer.spare, layer.known.data(), 0, layer.known.size());
        layer.run({layer.replacement});
        layer.read_back("exact: weights that a graph wrote");
        layer.multiply("near: with weights that a graph wrote");
    }
    layer.read_back("rounded: those weights after their matmul");

    layer.run({layer.lookup});
    report("rounded: a late lookup", read_floats(layer.lookup), layer.decode(layer.known_row(0)));
    layer.multiply("near: after a late lookup");

    ggml_backend_tensor_set(layer.weights, layer.known.data(), 0, layer.known.size());
    layer.run({layer.matmul});
    ggml_backend_tensor_memset(layer.weights, 0, 0, layer.known.size() / layer.n);
    std::memset(layer.known.data(), 0, layer.known.size() / layer.n);
    layer.multiply("near: after a row was cleared");
    ggml_backend_buffer_clear(layer.memory.get(), 1);
    std::printf("exact: a cleared buffer: %d\n", read(layer.weights) != Bytes(layer.known.size(), 1));
}

}  // namespace

void weights(const Arguments &arguments) {
    ggml_backend_ptr backend = open_backend(arguments.at(0));
    ggml_type type = GGML_TYPE_F16;
    for (ggml_type other : {GGML_TYPE_BF16, GGML_TYPE_Q8_0}) {
        if (arguments.at(1) == ggml_type_name(other)) type = other;
    }
    const auto layer_named = [&](const char *name) {
        return Layer(name, backend.get(), type, std::stoi(arguments.at(2)), std::stoi(arguments.at(3)));
    };
    const char *const linear = "blk.0.ffn_up.weight";
    {
        Layer layer = layer_named(linear);
        reads(layer);
        if (arguments.at(4) == "all") writes(layer);
    }
    if (arguments.at(4) != "all") return;
    // Each of these is likely to get the address of the one before.
    layer_named(linear).multiply("near: in a new buffer");
    for (const char *name : {"output.weight", "blk.0.ffn_gate_inp.weight", linear}) {
        Layer layer = layer_named(name);
        if (name == linear) layer.run({layer.matmul, layer.lookup});
        layer.multiply("near: with weights that keep their type");
        layer.read_back("exact: those weights");
    }
}
