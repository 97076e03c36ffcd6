//! Runs a recurrence token by token, on tiles of the state that stay in L1.
//!
//! The chunked form would save a quarter of the delta rule's arithmetic at most, as a CPU has no faster F32 matmul.

use gyre_ops::recurrent::{Recurrence, Sizes};

use super::states::StateTables;
use super::token::{Head, Token, Tokens};
use super::update::{self, GROUP, MAX_COLUMNS};
use super::*;
use crate::buffer::MAX_INPUTS;

/// The values in a tile: half of the smallest L1.
const TILE_VALUES: usize = 4096;

/// Tokens whose gates and norms are computed together, and then serve every tile of the head.
const CHUNK: usize = 16;

/// The cost of a token's gates, in values of the state.
const GATE_VALUES: usize = 256;

pub(super) fn plan(op: Recurrence, signature: &Signature) -> Result<Kernel, Refusal> {
    let sizes = op.sizes(signature.inputs())?;
    let Sizes { key_width, value_width, heads, tokens, states, .. } = sizes;
    // A core updates about as many values in L1 as it streams bytes.
    let updates = (key_width * value_width + GATE_VALUES).saturating_mul(heads * tokens * states.sequences);
    let cost = updates.saturating_add(memory_cost(states.width * states.sequences * states.slots));
    Ok(Kernel::new(cost, move |call| run(op, sizes, call)))
}

struct Job<'a> {
    sizes: Sizes,
    has_values_innermost: bool,
    /// The value channels in a tile.
    tile_columns: usize,
    tokens: Tokens<'a>,
    tables: StateTables<'a>,
    output: SharedOperands<'a>,
}

fn run(
    op: Recurrence,
    sizes: Sizes,
    Call { level, signature, cost, operands, threads, .. }: Call,
) -> Result<(), Error> {
    let Sizes { key_width, value_width, heads, states, .. } = sizes;
    let places = op.inputs(&array::<_, MAX_INPUTS>(|index| index)[..operands.inputs.len()])?;
    let [new_states, ..] = operands.extra_outputs;
    let has_values_innermost = op.has_values_innermost();
    let columns_that_fit = (TILE_VALUES / key_width / GROUP * GROUP).clamp(GROUP, MAX_COLUMNS);
    let job = Job {
        sizes,
        has_values_innermost,
        tile_columns: if has_values_innermost { value_width } else { columns_that_fit },
        tokens: Tokens::new(op, sizes, signature.inputs(), operands.inputs)?,
        tables: StateTables::new(states, operands.inputs, (places.states, places.rows), new_states),
        output: SharedOperands::new(&[], operands.output),
    };
    let token_values = CHUNK * job.tokens.scratch_values();
    let scratch_bytes = bytes(0..token_values + job.tables.saved_values(key_width * value_width)).end;
    // Heads are divided only when there are too few of them to keep the threads busy.
    let tiles = value_width.div_ceil(job.tile_columns);
    let shares = if heads >= 4 * threads.thread_count(cost) { 1 } else { tiles };
    let share_columns = (tiles / shares) * job.tile_columns;
    threads.for_each(cost, scratch_bytes, threads.ranges(cost, heads * shares, 1), |task, scratch| {
        let (scratch, saved) = cast_slice_mut(&mut scratch[..scratch_bytes]).split_at_mut(token_values);
        for head in task.start / shares..task.end.div_ceil(shares) {
            let column = |share: usize| value_width.min(share.saturating_sub(head * shares) * share_columns);
            let columns = column(task.start)..column(task.end);
            // SAFETY: no other task has these columns of this head.
            with_simd!(level, |simd| unsafe { job.run_head(simd.floats(), head, columns, scratch, saved) });
        }
    })
}

impl Job<'_> {
    /// The values of a state that belong to some `columns` of a head.
    #[inline(always)]
    fn part(&self, head: usize, columns: &Range<usize>) -> Range<usize> {
        let start = |column| (head * self.sizes.value_width + column) * self.sizes.key_width;
        start(columns.start)..start(columns.end)
    }

    /// # Safety
    ///
    /// No other thread has these `columns` of the head, in the states or in the output.
    unsafe fn run_head<S: Simd>(
        &self,
        simd: S,
        head: usize,
        columns: Range<usize>,
        scratch: &mut [f32],
        saved: &mut [f32],
    ) {
        let part = self.part(head, &columns);
        vectorized!(simd, {
            // SAFETY: the caller gives this thread the part.
            unsafe { self.tables.save(&part, saved) };
            for sequence in 0..self.sizes.states.sequences {
                // SAFETY: likewise, and the last sequence's state is no longer in use.
                let state = unsafe { self.tables.start(sequence, &part, saved) };
                let head = Head::new(&self.sizes, head, sequence);
                if self.sizes.tokens == 1 {
                    let token = [self.tokens.read(head, 0, scratch)];
                    // SAFETY: likewise.
                    unsafe { self.run_chunk(simd, head, (0, &token), columns.clone(), state) };
                    continue;
                }
                for chunk in pieces(0..self.sizes.tokens, CHUNK) {
                    let mut tokens = [Token::default(); CHUNK];
                    let shares = scratch.chunks_exact_mut(self.tokens.scratch_values());
                    for ((token, index), scratch) in tokens.iter_mut().zip(chunk.clone()).zip(shares) {
                        *token = self.tokens.read(head, index, scratch);
                    }
                    let tokens = (chunk.start, &tokens[..chunk.len()]);
                    // SAFETY: likewise.
                    unsafe { self.run_chunk(simd, head, tokens, columns.clone(), state) };
                }
            }
        });
    }

    /// Applies `tokens`, whose first has the index `first`, to the `state` of some `columns`.
    ///
    /// # Safety
    ///
    /// As for [`Self::run_head`], and the thread holds nothing of the tables but `state`, which is in slot 0.
    unsafe fn run_chunk<S: Simd>(
        &self,
        simd: S,
        head: Head,
        (first, tokens): (usize, &[Token]),
        columns: Range<usize>,
        state: &mut [f32],
    ) {
        let Sizes { key_width, value_width, heads, tokens: count, .. } = self.sizes;
        vectorized!(simd, {
            for channels in pieces(columns.clone(), self.tile_columns) {
                let tile =
                    &mut state[(channels.start - columns.start) * key_width..][..channels.len() * key_width];
                for (index, token) in (first..).zip(tokens) {
                    if channels.start == columns.start && index + CHUNK < count {
                        self.tokens.prefetch(head, index + CHUNK);
                    }
                    let row = ((head.sequence * count + index) * heads + head.index) * value_width;
                    // SAFETY: the caller gives this thread these columns.
                    let outputs =
                        unsafe { self.output.write(bytes(row + channels.start..row + channels.end)) };
                    if self.has_values_innermost {
                        update::values_innermost(simd, token, tile, cast_slice_mut(outputs));
                    } else {
                        let values = &token.value[channels.clone()];
                        update::keys_innermost(
                            simd,
                            token,
                            (tile, index == 0),
                            values,
                            cast_slice_mut(outputs),
                        );
                    }
                    let slot = count - 1 - index;
                    if (1..self.tables.slots()).contains(&slot) {
                        let part = self.part(head.index, &channels);
                        // SAFETY: the caller gives this thread the part, and `state` lies in another row.
                        unsafe { self.tables.slot(head.sequence, slot, &part) }.copy_from_slice(tile);
                    }
                }
            }
        });
    }
}
