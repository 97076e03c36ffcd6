//! Cases whose results are known without the reference: sampling from a vocabulary, and choosing keys and experts.

use std::collections::BTreeSet;

use bytemuck::{Pod, pod_collect_to_vec};
use gyre_ops::{Reduction, SoftMax};

use crate::cases::*;

const VOCABULARY: usize = 151_936;
/// The only tokens that can be drawn, the likeliest first, and their probabilities.
const TOKENS: [i32; 3] = [70_000, 151_935, 7];
const PROBABILITIES: [f32; 3] = [0.5, 0.3, 0.2];

pub fn add(list: &mut List) {
    list.check(Small, "argsort: three tokens of a vocabulary, as a sampler sees them", |device, _| {
        sample(device)
    });
    list.check(Small, "argsort: the top 2051 of scores in equal fours", top_of_equal_fours);
    list.check(Small, "argsort: a router row of NaN", |device, _| {
        let (ids, route) = apply(device, Op::ArgSort { descending: true, count: 8 }, &[f32::NAN; 128])?;
        are_distinct_experts(&ids).map(|()| route)
    });
    for sigmoid in [false, true] {
        list.check(Small, format!("routing: a row of NaN, sigmoid {sigmoid}"), move |device, _| {
            let op = Op::MoeTopK(MoeTopK { sigmoid, normalize: Some([6e-5, f32::INFINITY]), bias: false });
            let problem =
                Problem::with_outputs(op, vec![row(&[f32::NAN; 128])], &[Dense.of(F32, [8, 1, 1, 1])]);
            let loaded = Loaded::new(device, &valid(problem))?;
            loaded.run(device)?;
            are_distinct_experts(&pod_collect_to_vec(&loaded.output(1)?)).map(|()| route(&loaded))
        });
    }
    for tokens in [1, 20] {
        let make = move |rng: &mut Rng| {
            let problem = Problem::matmul_id(
                rng,
                Q4_K,
                [tokens, 256, 16],
                Experts { count: 8, used: 4, share_input: true },
            )?;
            Ok(problem.edited(2, |ids: &mut [i32]| ids[..4].copy_from_slice(&[5, -1, 5, 2])))
        };
        list.add(
            Small,
            format!("matmul_id {tokens} tokens: one names an expert twice, and -1"),
            make,
            |device, problem| {
                let loaded = Loaded::verified(device, problem)?;
                require(loaded.row(0)? == loaded.row(2)?, "one expert gave two different rows")?;
                require(loaded.row(1)? == [0.0; 16], "the row of id -1 is not zero").map(|()| route(&loaded))
            },
        );
    }
}

fn row(values: &[f32]) -> Input {
    holding(Dense.of(F32, [values.len(), 1, 1, 1]), values)
}

/// The result of `op` on one row, and the kernels that gave it.
fn apply<T: Pod>(device: &dyn Device, op: Op, values: &[f32]) -> Result<(Vec<T>, String), Failure> {
    let loaded = Loaded::verified(device, &valid(Problem::new(op, vec![row(values)], None)))?;
    Ok((pod_collect_to_vec(&loaded.result()?), route(&loaded)))
}

fn sample(device: &dyn Device) -> Result<String, Failure> {
    let mut logits = vec![f32::NEG_INFINITY; VOCABULARY];
    TOKENS
        .iter()
        .zip(PROBABILITIES)
        .for_each(|(&token, probability)| logits[token as usize] = probability.ln());
    let (order, route) = apply::<i32>(device, Op::ArgSort { descending: true, count: VOCABULARY }, &logits)?;
    require(order[..3] == TOKENS, "the order starts with other tokens")?;
    let (top, _) = apply::<i32>(device, Op::ArgSort { descending: true, count: 5 }, &logits)?;
    require(top[..3] == TOKENS && top[3..] == [0, 1], "the top five are other tokens")?;
    require(apply::<i32>(device, Op::ArgMax, &logits)?.0 == TOKENS[..1], "argmax gives another token")?;

    let sorted: Vec<f32> = order.iter().map(|&token| logits[token as usize]).collect();
    let softmax = Reduction::SoftMax(SoftMax { scale: 1.0, max_bias: 0.0, mask: false, sinks: false });
    let (probabilities, _) = apply(device, Op::Reduce(softmax), &sorted)?;
    let (sums, _) = apply::<f32>(device, Op::Reduce(Reduction::CumSum), &probabilities)?;
    let are_close = sums.iter().zip([0.5, 0.8, 1.0]).all(|(sum, expected)| (sum - expected).abs() < 1e-6);
    require(are_close, "the running sum does not start 0.5, 0.8, 1")?;
    require(
        sums[3..].iter().all(|&sum| sum == sums[2]),
        "the running sum steps at a token of no probability",
    )?;
    Ok(route)
}

/// The last place goes to three of four equal scores, which must be the first three.
fn top_of_equal_fours(device: &dyn Device, rng: &mut Rng) -> Result<String, Failure> {
    const COUNT: usize = 2051;
    let mut fours: Vec<usize> = (0..2200).collect();
    rng.shuffle(&mut fours);
    let mut scores = vec![0.0; 4 * fours.len()];
    fours.iter().enumerate().for_each(|(rank, four)| scores[4 * four..][..4].fill(-(rank as f32)));
    let expected = fours.iter().flat_map(|four| 4 * four..4 * four + 4).take(COUNT);
    let (top, route) = apply::<u32>(device, Op::ArgSort { descending: true, count: COUNT }, &scores)?;
    require(top.into_iter().map(|column| column as usize).eq(expected), "it chose other keys").map(|()| route)
}

fn are_distinct_experts(ids: &[i32]) -> Result<(), Failure> {
    let experts: BTreeSet<_> = ids.iter().filter(|id| (0..128).contains(*id)).collect();
    require(experts.len() == 8, "the ids are not eight distinct experts")
}
