// The argument of the products of floating-point weights. They multiply and sum in F32.
#pragma once
#include "common/float_rows.cuh"
#include "common/product.cuh"

struct FloatProduct {
    Product product;
    RowFormat weights;
    FlatRows activations;
};
