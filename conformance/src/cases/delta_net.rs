//! Gated delta nets with known results, on inputs that broke other backends.

use gyre_ops::recurrent::{Recurrence, StateCache, UpdateRule};

use super::*;

/// K and V.
const WIDTH: usize = 128;
const HEADS: usize = 2;
const STATE: usize = WIDTH * WIDTH * HEADS;

/// Tokens whose queries and keys are (1, 0, …), and whose β is a half. Each then takes key channel 0 of the decayed
/// state half of the way to its value.
struct Tokens {
    count: usize,
    /// For each sequence, what all its values are.
    values: Vec<f32>,
    gate: f32,
}

impl Tokens {
    /// With `rows`, the `states` are a cache.
    fn problem(&self, snapshots: u32, states: &[f32], rows: Option<&[i32]>) -> Result<Problem, Refusal> {
        let sequences = self.values.len();
        let operand = |width: usize, value: &dyn Fn(usize) -> f32| {
            input(F32, &[width, HEADS, self.count, sequences], |count| (0..count).map(value).collect())
        };
        let unit = operand(WIDTH, &|at| f32::from(at % WIDTH == 0))?;
        let mut inputs = vec![
            unit.clone(),
            unit,
            operand(WIDTH, &|at| self.values[at / (WIDTH * HEADS * self.count)])?,
            operand(1, &|_| self.gate)?,
            operand(1, &|_| 0.5)?,
            input(F32, &[STATE, states.len() / STATE], |_| states.to_vec())?,
        ];
        inputs.extend(rows.map(|rows| input(I32, &[sequences], |_| rows.to_vec())).transpose()?);
        let mut op = Recurrence::new(UpdateRule::GatedDelta, snapshots);
        op.cache = rows.map(|_| StateCache { first_row: 0, slot_rows: sequences });
        Problem::new(Op::Recurrence(op), inputs, None)
    }
}

/// The route, the outputs and the new states.
fn run(
    device: &dyn Device,
    problem: Result<Problem, Refusal>,
) -> Result<(String, Vec<f32>, Vec<f32>), Failure> {
    let loaded = Loaded::new(device, &valid(problem))?;
    loaded.run(device)?;
    let values = |output| loaded.output(output).map(|bytes| bytemuck::pod_collect_to_vec(&bytes));
    Ok((route(&loaded), values(0)?, values(1)?))
}

fn is_close(found: f32, expected: f32) -> bool {
    (found - expected).abs() <= 1e-4 * expected.abs()
}

/// Checks that key channel 0 of each of the first `states` is its `expected` value, and that all the rest is zero.
fn require_states(states: &[f32], expected: impl IntoIterator<Item = f32>) -> Result<(), Failure> {
    expected.into_iter().enumerate().try_for_each(|(row, expected)| {
        let mut values = states[row * STATE..][..STATE].iter().enumerate();
        let is_right =
            values.all(|(at, &found)| is_close(found, if at % WIDTH == 0 { expected } else { 0.0 }));
        require(is_right, &format!("state {row} is not {expected} in key channel 0, and zero elsewhere"))
    })
}

pub(super) fn add(list: &mut List) {
    for (has_cache, form) in [(false, "apart"), (true, "in a cache")] {
        let name = format!("gated_delta_net with 4 snapshots {form}, and a rollback to the third");
        list.check(Small, name, move |device, _| rollback(device, has_cache));
    }
    for (size, count) in [(Small, 65), (Medium, 257), (Medium, 4096)] {
        // The product of a chunk's decays underflows, and then even one decay does.
        for gate in [-20.0, -316.0] {
            list.check(
                size,
                format!("gated_delta_net of {count} tokens with a gate of {gate}"),
                move |device, _| {
                    let tokens = Tokens { count, values: vec![2.0], gate };
                    let (route, outputs, states) = run(device, tokens.problem(1, &vec![0.0; STATE], None))?;
                    require(outputs.iter().all(|&it| is_close(it, 0.08839)), "an output is not 0.08839")?;
                    require_states(&states, [1.0]).map(|()| route)
                },
            );
        }
    }
}

fn rollback(device: &dyn Device, has_cache: bool) -> Result<String, Failure> {
    let times_each_sequence = |value: f32| [value, 2.0 * value, 3.0 * value];
    let prompt = Tokens { count: 4, values: times_each_sequence(16.0).into(), gate: 0.0 };
    let zeros = vec![0.0; if has_cache { 4 * 3 } else { 3 } * STATE];
    let (route, _, snapshots) = run(device, prompt.problem(4, &zeros, has_cache.then_some(&[0, 1, 2])))?;
    require_states(&snapshots, [15.0, 14.0, 12.0, 8.0].into_iter().flat_map(times_each_sequence))?;

    let next = Tokens { count: 1, values: vec![0.0; 3], gate: 0.0 };
    let old = if has_cache { &snapshots } else { &snapshots[6 * STATE..9 * STATE] };
    let (_, _, states) = run(device, next.problem(4, old, has_cache.then_some(&[6, 7, 8])))?;
    require_states(&states, times_each_sequence(6.0)).map(|()| route)
}
