//! Recurrent layers as llama.cpp writes them, and the steps that each must fuse into.

use std::sync::Arc;

use gyre::{DType, Function, Int8Preference, Op, Recurrence, Reduction, SsmConv, Unary, UpdateRule, Value};
use gyre_tests::sim::Simulator;

use super::Sample;
use super::scalar::Scalar;
use crate::subjects::{self, Subject};

const WIDTH: usize = 32;
const HEADS: usize = 4;
const CHANNELS: usize = (2 + HEADS) * WIDTH;
const HISTORY: usize = 3;
/// Rows of a cache for each slot, and the first that is written.
const CELLS: usize = 4;
const FIRST_CELL: usize = 1;

struct Batch {
    tokens: usize,
    /// The row that each sequence starts from.
    rows: &'static [i32],
    snapshots: usize,
}

impl Batch {
    fn slots(&self) -> usize {
        self.tokens.min(self.snapshots)
    }

    fn cache(&self, s: &mut Sample, width: usize) -> Value {
        let cache = s.floats(&[width, CELLS * self.snapshots]);
        s.output(cache);
        cache
    }

    fn store(&self, s: &mut Sample, states: Value, cache: Value, slots: usize) {
        let row = s.desc(cache).row_bytes();
        let rows =
            s.view(cache, [row / 4, self.rows.len(), slots, 1], [4, row, CELLS * row, 0], FIRST_CELL * row);
        s.graph.apply_over(Op::Copy { to: DType::F32 }, &[states], rows).unwrap();
    }

    /// Gives the convolved heads `[WIDTH, 2 + HEADS, T, N]`.
    fn convolve(&self, s: &mut Sample, rows: Value, has_bias: bool) -> Value {
        let (&Self { tokens, snapshots, .. }, sequences, slots) = (self, self.rows.len(), self.slots());
        let (cache, x) = (self.cache(s, HISTORY * CHANNELS), s.floats(&[CHANNELS, tokens, sequences]));
        let history = s.apply(Op::GetRows, &[cache, rows]);
        let parts = [s.reshape(history, &[HISTORY, CHANNELS, sequences]), s.permute(x, [1, 0, 2, 3])];
        let joined = s.apply(Op::Concat { axis: 0 }, &parts);
        if snapshots == 1 {
            let last = s.slice(joined, 0, tokens, HISTORY);
            self.store(s, last, cache, 1);
        } else {
            let range = s.map(Function::Arange { start: 0.0, step: 1.0, count: snapshots }, &[]);
            let reversed = s.map(Function::Scale { factor: -1.0, offset: (snapshots - 1) as f32 }, &[range]);
            let order = s.apply(Op::Copy { to: DType::I32 }, &[reversed]);
            let order = s.slice(order, 0, snapshots - slots, slots);
            let ([_, channel, sequence, _], row) = (s.desc(joined).strides(), s.desc(cache).row_bytes());
            let windows = s.view(
                joined,
                [HISTORY, slots, CHANNELS, sequences],
                [4, 4, channel, sequence],
                4 * (tokens + 1 - slots),
            );
            let cells = s.view(
                cache,
                [HISTORY, snapshots, CHANNELS, sequences],
                [4, CELLS * row, 4 * HISTORY, row],
                FIRST_CELL * row,
            );
            s.apply(Op::SetRows, &[windows, order, cells]);
        }
        let weights = s.floats(&[HISTORY + 1, CHANNELS]);
        let mut y = s.apply(Op::SsmConv(SsmConv::default()), &[joined, weights]);
        if has_bias {
            y = with_vector(s, Function::Add, y);
        }
        let y = s.map(Function::Unary(Unary::Silu), &[y]);
        s.reshape(y, &[WIDTH, 2 + HEADS, tokens, sequences])
    }

    fn layer(&self, rule: UpdateRule) -> Sample {
        let (mut sample, tokens, sequences) = (Sample::new(3, 1e-4), self.tokens, self.rows.len());
        let s = &mut sample;
        let rows = s.given(DType::I32, &[sequences], bytemuck::cast_slice(self.rows));
        let heads = self.convolve(s, rows, rule == UpdateRule::Mamba);
        let [q, k, v] = [(0, 1), (1, 1), (2, HEADS)].map(|(first, count)| s.slice(heads, 1, first, count));
        let (cache, projected) =
            (self.cache(s, WIDTH * WIDTH * HEADS), s.floats(&[2 * HEADS, tokens, sequences]));
        let [gate, beta] = [0, HEADS].map(|first| s.slice(projected, 0, first, HEADS));
        let negative = s.given(DType::F32, &[HEADS], bytemuck::cast_slice(&[-0.1_f32, -0.5, -1.0, -0.02]));
        let inputs = if rule == UpdateRule::Mamba {
            let dt = s.copy(gate);
            vec![q, k, v, with_vector(s, Function::Add, dt), s.reshape(negative, &[1, HEADS]), cache, rows]
        } else {
            let states = s.apply(Op::GetRows, &[cache, rows]);
            let [q, k] = [q, k].map(|it| {
                let normed = s.apply(Op::Reduce(Reduction::RmsNorm { epsilon: 1e-6 }), &[it]);
                s.map(Function::Scale { factor: (WIDTH as f32).sqrt().recip(), offset: 0.0 }, &[normed])
            });
            let sum = with_vector(s, Function::Add, gate);
            let step = s.map(Function::Unary(Unary::Softplus), &[sum]);
            let (gate, beta) = (s.map(Function::Mul, &[step, negative]), s.permute(beta, [3, 0, 1, 2]));
            vec![
                q,
                k,
                v,
                s.reshape(gate, &[1, HEADS, tokens, sequences]),
                s.map(Function::Unary(Unary::Sigmoid), &[beta]),
                states,
            ]
        };
        let y = s.apply(Op::Recurrence(Recurrence::new(rule, self.snapshots as u32)), &inputs);
        let states = s.graph.nodes().last().unwrap().outputs[1];
        self.store(s, states, cache, self.slots());
        s.output(y);
        sample
    }
}

fn with_vector(s: &mut Sample, function: Function, x: Value) -> Value {
    let vector = s.floats(&[s.desc(x).width()]);
    s.map(function, &[x, vector])
}

fn check(subject: &Subject) {
    // In turn: in place, sequences that exchange their rows, and two that go back to snapshots of one.
    for batch in [
        Batch { tokens: 1, rows: &[1], snapshots: 1 },
        Batch { tokens: 2, rows: &[2, 1, 3], snapshots: 1 },
        Batch { tokens: 2, rows: &[5, 9], snapshots: 3 },
        Batch { tokens: 21, rows: &[2, 5], snapshots: 3 },
    ] {
        for (rule, name) in [(UpdateRule::GatedDelta, "gated_delta_net"), (UpdateRule::Mamba, "ssm_scan")] {
            let what = format!("{name} of {} tokens from rows {:?}", batch.tokens, batch.rows);
            assert_eq!(
                batch.layer(rule).check(subject, &what).0,
                ["ssm_conv", name],
                "{what} on {}",
                subject.name
            );
        }
    }
}

#[test]
fn a_recurrent_layer_is_two_steps_that_update_their_states_in_place() {
    check(&Subject { name: "the reference".into(), device: Arc::new(Scalar::new()) });
    check(&subjects::simulated(&Simulator::new("sm_86"), Int8Preference::Auto));
    subjects::cpu_tiers().iter().for_each(check);
}

/// The first batch of a host that keeps one sequence. The cleared state is overwritten whole, like an intermediate result.
#[test]
fn a_cache_of_one_row_is_updated_in_place_after_it_is_cleared() {
    let mut s = Sample::new(5, 1e-5);
    let (cache, rows) = (s.floats(&[WIDTH * WIDTH]), s.given(DType::I32, &[1], &[0; 4]));
    s.graph.apply_over(Op::Map(Function::Fill(0.0)), &[cache], cache).unwrap();
    let mut inputs = [(); 4].map(|()| s.floats(&[WIDTH, 1, 3])).to_vec();
    inputs.push(s.apply(Op::GetRows, &[cache, rows]));
    let y = s.apply(Op::Recurrence(Recurrence::new(UpdateRule::GatedLinear { scale: 1.0 }, 1)), &inputs);
    let states = s.graph.nodes().last().unwrap().outputs[1];
    s.graph.apply_over(Op::Copy { to: DType::F32 }, &[states], cache).unwrap();
    s.output(y);
    s.output(cache);
    assert_eq!(
        s.check(subjects::cpu_tiers().last().unwrap(), "a cleared cache").0,
        ["fill", "gated_linear_attention"]
    );
}
