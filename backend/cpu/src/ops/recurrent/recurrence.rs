//! Runs a recurrence token by token, on tiles of the state that stay in L1.
//!
//! The chunked form would save a quarter of the delta rule's arithmetic at most, as a CPU has no faster F32 matmul.

use gyre_ops::recurrent::{Recurrence, Sizes};

use super::columns::{GROUP, MAX_COLUMNS};
use super::states::StateTables;
use super::tile::{Tile, transpose};
use super::token::{Head, Token, Tokens};
use super::*;
use crate::buffer::MAX_INPUTS;

/// The values in a tile of columns: half of the smallest L1.
const TILE_VALUES: usize = 4096;

/// Tokens whose gates and norms are computed together, and then serve every tile of the head.
const CHUNK: usize = 16;

/// So many tokens gain more from the kernel for rows than it costs to transpose a state once.
const TOKENS_PER_TRANSPOSE: usize = 16;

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

/// Which kernel runs, and on what.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Columns,
    Rows,
    /// The state is stored as columns, and turned into rows for the time of a prompt.
    Transposed,
}

struct Job<'a> {
    sizes: Sizes,
    form: Form,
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
    let tokens = Tokens::new(op, sizes, signature.inputs(), operands.inputs)?;
    let sizes @ Sizes { key_width, value_width, heads, states, .. } = tokens.sizes;
    let places = op.inputs(&array::<_, MAX_INPUTS>(|index| index)[..operands.inputs.len()])?;
    let [new_states, ..] = operands.extra_outputs;
    let row_group = rows::VECTORS * with_simd!(level, |simd| size_of_val(&simd.zero())) / size_of::<f32>();
    let is_long = sizes.tokens >= TOKENS_PER_TRANSPOSE * (1 + states.slots);
    let (form, tile_columns) = if op.has_values_innermost() {
        (Form::Rows, value_width)
    } else if is_long && value_width >= row_group && !tokens.has_bundles() {
        (Form::Transposed, row_group)
    } else {
        (Form::Columns, (TILE_VALUES / key_width / GROUP * GROUP).clamp(GROUP, MAX_COLUMNS))
    };
    let job = Job {
        sizes,
        form,
        tile_columns,
        tokens,
        tables: StateTables::new(states, operands.inputs, (places.states, places.rows), new_states),
        output: SharedOperands::new(&[], operands.output),
    };
    let (head_values, token_values) = (key_width * value_width, CHUNK * job.tokens.scratch_values());
    let scratch_bytes = bytes(0..head_values + token_values + job.tables.saved_values(head_values)).end;
    // Heads are divided only when there are too few of them to keep the threads busy.
    let tiles = value_width.div_ceil(job.tile_columns);
    let shares = if heads >= 4 * threads.thread_count(cost) { 1 } else { tiles };
    let share_columns = (tiles / shares) * job.tile_columns;
    threads.for_each(cost, scratch_bytes, threads.ranges(cost, heads * shares, 1), |task, scratch| {
        let (state, rest) = cast_slice_mut(&mut scratch[..scratch_bytes]).split_at_mut(head_values);
        let (tokens, saved) = rest.split_at_mut(token_values);
        for head in task.start / shares..task.end.div_ceil(shares) {
            let column = |share: usize| value_width.min(share.saturating_sub(head * shares) * share_columns);
            let columns = column(task.start)..column(task.end);
            // SAFETY: no other task has these columns of this head.
            with_simd!(level, |simd| unsafe {
                job.run_head(simd.floats(), head, columns, [state, tokens, saved])
            });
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
        [state, scratch, saved]: [&mut [f32]; 3],
    ) {
        vectorized!(simd, {
            // SAFETY: the caller gives this thread the part.
            unsafe { self.tables.save(&self.part(head, &columns), saved) };
            for sequence in 0..self.sizes.states.sequences {
                let head = Head::new(&self.sizes, head, sequence);
                let mut share = Share { job: self, head, columns: columns.clone(), state, saved };
                if self.sizes.tokens == 1 {
                    // SAFETY: likewise.
                    unsafe { share.run_chunk(simd, 0, &[self.tokens.read(simd, head, 0, scratch)]) };
                    continue;
                }
                for chunk in pieces(0..self.sizes.tokens, CHUNK) {
                    let mut tokens = [Token::default(); CHUNK];
                    let shares = scratch.chunks_exact_mut(self.tokens.scratch_values());
                    for ((token, index), scratch) in tokens.iter_mut().zip(chunk.clone()).zip(shares) {
                        *token = self.tokens.read(simd, head, index, scratch);
                    }
                    // SAFETY: likewise.
                    unsafe { share.run_chunk(simd, chunk.start, &tokens[..chunk.len()]) };
                }
            }
        });
    }
}

/// Some columns of one head in one sequence. Its methods are unsafe to call unless no other thread has those columns.
struct Share<'a> {
    job: &'a Job<'a>,
    head: Head,
    columns: Range<usize>,
    /// Holds the states that are not results. Unlike a host's tensors, it is aligned for any vector.
    state: &'a mut [f32],
    saved: &'a [f32],
}

impl Share<'_> {
    /// Applies `tokens`, whose first has the index `first`.
    unsafe fn run_chunk<S: Simd>(&mut self, simd: S, first: usize, tokens: &[Token]) {
        let (job, head) = (self.job, self.head);
        let Sizes { value_width, heads, tokens: count, .. } = job.sizes;
        vectorized!(simd, {
            for channels in pieces(self.columns.clone(), job.tile_columns) {
                for (index, token) in (first..).zip(tokens) {
                    if channels.start == self.columns.start && index + CHUNK < count {
                        job.tokens.prefetch(head, index + CHUNK);
                    }
                    let row = ((head.sequence * count + index) * heads + head.index) * value_width;
                    let outputs = bytes(row + channels.start..row + channels.end);
                    // SAFETY: the caller gives this thread these columns.
                    unsafe {
                        let (first, outputs) = (channels.start, cast_slice_mut(job.output.write(outputs)));
                        match job.form {
                            Form::Columns => columns::apply(
                                simd,
                                token,
                                (self.tile(index, &channels), index == 0),
                                first,
                                outputs,
                            ),
                            Form::Rows => {
                                rows::apply(simd, token, self.tile(index, &channels), first, outputs)
                            }
                            Form::Transposed => {
                                self.apply_transposed(simd, (index, token), &channels, outputs)
                            }
                        }
                    }
                }
            }
        });
    }

    /// The values of a state that this share has, those of some of its `channels`, and where the latter lie in the former.
    #[inline(always)]
    fn parts(&self, channels: &Range<usize>) -> [Range<usize>; 3] {
        let (whole, part) =
            (self.job.part(self.head.index, &self.columns), self.job.part(self.head.index, channels));
        let within = part.start - whole.start..part.end - whole.start;
        [whole, part, within]
    }

    #[inline(always)]
    unsafe fn apply_transposed<S: Simd>(
        &mut self,
        simd: S,
        (index, token): (usize, &Token),
        channels: &Range<usize>,
        outputs: &mut [f32],
    ) {
        let (Job { tables, sizes, .. }, [whole, part, within]) = (self.job, self.parts(channels));
        let (slot, state) = (sizes.tokens - 1 - index, &mut self.state[within.clone()]);
        if index == 0 {
            // SAFETY: the caller gives this thread the part, and it holds no new state.
            match unsafe { tables.old(self.head.sequence, &whole, self.saved) } {
                Some(old) => transpose(&old[within], sizes.key_width, state),
                None => state.fill(0.0),
            }
        }
        rows::apply(simd, token, Tile::in_place(state), channels.start, outputs);
        if slot < tables.slots() {
            // SAFETY: the caller gives this thread the part, and it holds no other state.
            transpose(state, channels.len(), unsafe { tables.slot(self.head.sequence, slot, &part) });
        }
    }

    /// A token reads the state where the one before left it. If the new one is a result, it goes straight to its slot.
    #[inline(always)]
    unsafe fn tile(&mut self, token: usize, channels: &Range<usize>) -> Tile<'_> {
        let (Job { tables, sizes, .. }, [whole, part, within]) = (self.job, self.parts(channels));
        let sequence = self.head.sequence;
        let (slot, state) = (sizes.tokens - 1 - token, &mut self.state[within.clone()]);
        // SAFETY: the caller gives this thread the part. Slots are distinct rows, and the old state is read from the table
        // only if it is not in the slot that is written.
        unsafe {
            let old = || tables.old(sequence, &whole, self.saved).map(|old| &old[within]);
            if slot >= tables.slots() {
                return if token == 0 { Tile::apart(old(), state) } else { Tile::in_place(state) };
            }
            let new = tables.slot(sequence, slot, &part);
            match token {
                0 if tables.starts_in(sequence, slot) => Tile::in_place(new),
                0 => Tile::apart(old(), new),
                _ if slot + 1 == tables.slots() => Tile::apart(Some(state), new),
                _ => Tile::apart(Some(tables.slot(sequence, slot + 1, &part)), new),
            }
        }
    }
}
