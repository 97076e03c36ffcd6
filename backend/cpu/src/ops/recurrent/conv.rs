//! The causal convolution. Its vectors run along the channels, so a block of channels of each operand is first
//! gathered into rows: one for each tap, and one for each token.

use gyre_ops::recurrent::{SsmConv, States};

use super::states::StateTables;
use super::*;
use crate::buffer::MAX_INPUTS;
use crate::simd::math::exp;

/// Channels in a block.
const BLOCK: usize = 256;

/// Tokens that are gathered at a time.
const CHUNK: usize = 16;

type Row = [f32; BLOCK];

pub(super) fn plan(op: SsmConv, signature: &Signature) -> Result<Kernel, Refusal> {
    let states = op.states(signature.inputs())?;
    let gathered = signature.inputs()[..2].iter().map(|input| input.values()).sum::<usize>();
    let cost = memory_cost(gathered + signature.output().values());
    Ok(Kernel::new(cost, move |call| run(op, states, call)))
}

struct Job<'a> {
    silu: bool,
    taps: usize,
    /// C, T and N.
    shape: [usize; 3],
    x: &'a [f32],
    /// Values from one token, channel and sequence to the next.
    strides: [usize; 3],
    weights: &'a [f32],
    bias: Option<&'a [f32]>,
    tables: Option<StateTables<'a>>,
    output: SharedOperands<'a>,
}

fn run(
    op: SsmConv,
    states: Option<States>,
    Call { level, signature, cost, operands, threads, .. }: Call,
) -> Result<(), Error> {
    let (descs, inputs) = (op.inputs(signature.inputs())?, op.inputs(operands.inputs)?);
    let places = op.inputs(&array::<_, MAX_INPUTS>(|index| index)[..operands.inputs.len()])?;
    let ([channels, tokens, sequences, _], taps) = (signature.output().shape(), descs.weights.width());
    let [new_states, ..] = operands.extra_outputs;
    let job = Job {
        silu: op.silu,
        taps,
        shape: [channels, tokens, sequences],
        x: cast_slice(inputs.x),
        strides: array(|axis| descs.x.strides()[axis] / size_of::<f32>()),
        weights: cast_slice(inputs.weights),
        bias: inputs.bias.map(cast_slice),
        tables: (states.zip(places.states)).map(|(states, table)| {
            StateTables::new(states, operands.inputs, (table, places.rows), new_states)
        }),
        output: SharedOperands::new(&[], operands.output),
    };
    let row_values = (2 * taps - 1 + CHUNK) * BLOCK;
    let saved_values = job.tables.as_ref().map_or(0, |tables| tables.saved_values((taps - 1) * BLOCK));
    let scratch_bytes = bytes(0..row_values + saved_values).end;
    threads.for_each(cost, scratch_bytes, threads.ranges(cost, channels, BLOCK / 4), |task, scratch| {
        let (rows, saved) = cast_slice_mut(&mut scratch[..scratch_bytes]).split_at_mut(row_values);
        for block in pieces(task, BLOCK) {
            // SAFETY: no other task has these channels.
            vectorized!(level, unsafe { job.run_block(block, rows.as_chunks_mut().0, saved) });
        }
    })
}

impl Job<'_> {
    /// # Safety
    ///
    /// No other thread has the channels of `block`, in the states or in the output.
    #[inline(always)]
    unsafe fn run_block(&self, block: Range<usize>, rows: &mut [Row], saved: &mut [f32]) {
        let ([channels, tokens, sequences], history) = (self.shape, self.taps - 1);
        let [token_stride, channel_stride, sequence_stride] = self.strides;
        let (count, part) = (block.len(), block.start * history..block.end * history);
        let (weights, signal) = rows.split_at_mut(self.taps);
        gather(&self.weights[block.start * self.taps..], [1, self.taps], count, weights);
        if let Some(tables) = &self.tables {
            // SAFETY: the caller gives this thread the part.
            unsafe { tables.save(&part, saved) };
        }
        for sequence in 0..sequences {
            let x = &self.x[sequence * sequence_stride + block.start * channel_stride..];
            // The rows at the start of a chunk that come from elsewhere than `x`.
            let mut known = 0;
            if let Some(tables) = &self.tables {
                // SAFETY: likewise, and the old state is copied before a new one is written.
                match unsafe { tables.old(sequence, &part, saved) } {
                    Some(old) => gather(old, [1, history], count, &mut signal[..history]),
                    None => signal[..history].fill([0.0; BLOCK]),
                }
                known = history;
            }
            let mut next = 0;
            for chunk in pieces(0..tokens, CHUNK) {
                let fresh = &mut signal[known..history + chunk.len()];
                gather(&x[next * token_stride..], [token_stride, channel_stride], count, fresh);
                (known, next) = (history, next + fresh.len());
                for (at, token) in chunk.clone().enumerate() {
                    let row = (sequence * tokens + token) * channels;
                    // SAFETY: the caller gives this thread these channels.
                    let outputs = unsafe { self.output.write(bytes(row + block.start..row + block.end)) };
                    if channel_stride == 1 && next + at < tokens {
                        prefetch(x.as_ptr().wrapping_add((next + at) * token_stride), count);
                    }
                    self.convolve(&signal[at..], weights, block.start, cast_slice_mut(outputs));
                    let slot = tokens - 1 - token;
                    if let Some(tables) = self.tables.as_ref().filter(|tables| slot < tables.slots()) {
                        // SAFETY: likewise, and the thread holds no other state.
                        interleave(&signal[at + 1..][..history], unsafe {
                            tables.slot(sequence, slot, &part)
                        });
                    }
                }
                if chunk.end < tokens {
                    signal.copy_within(CHUNK..CHUNK + history, 0);
                }
            }
        }
    }

    /// One token's `outputs`, which start at the channel `first`.
    #[inline(always)]
    fn convolve(&self, signal: &[Row], weights: &[Row], first: usize, outputs: &mut [f32]) {
        match self.bias {
            Some(bias) => outputs.copy_from_slice(&bias[first..][..outputs.len()]),
            None => outputs.fill(0.0),
        }
        for (signal, weights) in signal.iter().zip(weights) {
            for ((sum, x), weight) in outputs.iter_mut().zip(signal).zip(weights) {
                *sum += x * weight;
            }
        }
        if self.silu {
            for sum in outputs {
                *sum /= 1.0 + exp(-*sum);
            }
        }
    }
}

/// Fills the first `count` channels of `rows`. The strides are those of a row and of a channel in `values`.
#[inline(always)]
fn gather(values: &[f32], strides: [usize; 2], count: usize, rows: &mut [Row]) {
    match (strides, rows) {
        ([stride, 1], rows) => {
            for (index, row) in rows.iter_mut().enumerate() {
                row[..count].copy_from_slice(&values[index * stride..][..count]);
            }
        }
        // Nearly all models have four taps. With a known number of rows, the compiler uses permutes.
        ([1, 3], [a, b, c]) => deinterleave(&values[..3 * count], [a, b, c]),
        ([1, 4], [a, b, c, d]) => deinterleave(&values[..4 * count], [a, b, c, d]),
        ([row_stride, channel_stride], rows) => {
            for channel in 0..count.min(BLOCK) {
                for (index, row) in rows.iter_mut().enumerate() {
                    row[channel] = values[index * row_stride + channel * channel_stride];
                }
            }
        }
    }
}

#[inline(always)]
fn deinterleave<const N: usize>(values: &[f32], mut rows: [&mut Row; N]) {
    for (channel, values) in (0..BLOCK).zip(values.as_chunks::<N>().0) {
        for (row, &value) in rows.iter_mut().zip(values) {
            row[channel] = value;
        }
    }
}

/// Fills `values` with each channel of `rows` in turn.
#[inline(always)]
fn interleave(rows: &[Row], values: &mut [f32]) {
    if let [a, b, c] = rows {
        for (channel, values) in (0..BLOCK).zip(values.as_chunks_mut().0) {
            *values = [a[channel], b[channel], c[channel]];
        }
        return;
    }
    for (channel, values) in values.chunks_exact_mut(rows.len()).enumerate() {
        for (value, row) in values.iter_mut().zip(rows) {
            *value = row[channel];
        }
    }
}
