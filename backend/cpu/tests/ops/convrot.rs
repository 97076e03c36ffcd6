//! The ConvRot ops give the reference's very bits.

use fastrand::Rng;
use gyre_ops::convrot::{MAX_DEPTH, Packed};
use gyre_ops::{DType, Group, Op};
use proptest::prelude::*;

use crate::harness::{Node, Tensor, activations, floats, random_bytes, seeded};

/// A linear layer with random weights, -128 among them.
pub fn linear(rng: &mut Rng, x: Tensor, rows: usize, outputs: usize, group: Option<Group>) -> Node {
    let depth = x.desc.width();
    let mut inputs = vec![Tensor::new(DType::I8, &[depth, outputs], &random_bytes(rng, depth * outputs)), x];
    for _ in 0..rng.usize(1..=2) {
        inputs.push(Tensor::new(DType::F32, &[outputs], &activations(rng, outputs)));
    }
    Node::with_packed_input(Op::MatMulInt8 { group }, inputs, Some([depth, rows, 1, 1]))
}

pub fn random_rows(rng: &mut Rng, rows: usize, depth: usize) -> Tensor {
    Tensor::new(DType::F32, &[depth, rows], &activations(rng, rows * depth))
}

/// The F32 form, and with a group also the quantizer and the packed form.
fn check_every_form(rng: &mut Rng, x: Tensor, outputs: usize, group: Option<Group>) {
    let rows = x.desc.rows();
    linear(rng, x.clone(), rows, outputs, group).assert_exact();
    if let Some(group) = group {
        let quantize = Node::new(Op::QuantizeConvRot { group }, vec![x]);
        quantize.assert_exact();
        let packed = Tensor { desc: *quantize.signature.output(), bytes: quantize.reference() };
        linear(rng, packed, rows, outputs, None).assert_exact();
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn ragged_shapes_are_exact(
        rows in prop_oneof![1..8_usize, 1..70_usize],
        depth in prop_oneof![1..70_usize, 1..1200_usize],
        outputs in prop_oneof![1..20_usize, 1..300_usize],
        group in prop::option::weighted(0.7, prop::sample::select(Group::ALL.to_vec())),
        seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let x = random_rows(rng, rows, depth.next_multiple_of(group.map_or(1, Group::size)));
        check_every_form(rng, x, outputs, group);
    }
}

#[test]
fn shapes_that_outgrow_a_pass_a_slab_or_a_window_are_exact() {
    let rng = &mut Rng::with_seed(1);
    for (rows, depth, outputs, group) in [
        (7, 4097, 70, 0),
        (13, 16_640, 67, 256),
        (2, 33_024, 37, 64),
        (270, 33_024, 3, 256),
        (66_000, 4, 5, 4),
        (1, 1280, 3001, 16),
        (300, 2048, 1, 64),
        (0, 64, 5, 16),
        (5, 64, 0, 16),
    ] {
        let x = random_rows(rng, rows, depth);
        check_every_form(rng, x, outputs, Group::new(group).ok());
    }
}

#[test]
fn zero_tiny_and_huge_rows_are_exact() {
    let rng = &mut Rng::with_seed(2);
    let sizes = [0.0, -0.0, 1e-45, 1e-38, 4e-37, 1e-36, 1e6, 1e30];
    let values: Vec<f32> =
        sizes.iter().flat_map(|size| activations(rng, 256).into_iter().map(move |x| x * size)).collect();
    for group in Group::ALL.map(Some).into_iter().chain([None]) {
        check_every_form(rng, Tensor::new(DType::F32, &[256, sizes.len()], &values), 19, group);
    }
}

#[test]
fn ties_round_to_even() {
    let values: Vec<f32> = (-254..=254).map(|halves| halves as f32 / 2.0).collect();
    check_every_form(&mut Rng::with_seed(3), Tensor::new(DType::F32, &[values.len()], &values), 9, None);
}

#[test]
fn rows_that_are_not_finite_leave_the_others_alone() {
    let rng = &mut Rng::with_seed(4);
    let (depth, outputs) = (256, 21);
    let mut values = activations(rng, 6 * depth);
    (values[3], values[depth + 200]) = (f32::INFINITY, f32::NAN);
    let node = linear(rng, Tensor::new(DType::F32, &[depth, 6], &values), 6, outputs, Group::new(64).ok());
    let expected = floats(&node.reference());
    for (isa, actual) in node.on_every_tier() {
        assert_eq!(floats(&actual)[2 * outputs..], expected[2 * outputs..], "{isa}");
    }
}

#[test]
fn extreme_codes_neither_saturate_nor_overflow() {
    let codes = [127_i8, -127, -128];
    for (depth, rows) in [(64, 3), (64, 6), (MAX_DEPTH, 3), (MAX_DEPTH, 6)] {
        let constant_rows = |count| codes.into_iter().cycle().take(count).flat_map(|code| vec![code; depth]);
        let packed = Packed { depth, rows };
        let mut bytes: Vec<u8> = constant_rows(rows).map(i8::cast_unsigned).collect();
        bytes.resize(packed.scales_offset(), 0);
        bytes.extend(1.0_f32.to_ne_bytes().repeat(rows));
        bytes.resize(packed.desc().unwrap().span(), 0);
        let inputs = vec![
            Tensor::new(DType::I8, &[depth, 3], &constant_rows(3).collect::<Vec<_>>()),
            Tensor::new(DType::I8, &packed.desc().unwrap().shape(), &bytes),
            Tensor::new(DType::F32, &[3], &[1.0_f32; 3]),
        ];
        let node = Node::with_packed_input(Op::MatMulInt8 { group: None }, inputs, Some([depth, rows, 1, 1]));
        let sum = |at: usize| i64::from(codes[at / 3 % 3]) * i64::from(codes[at % 3]) * depth as i64;
        let expected: Vec<f32> = (0..3 * rows).map(|at| sum(at) as f32).collect();
        for (isa, actual) in node.on_every_tier() {
            assert_eq!(floats(&actual), expected, "{isa}, {rows} rows of {depth}");
        }
    }
}
