#include "gemm.h"

#include <cmath>

namespace sim {
namespace {

size_t gemm_count = 0;

size_t input_bytes(Input input) { return input == Input::i8 ? 1 : input == Input::f32 ? 4 : 2; }

double as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

double f16_value(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double special = fraction ? NAN : INFINITY;
    const double finite = exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
    return (bits >> 15 ? -1 : 1) * (exponent == 31 ? special : finite);
}

double input_value(Input input, uintptr_t address, int64_t at) {
    if (input == Input::i8) return reinterpret_cast<const int8_t*>(address)[at];
    if (input == Input::f32) return reinterpret_cast<const float*>(address)[at];
    const uint16_t bits = reinterpret_cast<const uint16_t*>(address)[at];
    return input == Input::f16 ? f16_value(bits) : as_float(uint32_t(bits) << 16);
}

// The rows of `matrix`, or with `by_column` its columns, one after another. Doubles sum INT8 products exactly.
std::vector<double> gather_lines(Input input, const Matrix& matrix, bool by_column) {
    std::vector<double> lines(matrix.rows * matrix.columns);
    for (int64_t column = 0; column < matrix.columns; ++column) {
        for (int64_t row = 0; row < matrix.rows; ++row) {
            lines[by_column ? column * matrix.rows + row : row * matrix.columns + column] =
                input_value(input, matrix.address, column * matrix.leading + row);
        }
    }
    return lines;
}

__attribute__((optimize("O3"))) double dot(const double* a, const double* b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
    return sum;
}

uint32_t& element(const Matrix& matrix, int64_t row, int64_t column) {
    return reinterpret_cast<uint32_t*>(matrix.address)[column * matrix.leading + row];
}

uint32_t result(const Gemm& gemm, double sum, uint32_t c) {
    if (gemm.input == Input::i8) return gemm.alpha * uint32_t(int64_t(sum)) + gemm.beta * c;
    return __builtin_bit_cast(uint32_t, float(as_float(gemm.alpha) * sum + as_float(gemm.beta) * as_float(c)));
}

void multiply(const Gemm& gemm) {
    const std::vector<double> a = gather_lines(gemm.input, gemm.a, gemm.transpose_a);
    const std::vector<double> b = gather_lines(gemm.input, gemm.b, !gemm.transpose_b);
    const int64_t k = gemm.k();
    for (int64_t column = 0; column < gemm.d.columns; ++column) {
        for (int64_t row = 0; row < gemm.d.rows; ++row) {
            const double sum = dot(a.data() + row * k, b.data() + column * k, k);
            element(gemm.d, row, column) = result(gemm, sum, gemm.beta ? element(gemm.c, row, column) : 0);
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
    require((gemm.transpose_b ? b.columns : b.rows) == gemm.k(), invalid,
            "op(A) and op(B) differ in K");
    require(c.rows == d.rows && c.columns == d.columns, invalid, "C and D differ in shape");
}

void enqueue_gemm(const Gemm& gemm, Stream* stream, int invalid) {
    check_shapes(gemm, invalid);
    check_memory("A", gemm.a, input_bytes(gemm.input), invalid);
    check_memory("B", gemm.b, input_bytes(gemm.input), invalid);
    if (gemm.beta) check_memory("C", gemm.c, 4, invalid);
    check_memory("D", gemm.d, 4, invalid);
    require(gemm.c.address != gemm.d.address || gemm.c.leading == gemm.d.leading, invalid,
            "C and D share memory but not a layout");
    enqueue(stream, [gemm] { multiply(gemm); });
    ++gemm_count;
}

void require_tensile_file(const std::string& library, int status) {
    const std::string &processor = setting("processor"), index = "/TensileLibrary_lazy_" + processor + ".dat";
    const auto has = [&](const std::string& file) { return !read_file(folder() + "/" + library + file).empty(); };
    const bool is_packaged_otherwise =
        library == "rocblas" ? has("/4.4.0/library" + index) : has("/library/" + processor + index + ".zlib");
    require(has("/library" + index) || is_packaged_otherwise, status, "the real library aborts without " + index);
}

bool blas_refuses_algorithms() { return gemm_count >= number("blas_algorithms_until"); }
bool blas_refuses_launch() { return gemm_count >= number("blas_gemms_until"); }

uint32_t host_scalar(const void* pointer, int invalid) {
    require(pointer && !allocation_before(uintptr_t(pointer)), invalid, "alpha and beta must be on the host");
    return *static_cast<const uint32_t*>(pointer);
}

}  // namespace sim
