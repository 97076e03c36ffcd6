//! The ConvRot ops give the reference's very bits.

use fastrand::Rng;
use gyre_ops::convrot::{MAX_DEPTH, Packed};
use gyre_ops::{DType, Group, Op};
use proptest::prelude::*;

use crate::harness::{Node, Tensor, activations, floats, random_bytes, seeded};

/// A linear layer with random weights, -128 among them.
pub fn linear(rng: &mut Rng, x: Tensor, rows: usize, n: usize, group: Option<Group>) -> Node {
    let k = x.desc.width();
    let mut inputs = vec![Tensor::new(DType::I8, &[k, n], &random_bytes(rng, k * n)), x];
    for _ in 0..rng.usize(1..=2) {
        inputs.push(Tensor::new(DType::F32, &[n], &activations(rng, n)));
    }
    Node::with_packed_input(Op::MatMulInt8 { group }, inputs, Some([k, rows, 1, 1]))
}

pub fn random_rows(rng: &mut Rng, rows: usize, k: usize) -> Tensor {
    Tensor::new(DType::F32, &[k, rows], &activations(rng, rows * k))
}

/// The F32 form, and with a group also the quantizer and the packed form.
fn check_every_form(rng: &mut Rng, x: Tensor, n: usize, group: Option<Group>) {
    let rows = x.desc.rows();
    linear(rng, x.clone(), rows, n, group).assert_exact();
    if let Some(group) = group {
        let quantize = Node::new(Op::QuantizeConvRot { group }, vec![x]);
        quantize.assert_exact();
        let packed = Tensor { desc: *quantize.signature.output(), bytes: quantize.reference() };
        linear(rng, packed, rows, n, None).assert_exact();
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn ragged_shapes_are_exact(
        rows in prop_oneof![1..8_usize, 1..70_usize],
        k in prop_oneof![1..70_usize, 1..1200_usize],
        n in prop_oneof![1..20_usize, 1..300_usize],
        group in prop::option::weighted(0.7, prop::sample::select(Group::ALL.to_vec())),
        seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let x = random_rows(rng, rows, k.next_multiple_of(group.map_or(1, Group::size)));
        check_every_form(rng, x, n, group);
    }
}

#[test]
fn shapes_that_outgrow_a_k_tile_the_packing_buffer_or_one_sort_are_exact() {
    let rng = &mut Rng::with_seed(1);
    for (rows, k, n, group) in [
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
        let x = random_rows(rng, rows, k);
        check_every_form(rng, x, n, Group::new(group).ok());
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
    let (k, n) = (256, 21);
    let mut values = activations(rng, 6 * k);
    (values[3], values[k + 200]) = (f32::INFINITY, f32::NAN);
    let node = linear(rng, Tensor::new(DType::F32, &[k, 6], &values), 6, n, Group::new(64).ok());
    let expected = floats(&node.reference());
    for (isa, actual) in node.on_every_level() {
        assert_eq!(floats(&actual)[2 * n..], expected[2 * n..], "{isa}");
    }
}

#[test]
fn extreme_quants_neither_saturate_nor_overflow() {
    let quants = [127_i8, -127, -128];
    for (k, rows) in [(64, 3), (64, 6), (MAX_DEPTH, 3), (MAX_DEPTH, 6)] {
        let constant_rows = |count| quants.into_iter().cycle().take(count).flat_map(|quant| vec![quant; k]);
        let packed = Packed { depth: k, rows };
        let mut bytes: Vec<u8> = constant_rows(rows).map(i8::cast_unsigned).collect();
        bytes.resize(packed.scales_offset(), 0);
        bytes.extend(1.0_f32.to_ne_bytes().repeat(rows));
        bytes.resize(packed.desc().unwrap().span(), 0);
        let inputs = vec![
            Tensor::new(DType::I8, &[k, 3], &constant_rows(3).collect::<Vec<_>>()),
            Tensor::new(DType::I8, &packed.desc().unwrap().shape(), &bytes),
            Tensor::new(DType::F32, &[3], &[1.0_f32; 3]),
        ];
        let node = Node::with_packed_input(Op::MatMulInt8 { group: None }, inputs, Some([k, rows, 1, 1]));
        let sum = |at: usize| i64::from(quants[at / 3 % 3]) * i64::from(quants[at % 3]) * k as i64;
        let expected: Vec<f32> = (0..3 * rows).map(|at| sum(at) as f32).collect();
        for (isa, actual) in node.on_every_level() {
            assert_eq!(floats(&actual), expected, "{isa}, {rows} rows of {k}");
        }
    }
}
