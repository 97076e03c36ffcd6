// What cuBLASLt and hipBLASLt have in common: descriptors, the heuristic and the matmul.
#pragma once

#include "gemm.h"

namespace sim::lt {

// Where the two libraries differ.
struct Dialect {
    int not_initialized, invalid_value, not_supported;
    // What the heuristic returns when it finds nothing.
    int no_algorithm;
    int no_transpose, transpose;
    int compute_i32, compute_f32;
    size_t algorithm_bytes;
    // What the heuristic assumes of each matrix's address, unless a preference lowers it.
    uint16_t assumed_alignment;
    // Whether the library has a kernel for this matmul. Addresses are known only at the launch.
    bool (*supports)(const Gemm& gemm);
};

struct Handle;
struct Description;
struct Layout;
struct Preference;

// The arguments that the heuristic and the matmul share.
struct Problem {
    Handle* handle;
    Description* description;
    Layout *a, *b, *c, *d;
};

struct Operands {
    const void *alpha, *a, *b, *beta, *c, *d;
    const void* algorithm;
    const void* workspace;
    size_t workspace_bytes;
    Stream* stream;
};

Handle* create_handle(const Dialect& dialect);
Description* create_description(int compute_type, int scale_type);
Layout* create_layout(int type, uint64_t rows, uint64_t columns, int64_t leading);
Preference* create_preference(const Dialect& dialect);
void destroy(const Dialect& dialect, void* object);

// `operand` is 0 for A and 1 for B.
void set_transpose(const Dialect& dialect, Description* description, int operand, const void* value,
                   size_t bytes);
void set_workspace_limit(const Dialect& dialect, Preference* preference, const void* value, size_t bytes);
// `operand` runs from 0 for A to 3 for D.
void set_alignment(const Dialect& dialect, Preference* preference, int operand, const void* value,
                   size_t bytes);

// Writes at most one `...MatmulHeuristicResult_t`, and returns how many.
int find_algorithm(const Dialect& dialect, const Problem& problem, Preference* preference, int wanted,
                   void* results);

void multiply(const Dialect& dialect, const Problem& problem, const Operands& operands);

}  // namespace sim::lt
