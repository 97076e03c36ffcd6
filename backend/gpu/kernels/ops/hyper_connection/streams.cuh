// What the kernels that sum and update residual streams share. A thread takes neighbouring columns of one token: four
// if every row is aligned for that, and otherwise one.
#pragma once
#include "tile/indexer.cuh"

constexpr int THREADS = 128;

template <int Count>
struct alignas(4 * Count) Columns {
    float values[Count];

    GYRE_INLINE void add(float weight, const Columns& other) {
#pragma unroll
        for (int i = 0; i < Count; ++i) values[i] = fmaf(weight, other.values[i], values[i]);
    }
};

struct StreamTensor {
    const u8* data;
    // In bytes, for the columns, the streams and the tokens.
    i64 strides[3];

    template <class T>
    GYRE_INLINE T at(int column, int stream, i64 token) const {
        return *reinterpret_cast<const T*>(data + column * strides[0] + stream * strides[1] + token * strides[2]);
    }
};

struct StreamGrid {
    Divisor by_row_threads;
    // The first thread of this launch, and the total number of threads.
    i64 first, count;
    int row_threads, thread_columns, streams;

    // Gives this thread's first column and its token, or false if it has none.
    GYRE_INLINE bool locate(int& column, i64& token) const {
        token = first + i64(blockIdx.x) * THREADS + threadIdx.x;
        if (token >= count) return false;
        column = by_row_threads.take_digit(token, row_threads) * thread_columns;
        return true;
    }

    template <class T>
    GYRE_INLINE void store(float* results, int column, i64 row, const T& values) const {
        *reinterpret_cast<T*>(results + row * row_threads * thread_columns + column) = values;
    }
};
