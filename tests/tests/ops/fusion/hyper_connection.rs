//! Hyper-connections as some models spell them out in plain ops.

use gyre::{Function, Int8Preference, Op, Reduction, SoftMax, Value};
use gyre_tests::sim::Simulator;

use super::Sample;
use crate::subjects::{self, Subject};

const WIDTH: usize = 36;
const STREAMS: usize = 4;

fn subjects() -> [Subject; 2] {
    [
        subjects::cpu_tiers().pop().unwrap(),
        subjects::simulated(&Simulator::new("sm_86"), Int8Preference::Auto),
    ]
}

/// The streams, their weights and a layer's output, each the result of a node and then cast to its own type.
fn operands(s: &mut Sample, tokens: usize) -> [Value; 3] {
    [&[WIDTH, STREAMS, tokens][..], &[STREAMS, tokens], &[WIDTH, tokens]].map(|shape| {
        let x = s.floats(shape);
        let x = s.apply(
            Op::Reduce(Reduction::SoftMax(SoftMax { scale: 1.0, max_bias: 0.0, mask: false, sinks: false })),
            &[x],
        );
        s.copy(x)
    })
}

fn stream(s: &mut Sample, streams: Value, index: usize) -> Value {
    let stream = s.slice(streams, 1, index, 1);
    s.permute(stream, [0, 2, 1, 3])
}

/// Result `i` takes the weight `order[i]`.
fn post(tokens: usize, order: [usize; STREAMS]) -> Sample {
    let mut s = Sample::new(1, 1e-6);
    let [streams, weights, x] = operands(&mut s, tokens);
    let mut joined = None;
    for (index, weight) in order.into_iter().enumerate() {
        let (stream, weight) = (stream(&mut s, streams, index), s.slice(weights, 0, weight, 1));
        let product = s.map(Function::Mul, &[x, weight]);
        let sum = s.map(Function::Add, &[stream, product]);
        let sum = s.reshape(sum, &[WIDTH, 1, tokens]);
        joined = Some(joined.map_or(sum, |joined| s.apply(Op::Concat { axis: 1 }, &[joined, sum])));
    }
    let y = s.copy(joined.unwrap());
    s.output(y);
    s
}

fn pre(tokens: usize) -> Sample {
    let mut s = Sample::new(1, 1e-6);
    let [streams, weights, _] = operands(&mut s, tokens);
    let mut sum = None;
    for index in 0..STREAMS {
        let (stream, weight) = (stream(&mut s, streams, index), s.slice(weights, 0, index, 1));
        let product = s.map(Function::Mul, &[stream, weight]);
        sum = Some(sum.map_or(product, |sum| s.map(Function::Add, &[sum, product])));
    }
    s.output(sum.unwrap());
    s
}

/// The ops that are left, besides those that make the operands.
fn fused(sample: &Sample, subject: &Subject) -> Vec<&'static str> {
    sample.check(subject, "streams").0.into_iter().filter(|op| !["softmax", "copy"].contains(op)).collect()
}

#[test]
fn the_sum_and_the_update_of_streams_each_become_one_op() {
    for subject in subjects() {
        for tokens in [1, 5] {
            assert_eq!(fused(&pre(tokens), &subject), ["formula"]);
            assert_eq!(fused(&post(tokens, [0, 1, 2, 3]), &subject), ["hc_post"]);
        }
        assert!(!fused(&post(5, [0, 1, 3, 2]), &subject).contains(&"hc_post"));
    }
}
