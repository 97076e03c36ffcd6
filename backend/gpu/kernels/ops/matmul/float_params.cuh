// The argument of the products of floating-point weights. They multiply and sum in F32.
#pragma once
#include "formats/floats.cuh"
#include "ops/matmul/problem.cuh"

struct FloatMatmulParams {
    Matmul product;
    RowFormat weights;
    FlatRows activations;
};
