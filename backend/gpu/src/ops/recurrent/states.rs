//! The states of a recurrent op as its kernels see them, and the launch that makes an update in place safe.

use super::*;
use crate::ops::args::SaveStatesParams;

const THREADS: u32 = 256;
/// Usually there is nothing to save, so a small grid is fastest.
const SAVING_CTAS: usize = 256;
/// Keeps a plan's scratch bounded. With more, the host's own gather and copy stay in the graph.
const MAX_SAVED_BYTES: usize = 256 << 20;

pub(super) const SAVE: Kernel = Kernel::new("save_states", Vec::new());

#[derive(Clone, Copy)]
pub(super) struct StatePlan {
    states: States,
    /// Where in scratch the states wait that another sequence overwrites.
    saved: Option<u64>,
}

impl StatePlan {
    pub fn new(states: States, scratch: &mut Scratch) -> Result<Self, Refusal> {
        let may_conflict = states.is_in_place && states.sequences > 1;
        let bytes = may_conflict.then(|| states.sequences * states.width * size_of::<f32>());
        check_limits([
            ("the number of sequences", states.sequences, MAX_GRID_AXIS),
            ("the bytes of states that are updated in place", bytes.unwrap_or(0), MAX_SAVED_BYTES),
        ])?;
        Ok(Self { states, saved: bytes.map(|bytes| scratch.reserve(bytes)) })
    }

    pub fn kernel(&self) -> Option<Kernel> {
        self.saved.map(|_| SAVE)
    }

    /// Saves what must be saved, and gives the states to the kernels that follow.
    pub fn launch(
        &self,
        stream: &mut dyn Dispatch,
        at: &Addresses<'_>,
        table: u64,
        rows: Option<u64>,
    ) -> Result<StateRows, Error> {
        let States { width, sequences, slots, target, .. } = self.states;
        let states = StateRows {
            table,
            rows: rows.unwrap_or(0),
            target: at
                .outputs
                .get(1)
                .map_or(0, |&new| after(new, target.first_row * width * size_of::<f32>())),
            saved: self.saved.map_or(0, |offset| at.scratch + offset),
            width: width as u64,
            height: self.states.rows as u64,
            first_row: target.first_row as u64,
            slot_rows: target.slot_rows as u64,
            sequences: count(sequences),
            slots: count(slots),
        };
        if self.saved.is_some() {
            let parts = width.div_ceil(THREADS as usize).min(SAVING_CTAS.div_ceil(sequences));
            let geometry = Geometry { grid: [count(parts), count(sequences), 1], ..blocks(1, THREADS) };
            stream.launch(&SAVE, geometry, &SaveStatesParams { states })?;
        }
        Ok(states)
    }
}
