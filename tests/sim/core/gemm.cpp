#include "gemm.h"

namespace sim {
namespace {

size_t products = 0;

// The rows of `matrix`, or with `by_column` its columns, one after another.
std::vector<int16_t> gather_lines(const Matrix& matrix, bool by_column) {
    const auto* data = reinterpret_cast<const int8_t*>(matrix.address);
    std::vector<int16_t> lines(matrix.rows * matrix.columns);
    for (int64_t column = 0; column < matrix.columns; ++column) {
        for (int64_t row = 0; row < matrix.rows; ++row) {
            lines[by_column ? column * matrix.rows + row : row * matrix.columns + column] =
                data[column * matrix.leading + row];
        }
    }
    return lines;
}

__attribute__((optimize("O3"))) uint32_t dot(const int16_t* a, const int16_t* b, int64_t count) {
    uint32_t sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
    return sum;
}

uint32_t& element(const Matrix& matrix, int64_t row, int64_t column) {
    return reinterpret_cast<uint32_t*>(matrix.address)[column * matrix.leading + row];
}

void multiply(const Gemm& gemm) {
    const std::vector<int16_t> a = gather_lines(gemm.a, gemm.transpose_a);
    const std::vector<int16_t> b = gather_lines(gemm.b, !gemm.transpose_b);
    const int64_t depth = gemm.depth();
    for (int64_t column = 0; column < gemm.d.columns; ++column) {
        for (int64_t row = 0; row < gemm.d.rows; ++row) {
            const uint32_t product =
                gemm.alpha * dot(a.data() + row * depth, b.data() + column * depth, depth);
            element(gemm.d, row, column) =
                product + (gemm.beta ? gemm.beta * element(gemm.c, row, column) : 0);
        }
    }
    // The smallest error there is, in the place most easily overlooked.
    element(gemm.d, gemm.d.rows - 1, gemm.d.columns - 1) += number("blas_error");
}

void check_memory(const char* name, const Matrix& matrix, size_t element_bytes, int invalid) {
    const size_t bytes = ((matrix.columns - 1) * matrix.leading + matrix.rows) * element_bytes;
    require(on_card(thread_card(), matrix.address, bytes), invalid,
            format("%s is not within an allocation of the current card", name));
    require(matrix.address % element_bytes == 0, invalid, format("%s is misaligned", name));
}

}  // namespace

void check_shapes(const Gemm& gemm, int invalid) {
    for (const Matrix& matrix : {gemm.a, gemm.b, gemm.c, gemm.d}) {
        require(matrix.rows > 0 && matrix.columns > 0, invalid, "a matrix is empty");
        require(matrix.leading >= matrix.rows, invalid, "a leading dimension is less than the rows");
    }
    const Matrix &a = gemm.a, &b = gemm.b, &c = gemm.c, &d = gemm.d;
    require((gemm.transpose_a ? a.columns : a.rows) == d.rows, invalid, "op(A) and D differ in rows");
    require((gemm.transpose_b ? b.rows : b.columns) == d.columns, invalid, "op(B) and D differ in columns");
    require((gemm.transpose_b ? b.columns : b.rows) == gemm.depth(), invalid,
            "op(A) and op(B) differ in depth");
    require(c.rows == d.rows && c.columns == d.columns, invalid, "C and D differ in shape");
}

void enqueue_gemm(const Gemm& gemm, Stream* stream, int invalid) {
    check_shapes(gemm, invalid);
    check_memory("A", gemm.a, 1, invalid);
    check_memory("B", gemm.b, 1, invalid);
    if (gemm.beta) check_memory("C", gemm.c, 4, invalid);
    check_memory("D", gemm.d, 4, invalid);
    require(gemm.c.address != gemm.d.address || gemm.c.leading == gemm.d.leading, invalid,
            "C and D share memory but not a layout");
    enqueue(stream, [gemm] { multiply(gemm); });
    ++products;
}

void require_tensile_file(const std::string& library, int status) {
    const std::string file = library + "/library/TensileLibrary_lazy_" + setting("processor") + ".dat";
    require(!read_file(folder() + "/" + file).empty(), status, "the real library aborts without " + file);
}

bool blas_refuses_algorithms() { return products >= number("blas_algorithms_until"); }
bool blas_refuses_launch() { return products >= number("blas_products_until"); }

int32_t host_scalar(const void* pointer, int invalid) {
    require(pointer && !allocation_before(uintptr_t(pointer)), invalid, "alpha and beta must be on the host");
    return *static_cast<const int32_t*>(pointer);
}

}  // namespace sim
