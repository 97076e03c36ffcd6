//! Recurrences and the causal convolution before them.

use gyre_ops::recurrent::{KeyNorm, Recurrence, SsmConv, StateCache, UpdateRule};

use super::*;
use crate::problem::data::{Layout, floats};

const GLA: UpdateRule = UpdateRule::GatedLinear { scale: 0.25 };

/// One use of a recurrence.
#[derive(Clone, Copy)]
struct Layer {
    op: Recurrence,
    /// K, V, G and H.
    heads: [usize; 4],
    tokens: usize,
    sequences: usize,
    has_channel_decay: bool,
    layout: Layout,
}

fn uniform(rng: &mut Rng, desc: TensorDesc, low: f32, high: f32) -> Input {
    holding(desc, &random::values(desc.values(), || low + (high - low) * rng.f32()))
}

/// A cache with room for `slots` snapshots, whose first row is 1.
fn cache(sequences: usize, slots: usize) -> (StateCache, usize) {
    (StateCache { first_row: 1, slot_rows: sequences + 2 }, slots * (sequences + 2))
}

/// Each sequence's old state. The first reads the last one's new row, the second names no row, the third stays in
/// its own, and others take any.
fn state_rows(rng: &mut Rng, sequences: usize, rows: usize) -> Result<Input, Refusal> {
    let first = [sequences as i32, -1, 3].into_iter().map(|row| row.min(rows as i32 - 1));
    input(I32, &[sequences], |count| {
        first.chain(std::iter::repeat_with(|| rng.i32(0..rows as i32))).take(count).collect()
    })
}

impl Layer {
    fn new(rule: UpdateRule, heads: [usize; 4], tokens: usize, sequences: usize) -> Self {
        let has_channel_decay = !matches!(rule, UpdateRule::GatedDelta | UpdateRule::Mamba);
        Self { op: Recurrence::new(rule, 1), heads, tokens, sequences, has_channel_decay, layout: Dense }
    }

    fn per_channel(self) -> Self {
        Self { has_channel_decay: true, ..self }
    }

    fn laid_out(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    fn snapshots(mut self, count: u32) -> Self {
        self.op.snapshots = count;
        self
    }

    /// With all that the fusion passes add to this rule.
    fn fused(mut self) -> Self {
        let is_delta = self.op.rule == UpdateRule::GatedDelta;
        self.op.norm =
            is_delta.then_some(KeyNorm { epsilon: 1e-6, scale: (self.heads[0] as f32).sqrt().recip() });
        self.op.computes_gates = self.op.rule == UpdateRule::Mamba || !self.has_channel_decay;
        self.op.cache = Some(cache(self.sequences, self.op.snapshots as usize).0);
        self
    }

    fn name(&self) -> String {
        let Self { op, heads, tokens, sequences, layout, .. } = self;
        let decay = if self.has_channel_decay { "channel" } else { "head" };
        let form = if op.cache.is_some() { ", fused" } else { "" };
        let (name, snapshots) = (Op::Recurrence(*op).name(), op.snapshots);
        format!(
            "{name} {heads:?}, {sequences} x {tokens} tokens, {snapshots} snapshots, decay per {decay}, {layout:?}{form}"
        )
    }

    fn problem(&self, rng: &mut Rng) -> Result<Problem, Refusal> {
        let Self { op, heads: [key_width, value_width, key_heads, heads], tokens, sequences, layout, .. } =
            *self;
        let rows = |width, heads| layout.of(F32, [width, heads, tokens, sequences]);
        let dense = |width| Dense.of(F32, [width, heads, 1, 1]);
        let decay_width = if self.has_channel_decay { key_width } else { 1 };
        // Keys of about unit length keep the delta rule stable. Their mean keeps q·k, by which a row's errors are
        // measured, away from zero.
        let unit = (key_width as f32).sqrt().recip();
        // An output row of one value has nothing else to measure by, so none of its terms may cancel.
        let low = if value_width == 1 { 0.0 } else { -1.0 };
        let mut inputs = vec![
            uniform(rng, rows(key_width, key_heads), low * unit, 1.8 * unit),
            uniform(rng, rows(key_width, key_heads), low * unit, 1.8 * unit),
            uniform(rng, rows(value_width, heads), low, 2.0),
        ];
        match op.rule {
            UpdateRule::GatedDelta if op.computes_gates => {
                inputs.extend([
                    uniform(rng, rows(1, heads), -4.0, 2.0),
                    uniform(rng, rows(1, heads), -3.0, 3.0),
                ]);
                inputs.push(uniform(rng, dense(1), -0.5, 0.0));
            }
            UpdateRule::GatedDelta => {
                inputs.extend([
                    uniform(rng, rows(decay_width, heads), -0.3, 0.0),
                    uniform(rng, rows(1, heads), 0.1, 1.0),
                ]);
            }
            UpdateRule::Mamba => {
                inputs.push(uniform(rng, layout.of(F32, [heads, tokens, sequences, 1]), -3.0, 2.0));
                inputs.push(uniform(rng, dense(decay_width), -0.5, 0.0));
            }
            _ => inputs.push(uniform(rng, rows(key_width, heads), 0.7, 1.0)),
        }
        match op.rule {
            UpdateRule::Rwkv6 => inputs.push(uniform(rng, dense(key_width), 0.0, 1.0)),
            UpdateRule::Rwkv7 => {
                inputs.extend([(); 2].map(|()| uniform(rng, rows(key_width, heads), -0.5 * unit, 0.5 * unit)))
            }
            _ => inputs.extend(op.computes_gates.then(|| uniform(rng, dense(1), -1.0, 1.0))),
        }
        let is_indexed = op.cache.is_some() || op.rule == UpdateRule::Mamba;
        let state_count = if is_indexed { cache(sequences, op.snapshots as usize).1 } else { sequences };
        inputs.push(uniform(
            rng,
            Dense.of(F32, [key_width * value_width * heads, state_count, 1, 1]),
            0.2 * low,
            0.4,
        ));
        inputs.extend(is_indexed.then(|| state_rows(rng, sequences, state_count)).transpose()?);
        Problem::new(Op::Recurrence(op), inputs, None)
    }

    fn add(self, list: &mut List, size: Size) {
        list.problem(size, self.name(), move |rng| self.problem(rng));
    }
}

pub(super) fn add(list: &mut List) {
    use UpdateRule::{GatedDelta, Mamba, Rwkv6, Rwkv7};
    for (tokens, sequences) in [(1, 1), (3, 4), (37, 2)] {
        let layer = |rule, heads| Layer::new(rule, heads, tokens, sequences);
        let (delta, mamba) = (layer(GatedDelta, [128, 32, 1, 2]), layer(Mamba, [96, 16, 2, 4]));
        for layer in [
            delta,
            delta.snapshots(4).fused(),
            delta.per_channel().fused(),
            layer(GatedDelta, [20, 20, 2, 4]).snapshots(2).laid_out(Gaps(1)),
            layer(GatedDelta, [64, 80, 1, 1]).per_channel().laid_out(Permuted),
            mamba.snapshots(3),
            mamba.fused().laid_out(Gaps(4)),
            layer(Mamba, [256, 6, 1, 2]),
            layer(Mamba, [16, 1, 1, 40]).per_channel(),
            layer(GLA, [24, 24, 2, 2]),
            layer(Rwkv6, [16, 16, 3, 3]).snapshots(2),
            layer(Rwkv7, [16, 16, 2, 2]).fused(),
        ] {
            layer.add(list, Small);
        }
    }
    for (tokens, sequences) in [(1, 1), (4, 3), (130, 1)] {
        let layer = |rule, heads| Layer::new(rule, heads, tokens, sequences);
        for layer in [
            layer(GatedDelta, [128, 128, 4, 12]).snapshots(4).fused(),
            layer(GatedDelta, [128, 128, 8, 8]).per_channel(),
            layer(Mamba, [128, 64, 2, 16]).fused(),
            layer(Mamba, [16, 1, 1, 1536]).per_channel(),
            layer(GLA, [64, 64, 16, 16]),
            layer(Rwkv6, [64, 64, 16, 16]),
            layer(Rwkv7, [64, 64, 16, 16]),
        ] {
            layer.add(list, Medium);
        }
    }
    let decode = Layer::new(GatedDelta, [32, 32, 1, 2], 1, 3).fused();
    list.stateful(Small, &decode.name(), move |rng| decode.problem(rng));
    let prefill = Layer::new(GatedDelta, [128, 32, 1, 1], 40, 1);
    list.deterministic(Small, &prefill.name(), 1 << 16, move |rng| prefill.problem(rng));
    // Repeated keys with β near 1 and no decay are the worst case for a chunk's triangular solve.
    let repeated = Layer::new(GatedDelta, [128, 16, 1, 1], 65, 1);
    list.problem(Small, "gated_delta_net of one key again and again", move |rng| {
        let problem =
            repeated.problem(rng)?.edited(1, |keys: &mut [f32]| keys.fill(128.0_f32.sqrt().recip()));
        Ok(problem.edited(3, |g: &mut [f32]| g.fill(-1e-4)).edited(4, |beta: &mut [f32]| beta.fill(0.99)))
    });
    convolutions(list);
}

fn convolutions(list: &mut List) {
    let shapes = [
        (Small, 4, [1, 70, 1]),
        (Small, 4, [2, 33, 4]),
        (Small, 3, [21, 40, 2]),
        (Small, 9, [5, 32, 1]),
        (Medium, 4, [512, 2048, 2]),
    ];
    for (size, taps, [tokens, channels, sequences]) in shapes {
        let name = format!("ssm_conv of {taps} taps, {sequences} x {tokens} tokens, {channels} channels");
        list.problem(size, name.clone(), move |rng| {
            let inputs = vec![
                floats(rng, &[taps - 1 + tokens, channels, sequences])?,
                floats(rng, &[taps, channels])?,
            ];
            Problem::new(Op::SsmConv(SsmConv::default()), inputs, None)
        });
        for slots in [None, Some(1), Some(tokens.min(3))].into_iter().take(2 + usize::from(tokens > 1)) {
            list.problem(size, format!("{name}, with its history and {slots:?} snapshots"), move |rng| {
                let (target, rows) = slots.map(|slots| cache(sequences, slots)).unzip();
                let mut op = SsmConv::default();
                (op.bias, op.silu, op.has_history) = (taps != 3, true, true);
                op.cache = target.zip(slots.map(|slots| slots as u32));
                let x = filled(rng, Transposed.of(F32, [tokens, channels, sequences, 1]));
                let mut inputs = vec![x, floats(rng, &[taps, channels])?];
                inputs.extend(op.bias.then(|| floats(rng, &[channels])).transpose()?);
                inputs.push(floats(rng, &[(taps - 1) * channels, rows.unwrap_or(sequences)])?);
                inputs.extend(rows.map(|rows| state_rows(rng, sequences, rows)).transpose()?);
                Problem::new(Op::SsmConv(op), inputs, None)
            });
        }
    }
}
