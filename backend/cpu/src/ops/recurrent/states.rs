//! The tables of old and new states, which may be one.
//!
//! A `part` is a range of values within a state. A thread owns a part when no other touches it in any row.

use gyre_ops::recurrent::States;

use super::*;

/// Where a sequence finds its old state.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Zeros,
    Row(usize),
    /// Another sequence overwrites the row, so it is read from this place among the saved ones.
    Saved {
        row: usize,
        place: usize,
    },
}

pub(super) struct StateTables<'a> {
    states: States,
    memory: SharedOperands<'a>,
    /// The input that holds the old states.
    table: usize,
    sources: Vec<Source>,
    saved_count: usize,
}

impl<'a> StateTables<'a> {
    /// `table` and `rows` say which of the `inputs` have the old states and their indices.
    pub(super) fn new(
        states: States,
        inputs: &'a [&'a [u8]],
        (table, rows): (usize, Option<usize>),
        output: &'a mut [u8],
    ) -> Self {
        let indices = rows.map(|rows| cast_slice::<u8, i32>(inputs[rows]));
        let mut saved_count = 0;
        let source = |sequence: usize| {
            let row = indices.map_or(Some(sequence), |it| usize::try_from(it[sequence]).ok());
            match row.filter(|&row| row < states.rows) {
                None => Source::Zeros,
                Some(row) if states.is_overwritten_by_another(row, sequence) => {
                    saved_count += 1;
                    Source::Saved { row, place: saved_count - 1 }
                }
                Some(row) => Source::Row(row),
            }
        };
        let sources = (0..states.sequences).map(source).collect();
        Self { states, memory: SharedOperands::new(inputs, output), table, sources, saved_count }
    }

    /// How many new states each sequence has.
    pub(super) fn slots(&self) -> usize {
        self.states.slots
    }

    /// The values that [`Self::save`] needs for a part of this `length`.
    pub(super) fn saved_values(&self, length: usize) -> usize {
        self.saved_count * length
    }

    #[inline(always)]
    fn range(&self, row: usize, part: &Range<usize>) -> Range<usize> {
        bytes(row * self.states.width + part.start..row * self.states.width + part.end)
    }

    /// Copies `part` of the old states that other sequences overwrite. It comes before any write of that part.
    ///
    /// # Safety
    ///
    /// The thread owns `part`, and holds no new state of it.
    #[inline(always)]
    pub(super) unsafe fn save(&self, part: &Range<usize>, saved: &mut [f32]) {
        for source in &self.sources {
            if let Source::Saved { row, place } = *source {
                // SAFETY: the caller keeps writers out.
                let old = unsafe { self.memory.read(self.table, self.range(row, part)) };
                saved[place * part.len()..][..part.len()].copy_from_slice(cast_slice(old));
            }
        }
    }

    /// `part` of a sequence's old state, or nothing for zeros.
    ///
    /// # Safety
    ///
    /// The thread owns `part`, and does not write that sequence's old row while the result is in use.
    #[inline(always)]
    pub(super) unsafe fn old<'b>(
        &'b self,
        sequence: usize,
        part: &Range<usize>,
        saved: &'b [f32],
    ) -> Option<&'b [f32]> {
        match self.sources[sequence] {
            Source::Zeros => None,
            Source::Row(row) => {
                // SAFETY: the caller keeps writers out.
                Some(cast_slice(unsafe { self.memory.read(self.table, self.range(row, part)) }))
            }
            Source::Saved { place, .. } => Some(&saved[place * part.len()..][..part.len()]),
        }
    }

    /// `part` of one of a sequence's new states.
    ///
    /// # Safety
    ///
    /// The thread owns `part`, and holds nothing else of it in that row.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller promises exclusive use")]
    pub(super) unsafe fn slot(&self, sequence: usize, slot: usize, part: &Range<usize>) -> &mut [f32] {
        // SAFETY: the caller keeps others out.
        cast_slice_mut(unsafe { self.memory.write(self.range(self.states.target_row(sequence, slot), part)) })
    }

    /// Whether [`Self::old`] gives the memory of this `slot`.
    #[inline(always)]
    pub(super) fn starts_in(&self, sequence: usize, slot: usize) -> bool {
        self.states.is_in_place
            && self.sources[sequence] == Source::Row(self.states.target_row(sequence, slot))
    }
}
