// The operands of a strided elementwise op, as `gyre_ops::elementwise` describes it.
#pragma once
#include "formats/elements.cuh"
#include "tile/indexer.cuh"

constexpr int THREADS = 256;
constexpr int BLOCK_VALUES = 32;

struct ElementwiseOperand {
    // Null if the op has no such operand.
    u8* data;
    u32 dtype;
    // Whether four values starting at a multiple of four are contiguous, and aligned for one vector access.
    u32 is_vectorized;
    Indexer indexer;

    GYRE_INLINE bool has_blocks() const { return dtype >= element::Q8_0; }
    // The address of the scalar or block that holds value `index`.
    GYRE_INLINE u8* item(i64 index) const { return data + indexer.offset(has_blocks() ? index >> 5 : index); }

    // Value `index + ahead` along the first axis, where `item` holds value `index`.
    GYRE_INLINE float load(const u8* item, i64 index, int ahead) const {
        if (has_blocks()) return element::load_from_block(dtype, item, int(index & (BLOCK_VALUES - 1)) + ahead);
        item += ahead * indexer.stride;
        return element::is_fp8(dtype) ? element::upcast_fp8(dtype, *item) : element::load(dtype, item);
    }
};

struct ElementwiseParams {
    ElementwiseOperand x, y, target, indices;
    // The first value of this launch, and the total number of values.
    i64 first;
    i64 count;
    i64 table_rows;
    i64 table_stride;
    // Of the matrices of which a band is kept.
    Divisor by_width;
    i64 width;
    u32 function;
    u32 activation;
    float constants[4];

    // The offset of the table's row for value `index`: zero without a table, and negative if there is no such row.
    GYRE_INLINE i64 row_offset(i64 index) const {
        if (!indices.data) return 0;
        const u8* item = indices.data + indices.indexer.offset(index);
        const i64 row = indices.dtype == element::I64 ? *reinterpret_cast<const i64*>(item) : *reinterpret_cast<const int*>(item);
        return row >= 0 && row < table_rows ? row * table_stride : -1;
    }
};
