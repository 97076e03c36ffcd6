//! Where a recurrent op finds each sequence's state, and where it leaves the new ones.

use super::*;

/// Says that an op writes its new states into the table that it read the old ones from, as if it had read all of
/// those first. That table is then its second output.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct StateCache {
    /// The row for the last state of the first sequence. The other sequences' rows follow it.
    pub first_row: usize,
    /// Rows from one snapshot of a sequence to the next older one.
    pub slot_rows: usize,
}

/// The states of one use of an op, as rows of contiguous F32 tables.
#[derive(Clone, Copy, Debug)]
pub struct States {
    /// Values in the state of one sequence.
    pub width: usize,
    /// Rows in the table of old states. A sequence whose index names none of them starts from zeros.
    pub rows: usize,
    /// N.
    pub sequences: usize,
    /// How many states of each sequence are written. Slot `s` is the state `s` tokens before the end.
    pub slots: usize,
    /// Where those go in the second output.
    pub target: StateCache,
    /// Whether that output is the table of old states.
    pub is_in_place: bool,
}

impl States {
    /// Checks a `table` of states of `width` values. Without `indices`, sequence `n` reads row `n`.
    pub(super) fn new(
        table: &TensorDesc,
        indices: Option<&TensorDesc>,
        width: usize,
        cache: Option<StateCache>,
    ) -> Result<Self, Refusal> {
        table.operand("the states").typed(&[DType::F32])?.contiguous()?;
        let is_whole = width > 0 && table.values().is_multiple_of(width);
        Refusal::check_layout(is_whole, "the states", "a whole number of the heads' states")?;
        let rows = table.values() / width;
        if let Some(indices) = indices {
            indices.operand("the rows of the states").typed(&[DType::I32])?.contiguous()?;
        }
        let sequences = indices.map_or(rows, TensorDesc::values);
        let target = cache.unwrap_or(StateCache { first_row: 0, slot_rows: sequences });
        Ok(Self { width, rows, sequences, slots: 0, target, is_in_place: cache.is_some() })
    }

    /// The same, writing `slots` states of each sequence.
    pub(super) fn writing(self, slots: usize) -> Result<Self, Refusal> {
        if self.is_in_place {
            let StateCache { first_row, slot_rows } = self.target;
            let end = slots.saturating_sub(1).saturating_mul(slot_rows).saturating_add(first_row);
            let fits = end.saturating_add(self.sequences) <= self.rows;
            let are_distinct = slots < 2 || slot_rows >= self.sequences;
            Refusal::check_layout(fits && are_distinct, "the new states", "distinct rows of the cache")?;
        }
        Ok(Self { slots, ..self })
    }

    /// The row of the second output that gets a state.
    pub fn target_row(&self, sequence: usize, slot: usize) -> usize {
        self.target.first_row + slot * self.target.slot_rows + sequence
    }

    /// Whether `row` of the old states is overwritten on behalf of a sequence other than `sequence`. A device must
    /// then save that row before it starts on any sequence.
    pub fn is_overwritten_by_another(&self, row: usize, sequence: usize) -> bool {
        let writer = |slot| row.checked_sub(self.target_row(0, slot)).filter(|&it| it < self.sequences);
        self.is_in_place && (0..self.slots).filter_map(writer).any(|writer| writer != sequence)
    }

    /// The second output, given the `table` of old states.
    pub(super) fn output(&self, table: &TensorDesc) -> Result<TensorDesc, Refusal> {
        if self.is_in_place {
            return Ok(*table);
        }
        TensorDesc::contiguous(DType::F32, &[self.width, self.sequences, self.slots])
    }

    pub(super) fn bytes_moved(&self) -> f64 {
        (size_of::<f32>() * self.width) as f64 * self.sequences as f64 * (1 + self.slots) as f64
    }

    pub(super) fn read(&self, table: Tensor, indices: Option<Tensor>, sequence: usize) -> Vec<f64> {
        let row = indices.map_or(Some(sequence), |it| usize::try_from(it.at::<i32>(sequence)).ok());
        match row.filter(|&row| row < self.rows) {
            Some(row) => (0..self.width).map(|at| table.at::<f32>(row * self.width + at).into()).collect(),
            None => vec![0.0; self.width],
        }
    }

    pub(super) fn write(&self, table: &mut [u8], sequence: usize, slot: usize, state: &[f64]) {
        let values: Vec<f32> = state.iter().map(|&value| value as f32).collect();
        let bytes: &[u8] = bytemuck::cast_slice(&values);
        table[self.target_row(sequence, slot) * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
    }
}
