// The GEMM behind the stand-in BLAS libraries: D = alpha op(A) op(B) + beta C, from INT8 to INT32 or
// from floats to F32.
#pragma once

#include "driver.h"

namespace sim {

// Column-major, as stored.
struct Matrix {
    uintptr_t address;
    int64_t rows, columns, leading;
};

// The type of A and B.
enum class Input { i8, f16, bf16, f32 };

struct Gemm {
    Matrix a, b, c, d;
    bool transpose_a, transpose_b;
    Input input;
    // The bits of an INT32 or an F32.
    uint32_t alpha, beta;

    int64_t k() const { return transpose_a ? a.rows : a.columns; }
};

// Ends the call with `invalid` unless the sizes agree.
void check_shapes(const Gemm& gemm, int invalid);

// Checks the matrices against the current card's memory as well, and queues the GEMM.
void enqueue_gemm(const Gemm& gemm, Stream* stream, int invalid);

// Ends the call with `status` unless AMD's `library` has its Tensile file for the card.
void require_tensile_file(const std::string& library, int status);

// Whether the test wants the library to refuse by now.
bool blas_refuses_algorithms();
bool blas_refuses_launch();

// Reads a scalar that the caller passed by a host pointer.
uint32_t host_scalar(const void* pointer, int invalid);

}  // namespace sim
