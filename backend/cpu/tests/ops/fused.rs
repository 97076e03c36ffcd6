//! Fused pointwise ops over any strides of their operands, and the INT8 matmul's epilogue.

use fastrand::Rng;
use gyre_ops::convrot::Packed;
use gyre_ops::pointwise::{Indexer, Output, Pointwise, Term};
use gyre_ops::{DType, Function, Group, Int8Epilogue, Op, Signature, TensorDesc};
use half::f16;
use proptest::prelude::*;

use crate::convrot::{linear, random_rows};
use crate::harness::{Node, Tensor, activations, floats, seeded};

/// The axes in order or shuffled. With `repeats`, some of them do not move. Also gives the values that it covers.
fn random_indexer(rng: &mut Rng, axes: &[usize], dtype: DType, repeats: bool) -> (Indexer, usize) {
    let (mut indexer, mut order, mut values) = (Indexer::default(), Vec::from_iter(0..axes.len()), 1);
    if rng.bool() {
        rng.shuffle(&mut order);
    }
    for axis in order.into_iter().filter(|_| !repeats || rng.u8(..4) > 0) {
        indexer.strides[axis] = values * dtype.block_bytes();
        values *= axes[axis];
    }
    (indexer, values)
}

/// `round(a * b) - a`, in terms 0 to 4, with its inputs.
fn arithmetic(rng: &mut Rng, axes: &[usize]) -> (Vec<Term>, Vec<Tensor>) {
    let [(a, wide), (b, narrow)] =
        [DType::F32, DType::F16].map(|dtype| random_indexer(rng, axes, dtype, true));
    let f16s: Vec<f16> = activations(rng, narrow).into_iter().map(f16::from_f32).collect();
    let terms = vec![
        Term::Load { input: 0, indexer: a },
        Term::Load { input: 1, indexer: b },
        Term::Map { function: Function::Mul, x: 0, y: 1 },
        Term::Round { to: DType::BF16, x: 2 },
        Term::Map { function: Function::Sub, x: 3, y: 0 },
    ];
    (
        terms,
        vec![
            Tensor::new(DType::F32, &[wide], &activations(rng, wide)),
            Tensor::new(DType::F16, &[narrow], &f16s),
        ],
    )
}

fn node(expression: Pointwise, inputs: Vec<Tensor>, output: TensorDesc) -> Node {
    let output = TensorDesc::strided(output.dtype(), output.shape(), output.strides(), 4).unwrap();
    let descs = inputs.iter().map(|input| input.desc).collect();
    Node { signature: Signature::of_expression(expression, descs, vec![output]).unwrap(), inputs }
}

fn storing(rng: &mut Rng, axes: Vec<usize>, terms: Vec<Term>, inputs: Vec<Tensor>, dtype: DType) -> Node {
    let (indexer, values) = random_indexer(rng, &axes, dtype, false);
    let outputs = vec![Output::Store { term: terms.len() - 1, indexer }];
    node(
        Pointwise { axes, row_axes: 2, terms, outputs },
        inputs,
        TensorDesc::contiguous(dtype, &[values]).unwrap(),
    )
}

fn grids() -> impl Strategy<Value = Vec<usize>> {
    let first = prop_oneof![1..4_usize, 10..70_usize, 1000..2200_usize];
    (first, 1..6_usize, 1..9_usize, 1..4_usize).prop_map(|(a, b, c, d)| vec![a, b, c, d])
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn arithmetic_is_exact(axes in grids(), dtype in prop::sample::select(DType::FLOATS), seed: u64) {
        let rng = &mut Rng::with_seed(seed);
        let (terms, inputs) = arithmetic(rng, &axes);
        storing(rng, axes, terms, inputs, dtype).assert_exact();
    }

    #[test]
    fn packing_is_exact(mut axes in grids(), seed: u64) {
        let (rng, group) = (&mut Rng::with_seed(seed), Group::ALL[1]);
        axes[0] = axes[0].next_multiple_of(group.size());
        let (terms, inputs) = arithmetic(rng, &axes);
        let expression = Pointwise { axes, row_axes: 2, terms, outputs: vec![Output::Pack { term: 4, group }] };
        let output = Packed { depth: expression.width(), rows: expression.rows() }.desc().unwrap();
        node(expression, inputs, output).assert_exact();
    }

    #[test]
    fn rows_are_normalized(axes in grids(), seed: u64) {
        let rng = &mut Rng::with_seed(seed);
        let (mut terms, inputs) = arithmetic(rng, &axes);
        terms.extend([
            Term::InverseRms { x: 4, epsilon: 1e-3 },
            Term::Map { function: Function::Mul, x: 4, y: 5 },
            Term::Mean { x: 6 },
            Term::Map { function: Function::Sub, x: 6, y: 7 },
        ]);
        let node = storing(rng, axes, terms, inputs, DType::F32);
        let bounds: Vec<f32> = floats(&node.reference()).iter().map(|y| 2e-6 * (1.0 + y.abs())).collect();
        node.assert_within(&bounds);
    }

    #[test]
    fn the_epilogue_is_exact(
        (rows, depth, outputs) in (1..15_usize, prop_oneof![1..200_usize, Just(4200)], 1..150_usize),
        [scaled, shift, gate, residual] in any::<[bool; 4]>(),
        seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let x = random_rows(rng, rows, depth);
        let matmul = linear(rng, x, rows, outputs, None);
        let (mut expected, mut inputs) = (floats(&matmul.reference()), matmul.inputs);
        expected.iter_mut().filter(|_| scaled).for_each(|y| *y *= 0.3);
        let [add, multiply]: [fn(f32, f32) -> f32; 2] = [|y, x| y + x, |y, x| y * x];
        for (_, rows, step) in [(shift, 1, add), (gate, 1, multiply), (residual, rows, add)].into_iter().filter(|part| part.0) {
            let operand = random_rows(rng, rows, outputs);
            expected.iter_mut().zip(floats(&operand.bytes).into_iter().cycle()).for_each(|(y, x)| *y = step(*y, x));
            inputs.push(operand);
        }
        let epilogue = Int8Epilogue { factor: scaled.then_some(0.3), shift, gate, residual, ..Int8Epilogue::none(None) };
        for (isa, actual) in Node::new(Op::Int8Epilogue(epilogue), inputs).on_every_level() {
            assert!(floats(&actual) == expected, "{isa}");
        }
    }
}
