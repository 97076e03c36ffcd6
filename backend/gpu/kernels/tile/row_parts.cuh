// Splits a few long rows among many CTAs. A first launch reduces each part, and a second combines a row's results.
#pragma once
#include "tile/indexer.cuh"

// The columns `start..end` of a row.
struct RowPart {
    i64 row;
    int part, start, end;
};

struct RowParts {
    // Of all rows.
    i64 count;
    Divisor by_parts;
    // In one row.
    int parts;
    int part_width;
    int width;
    // Whether this is the first of two launches.
    u32 is_partial;

    // A part past the last is an empty one of the last row.
    GYRE_INLINE RowPart at(i64 index) const {
        i64 row = min(index, count - 1);
        const int part = by_parts.take_digit(row, parts), start = part * part_width;
        return {row, part, start, index < count ? start + min(part_width, width - start) : start};
    }
};
