// The argument of the matmuls with floating-point weights, which multiply and accumulate in F32.
#pragma once
#include "formats/floats.cuh"
#include "ops/matmul/problem.cuh"

struct FloatMatmulParams {
    Matmul matmul;
    RowFormat weights;
    FlatRows activations;
};
