// The operands of a sweep, as `gyre_ops::sweep` describes it.
#pragma once
#include "formats/elements.cuh"
#include "tile/indexer.cuh"

constexpr int THREADS = 256;
constexpr int BLOCK_VALUES = 32;

struct ElementwiseOperand {
    // Null for an operand that the sweep lacks.
    u8* data;
    u32 dtype;
    // Whether each four values from a multiple of four on are adjacent, and aligned as one access.
    u32 is_packed;
    Indexer walk;

    GYRE_INLINE bool has_blocks() const { return dtype >= element::Q8_0; }
    // The item that holds value `index`.
    GYRE_INLINE u8* item(i64 index) const { return data + walk.offset(has_blocks() ? index >> 5 : index); }

    // The value `ahead` places after value `index`, along the first axis, given the item of that one.
    GYRE_INLINE float load(const u8* item, i64 index, int ahead) const {
        if (has_blocks()) return element::load_from_block(dtype, item, int(index & (BLOCK_VALUES - 1)) + ahead);
        item += ahead * walk.stride;
        return element::is_fp8(dtype) ? element::upcast_fp8(dtype, *item) : element::load(dtype, item);
    }
};

struct ElementwiseParams {
    ElementwiseOperand x, y, target, numbers;
    // The first value of this launch, and the end of the sweep.
    i64 first;
    i64 count;
    i64 table_rows;
    i64 table_stride;
    u32 function;
    u32 activation;
    float constants[4];

    // The offset of the table's row for value `index`: zero without a table, and negative if there is no such row.
    GYRE_INLINE i64 row_offset(i64 index) const {
        if (!numbers.data) return 0;
        const u8* item = numbers.data + numbers.walk.offset(index);
        const i64 row = numbers.dtype == element::I64 ? *reinterpret_cast<const i64*>(item) : *reinterpret_cast<const int*>(item);
        return row >= 0 && row < table_rows ? row * table_stride : -1;
    }
};
