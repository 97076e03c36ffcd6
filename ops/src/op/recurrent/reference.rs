//! The scalar reference of a [`Recurrence`], token by token in F64.

use super::*;
use crate::tensor::TensorMut;

/// What one token gives one head.
struct Token {
    query: Vec<f64>,
    key: Vec<f64>,
    value: Vec<f64>,
    /// For each key channel.
    decay: Vec<f64>,
    /// β, or Mamba's Δ.
    beta: f64,
    bonus: Vec<f64>,
    low_rank: Option<[Vec<f64>; 2]>,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

fn floats(tensor: Tensor, offset: usize, count: usize) -> Vec<f64> {
    (0..count).map(|at| tensor.at::<f32>(offset / size_of::<f32>() + at).into()).collect()
}

impl Token {
    fn read(
        op: &Recurrence,
        sizes: &Sizes,
        inputs: &Inputs<Tensor>,
        [head, token, sequence]: [usize; 3],
    ) -> Self {
        let row = |it: Tensor| floats(it, sizes.rows(it.desc).offset(head, token, sequence), it.desc.width());
        let key_row = |it: Tensor| {
            let at = sizes.rows(it.desc).offset(sizes.key_head(head), token, sequence / sizes.sequence_group);
            let x = floats(it, at, sizes.key_width);
            let factor = op.norm.map_or(1.0, |KeyNorm { epsilon, scale }| {
                f64::from(scale) / (dot(&x, &x) / x.len() as f64 + f64::from(epsilon)).sqrt()
            });
            x.into_iter().map(|x| x * factor).collect()
        };
        let of_head = |it: Tensor| {
            let width = it.desc.values() / sizes.heads;
            floats(it, head * width * size_of::<f32>(), width)
        };
        let gate_rows = op.gate_rows(sizes, inputs.gate.desc);
        let gate = floats(inputs.gate, gate_rows.offset(head, token, sequence), gate_rows.width);
        let weights = inputs.head_weights.map(of_head).unwrap_or_default();
        let step = softplus(gate[0] + inputs.gate_bias.map_or(0.0, |bias| of_head(bias)[0]));
        let stepped_decay = || weights.iter().map(|weight| (step * weight).exp()).collect();
        let beta = inputs.beta.map_or(1.0, |beta| row(beta)[0]);
        let (decay, beta): (Vec<f64>, _) = match op.rule {
            UpdateRule::Mamba => (stepped_decay(), step),
            UpdateRule::GatedDelta if op.computes_gates => (stepped_decay(), 1.0 / (1.0 + (-beta).exp())),
            UpdateRule::GatedDelta => (gate.iter().map(|g| g.exp()).collect(), beta),
            _ => (gate, beta),
        };
        Self {
            query: key_row(inputs.queries),
            key: key_row(inputs.keys),
            value: row(inputs.values),
            decay: decay.into_iter().cycle().take(sizes.key_width).collect(),
            beta,
            bonus: weights,
            low_rank: inputs.low_rank.map(|pair| pair.map(row)),
        }
    }

    /// Updates the `state` of one value channel, and gives that channel's output.
    fn apply(&self, rule: UpdateRule, channel: usize, state: &mut [f64]) -> f64 {
        let (value, earlier_output) = (self.value[channel], dot(state, &self.query));
        let projection = self.low_rank.as_ref().map(|[a, b]| (dot(state, a), b));
        state.iter_mut().zip(&self.decay).for_each(|(state, decay)| *state *= decay);
        let known = if rule == UpdateRule::GatedDelta { dot(state, &self.key) } else { 0.0 };
        for (index, state) in state.iter_mut().enumerate() {
            *state += self.key[index] * self.beta * (value - known)
                + projection.map_or(0.0, |(it, b)| it * b[index]);
        }
        if rule != UpdateRule::Rwkv6 {
            return dot(state, &self.query);
        }
        let bonus = self.query.iter().zip(&self.key).zip(&self.bonus).map(|((q, k), bonus)| q * k * bonus);
        earlier_output + bonus.sum::<f64>() * value
    }
}

pub(super) fn run(op: &Recurrence, inputs: &[Tensor], outputs: &mut [TensorMut]) {
    let descs: Vec<_> = inputs.iter().map(|input| *input.desc).collect();
    let (sizes, inputs) =
        op.sizes(&descs).and_then(|sizes| Ok((sizes, op.inputs(inputs)?))).expect("the signature is valid");
    let Sizes { key_width, value_width, heads, tokens, states, .. } = sizes;
    let [key_stride, value_stride] =
        if op.has_values_innermost() { [value_width, 1] } else { [1, key_width] };
    let scale = f64::from(op.output_scale(key_width));
    for sequence in 0..states.sequences {
        let mut state = states.read(inputs.states, inputs.rows, sequence);
        for token in 0..tokens {
            for (head, matrix) in state.chunks_exact_mut(key_width * value_width).enumerate() {
                let update = Token::read(op, &sizes, &inputs, [head, token, sequence]);
                let output = (0..value_width).map(|channel| {
                    let places = (0..key_width).map(|key| key * key_stride + channel * value_stride);
                    let mut column: Vec<f64> = places.clone().map(|at| matrix[at]).collect();
                    let output = update.apply(op.rule, channel, &mut column);
                    places.zip(column).for_each(|(at, value)| matrix[at] = value);
                    (scale * output) as f32
                });
                outputs[0].set_row((sequence * tokens + token) * heads + head, &output.collect::<Vec<_>>());
            }
            if tokens - 1 - token < states.slots {
                states.write(outputs[1].bytes, sequence, tokens - 1 - token, &state);
            }
        }
    }
}
