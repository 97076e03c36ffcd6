//! Puts every update rule into one form, so that the kernels know nothing of norms and gates.

use gyre_ops::TensorDesc;
use gyre_ops::recurrent::{KeyNorm, Recurrence, Sizes, TokenRows, UpdateRule};

use super::*;
use crate::simd::math::{exp, sum};

/// What one token does to a head's state `S`.
///
/// With `p = probe_factor·Sᵀprobe`, it is `S ← decay·S + key(value_factor·value)ᵀ + direction·pᵀ`. The output is
/// `output_factor·Sᵀquery`. A norm only changes the factors.
#[derive(Clone, Copy, Default)]
pub(super) struct Token<'a> {
    pub(super) query: &'a [f32],
    pub(super) key: &'a [f32],
    pub(super) value: &'a [f32],
    pub(super) head_decay: f32,
    /// Takes the place of the head's, unless it is empty.
    pub(super) channel_decay: &'a [f32],
    /// Empty for a rule that does not read the state in order to update it.
    pub(super) probe: &'a [f32],
    /// Empty if it is the key.
    pub(super) direction: &'a [f32],
    pub(super) value_factor: f32,
    pub(super) probe_factor: f32,
    pub(super) output_factor: f32,
    /// With it, the output comes from the old state, and gets so many times the value.
    pub(super) bonus: Option<f32>,
}

#[derive(Clone, Copy)]
struct Operand<'a> {
    values: &'a [f32],
    rows: TokenRows,
}

impl<'a> Operand<'a> {
    #[inline(always)]
    fn row(&self, [head, token, sequence]: [usize; 3]) -> &'a [f32] {
        &self.values[self.rows.offset(head, token, sequence) / size_of::<f32>()..][..self.rows.width]
    }
}

/// The inputs of a recurrence, other than its states. Those that the rule lacks are empty.
pub(super) struct Tokens<'a> {
    op: Recurrence,
    sizes: Sizes,
    output_scale: f32,
    queries: Operand<'a>,
    keys: Operand<'a>,
    values: Operand<'a>,
    gate: Operand<'a>,
    beta: Operand<'a>,
    low_rank: [Operand<'a>; 2],
    head_weights: &'a [f32],
    gate_bias: &'a [f32],
}

/// A head in a sequence, and where its queries and keys are.
#[derive(Clone, Copy)]
pub(super) struct Head {
    pub(super) index: usize,
    pub(super) sequence: usize,
    key_head: usize,
    key_sequence: usize,
}

impl Head {
    #[inline(always)]
    pub(super) fn new(sizes: &Sizes, index: usize, sequence: usize) -> Self {
        Self {
            index,
            sequence,
            key_head: sizes.key_head(index),
            key_sequence: sequence / sizes.sequence_group,
        }
    }
}

impl<'a> Tokens<'a> {
    pub(super) fn new(
        op: Recurrence,
        sizes: Sizes,
        descs: &[TensorDesc],
        inputs: &[&'a [u8]],
    ) -> Result<Self, Refusal> {
        let (descs, inputs) = (op.inputs(descs)?, op.inputs(inputs)?);
        let operand = |bytes, desc| Operand { values: cast_slice(bytes), rows: sizes.rows(&desc) };
        let absent = Operand { values: &[], rows: TokenRows { width: 0, strides: [0; 3] } };
        let low_rank = inputs.low_rank.zip(descs.low_rank);
        Ok(Self {
            op,
            sizes,
            output_scale: op.output_scale(sizes.key_width),
            queries: operand(inputs.queries, descs.queries),
            keys: operand(inputs.keys, descs.keys),
            values: operand(inputs.values, descs.values),
            gate: Operand { values: cast_slice(inputs.gate), rows: op.gate_rows(&sizes, &descs.gate) },
            beta: inputs.beta.zip(descs.beta).map_or(absent, |(bytes, desc)| operand(bytes, desc)),
            low_rank: low_rank
                .map_or([absent; 2], |(bytes, descs)| array(|at| operand(bytes[at], descs[at]))),
            head_weights: inputs.head_weights.map_or(&[], cast_slice),
            gate_bias: inputs.gate_bias.map_or(&[], cast_slice),
        })
    }

    /// The values of scratch that [`Self::read`] needs.
    pub(super) fn scratch_values(&self) -> usize {
        2 * self.sizes.key_width
    }

    /// A head's rows for one token lie too far from those for the next to be prefetched by the processor.
    #[inline(always)]
    pub(super) fn prefetch(&self, head: Head, token: usize) {
        for operand in [&self.queries, &self.keys] {
            prefetch_beyond(operand.row([head.key_head, token, head.key_sequence]), 0);
        }
        for operand in [&self.values, &self.gate, &self.low_rank[0], &self.low_rank[1]] {
            prefetch_beyond(operand.row([head.index, token, head.sequence]), 0);
        }
    }

    #[inline(always)]
    pub(super) fn read<'b>(&self, head: Head, token: usize, scratch: &'b mut [f32]) -> Token<'b>
    where
        'a: 'b,
    {
        let (at, key_at) = ([head.index, token, head.sequence], [head.key_head, token, head.key_sequence]);
        let (query, key, gate) = (self.queries.row(key_at), self.keys.row(key_at), self.gate.row(at));
        let (width, has_channel_decay) = (self.sizes.key_width, self.sizes.has_channel_decay);
        let (decays, probe) = scratch[..2 * width].split_at_mut(width);
        let bias = self.gate_bias.get(head.index).copied().unwrap_or(0.0);
        let mut token = Token {
            query,
            key,
            value: self.values.row(at),
            value_factor: 1.0,
            output_factor: self.output_scale,
            ..Token::default()
        };
        match self.op.rule {
            UpdateRule::GatedDelta => {
                let mut beta = self.beta.row(at)[0];
                if self.op.computes_gates {
                    beta = 1.0 / (1.0 + exp(-beta));
                    token.head_decay = decay(self.head_weights[head.index] * softplus(gate[0] + bias));
                } else {
                    token.head_decay = if has_channel_decay { 1.0 } else { decay(gate[0]) };
                }
                token.probe = key;
                if has_channel_decay {
                    for (((slot, probe), &gate), key) in decays.iter_mut().zip(&mut *probe).zip(gate).zip(key)
                    {
                        *slot = decay(gate);
                        *probe = *slot * key;
                    }
                    (token.channel_decay, token.probe) = (decays, probe);
                }
                let key_factor = norm_factor(self.op.norm, key);
                token.output_factor *= norm_factor(self.op.norm, query);
                token.value_factor = beta * key_factor;
                token.probe_factor = -token.value_factor * key_factor * token.head_decay;
            }
            UpdateRule::Mamba => {
                let step = softplus(gate[0] + bias);
                token.value_factor = step;
                if has_channel_decay {
                    for (slot, weight) in decays.iter_mut().zip(&self.head_weights[head.index * width..]) {
                        *slot = decay(step * weight);
                    }
                    token.channel_decay = decays;
                } else {
                    token.head_decay = decay(step * self.head_weights[head.index]);
                }
            }
            UpdateRule::Rwkv6 => {
                let bonus = &self.head_weights[head.index * width..];
                for (((term, query), key), bonus) in probe.iter_mut().zip(query).zip(key).zip(bonus) {
                    *term = query * key * bonus;
                }
                (token.channel_decay, token.bonus) = (gate, Some(sum(probe, |term| term)));
            }
            UpdateRule::Rwkv7 => {
                (token.probe, token.direction) = (self.low_rank[0].row(at), self.low_rank[1].row(at));
                (token.channel_decay, token.probe_factor) = (gate, 1.0);
            }
            _ => token.channel_decay = gate,
        }
        token
    }
}

/// `e^x`. That of a very negative `x` is zero, as [`exp`]'s least result would make the state subnormal, and so slow.
#[inline(always)]
fn decay(x: f32) -> f32 {
    if x < -86.0 { 0.0 } else { exp(x) }
}

#[inline(always)]
fn softplus(x: f32) -> f32 {
    x.max(0.0) + exp(-x.abs()).ln_1p()
}

#[inline(always)]
fn norm_factor(norm: Option<KeyNorm>, values: &[f32]) -> f32 {
    let Some(KeyNorm { epsilon, scale }) = norm else { return 1.0 };
    scale / (sum(values, |x| x * x) / values.len() as f32 + epsilon).sqrt()
}
