//! Puts every update rule into one form, so that the kernels know nothing of norms and gates.

use gyre_ops::TensorDesc;
use gyre_ops::recurrent::{KeyNorm, Recurrence, Sizes, TokenRows, UpdateRule};

use super::*;
use crate::simd::math::{exp, sum};

/// The most heads that run as one.
const MAX_BUNDLE: usize = 32;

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
    /// Unless it is empty, this takes the place of the head's. It has one for each key channel, or for each value of `S`.
    pub(super) decays: &'a [f32],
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
    fn start(&self, [head, token, sequence]: [usize; 3]) -> usize {
        self.rows.offset(head, token, sequence) / size_of::<f32>()
    }

    #[inline(always)]
    fn row(&self, at: [usize; 3]) -> &'a [f32] {
        &self.values[self.start(at)..][..self.rows.width]
    }

    /// Fills `values` from consecutive heads, whose rows are one value each.
    #[inline(always)]
    fn gather(&self, first: [usize; 3], values: &mut [f32]) {
        let (rest, stride) = (&self.values[self.start(first)..], self.rows.strides[0] / size_of::<f32>());
        for (head, value) in values.iter_mut().enumerate() {
            *value = rest[head * stride];
        }
    }

    #[inline(always)]
    fn prefetch(&self, at: [usize; 3], heads: usize) {
        prefetch(self.values.as_ptr().wrapping_add(self.start(at)), self.rows.width * heads);
    }
}

/// The inputs of a recurrence, other than its states. Those that the rule lacks are empty.
pub(super) struct Tokens<'a> {
    op: Recurrence,
    /// With the heads of a bundle counted as the value channels of one.
    pub(super) sizes: Sizes,
    /// Heads in a bundle.
    bundle: usize,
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
        let bundle = bundle(op, &sizes);
        Ok(Self {
            op,
            sizes: Sizes {
                value_width: sizes.value_width * bundle,
                heads: sizes.heads / bundle,
                head_group: sizes.head_group / bundle,
                ..sizes
            },
            bundle,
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

    /// Whether a token has a decay for each value of the state.
    pub(super) fn has_bundles(&self) -> bool {
        self.bundle > 1
    }

    /// The values of scratch that [`Self::read`] needs.
    pub(super) fn scratch_values(&self) -> usize {
        (self.bundle + 1) * self.sizes.key_width + self.bundle
    }

    /// A head's rows for one token lie too far from those for the next to be prefetched by the processor.
    #[inline(always)]
    pub(super) fn prefetch(&self, head: Head, token: usize) {
        for operand in [&self.queries, &self.keys] {
            operand.prefetch([head.key_head, token, head.key_sequence], 1);
        }
        for operand in [&self.values, &self.gate, &self.low_rank[0], &self.low_rank[1]] {
            operand.prefetch([head.index * self.bundle, token, head.sequence], self.bundle);
        }
    }

    #[inline(always)]
    pub(super) fn read<'b, S: Simd>(
        &self,
        simd: S,
        head: Head,
        token: usize,
        scratch: &'b mut [f32],
    ) -> Token<'b>
    where
        'a: 'b,
    {
        let (at, key_at) =
            ([head.index * self.bundle, token, head.sequence], [head.key_head, token, head.key_sequence]);
        let (query, key, gate) = (self.queries.row(key_at), self.keys.row(key_at), self.gate.row(at));
        let (width, has_channel_decay) = (self.sizes.key_width, self.sizes.has_channel_decay);
        let (decays, rest) = scratch.split_at_mut(self.bundle * width);
        let (probe, values) = rest.split_at_mut(width);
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
                    (token.decays, token.probe) = (decays, probe);
                }
                let key_factor = norm_factor(self.op.norm, key);
                token.output_factor *= norm_factor(self.op.norm, query);
                token.value_factor = beta * key_factor;
                token.probe_factor = -token.value_factor * key_factor * token.head_decay;
            }
            UpdateRule::Mamba if has_channel_decay => {
                let mut steps = [0.0; MAX_BUNDLE];
                self.gate.gather(at, &mut steps[..self.bundle]);
                for (step, bias) in steps.iter_mut().zip(self.gate_bias.get(at[0]..).unwrap_or(&[])) {
                    *step += bias;
                }
                for step in &mut steps {
                    *step = softplus(*step);
                }
                let weights = self.head_weights[at[0] * width..].chunks_exact(width);
                for ((logs, weights), &step) in decays.chunks_exact_mut(width).zip(weights).zip(&steps) {
                    for (logs, weights) in logs.chunks_mut(S::LANES).zip(weights.chunks(S::LANES)) {
                        simd.store(simd.mul_f32(simd.load(weights), simd.splat_f32(step)), logs);
                    }
                }
                for log in &mut *decays {
                    *log = decay(*log);
                }
                token.decays = decays;
                if self.bundle == 1 {
                    token.value_factor = steps[0];
                } else {
                    self.values.gather(at, &mut values[..self.bundle]);
                    for (value, step) in values.iter_mut().zip(steps) {
                        *value *= step;
                    }
                    token.value = &values[..self.bundle];
                }
            }
            UpdateRule::Mamba => {
                token.value_factor = softplus(gate[0] + bias);
                token.head_decay = decay(token.value_factor * self.head_weights[head.index]);
            }
            UpdateRule::Rwkv6 => {
                let bonus = &self.head_weights[head.index * width..];
                for (((term, query), key), bonus) in probe.iter_mut().zip(query).zip(key).zip(bonus) {
                    *term = query * key * bonus;
                }
                (token.decays, token.bonus) = (gate, Some(sum(probe, |term| term)));
            }
            UpdateRule::Rwkv7 => {
                (token.probe, token.direction) = (self.low_rank[0].row(at), self.low_rank[1].row(at));
                (token.decays, token.probe_factor) = (gate, 1.0);
            }
            _ => token.decays = gate,
        }
        token
    }
}

/// Mamba-1's heads have one value channel each. So many of them, which share their keys, run as one head.
fn bundle(op: Recurrence, sizes: &Sizes) -> usize {
    let has_tiny_heads = op.rule == UpdateRule::Mamba && sizes.has_channel_decay && sizes.value_width == 1;
    if has_tiny_heads { MAX_BUNDLE.min(1 << sizes.head_group.trailing_zeros()) } else { 1 }
}

/// `e^x`. That of a very negative `x` is zero, as [`exp`]'s least result would make the state subnormal, and so slow.
#[inline(always)]
fn decay(x: f32) -> f32 {
    if x < -86.0 { 0.0 } else { exp(x) }
}

/// `ln(1 + e^x)`, in a form that vectorizes.
#[inline(always)]
fn softplus(x: f32) -> f32 {
    // ln(1 + y) is 2·artanh(z). As z is at most a third, eight terms of that series are accurate to one ulp.
    let y = decay(-x.abs());
    let z = y / (2.0 + y);
    let series =
        [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0].into_iter().fold(1.0 / 15.0, |sum, n| sum * (z * z) + 1.0 / n);
    x.max(0.0) + 2.0 * z * series
}

#[inline(always)]
fn norm_factor(norm: Option<KeyNorm>, values: &[f32]) -> f32 {
    let Some(KeyNorm { epsilon, scale }) = norm else { return 1.0 };
    scale / (sum(values, |x| x * x) / values.len() as f32 + epsilon).sqrt()
}
