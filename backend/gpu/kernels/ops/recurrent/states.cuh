// Where a recurrent op reads and writes each sequence's state. This mirrors `gyre_ops::recurrent::States`.
#pragma once
#include "arch/primitives.cuh"

struct StateRows {
    const float* table;
    // The row of `table` for each sequence, or null if sequence n has row n.
    const int* rows;
    // The new state of the first sequence in slot 0.
    float* target;
    // Null, or room for a state of each sequence, where `save_states` keeps those that another sequence overwrites.
    float* saved;
    i64 width, height, first_row, slot_rows;
    int sequences, slots;

    GYRE_INLINE i64 row(int sequence) const { return rows ? rows[sequence] : sequence; }

    GYRE_INLINE bool is_saved(i64 row, int sequence) const {
        bool is_overwritten = false;
        for (int slot = 0; saved && slot < slots; ++slot) {
            const i64 writer = row - first_row - slot * slot_rows;
            is_overwritten |= writer >= 0 && writer < sequences && writer != sequence;
        }
        return is_overwritten;
    }

    // Null for a state of zeros.
    GYRE_INLINE const float* old_state(int sequence) const {
        const i64 from = row(sequence);
        if (from < 0 || from >= height) return nullptr;
        return is_saved(from, sequence) ? saved + sequence * width : table + from * width;
    }

    GYRE_INLINE float* new_state(int sequence, int slot) const { return target + (slot * slot_rows + sequence) * width; }
};
