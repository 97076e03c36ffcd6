//! Scale and SwiGLU, on views and in place.

use fastrand::Rng;
use gyre_cpu::Isa;
use gyre_graph::{Device, Step};
use gyre_ops::{DType, Function, Op};
use proptest::prelude::*;

use crate::convrot::random_rows;
use crate::harness::{Node, Tensor, activations, cpu, floats, seeded};

fn check_swiglu(gate: Tensor, up: Tensor) {
    let node = Node::new(Op::Map(Function::SWIGLU), vec![gate, up]);
    let bounds: Vec<f32> =
        floats(&node.reference()).iter().map(|y| 4.0 * f32::EPSILON * y.abs() + 1e-35).collect();
    node.assert_within(&bounds);
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn ragged_and_strided_shapes_are_right(
        width in prop_oneof![1..40_usize, 1..3000_usize],
        [rows, planes, volumes] in prop::array::uniform3(1..6_usize),
        scatter: [bool; 2],
        seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let shape = [width, rows, planes, volumes];
        let [gate, up] = scatter.map(|scatter| {
            let tensor = Tensor::new(DType::F32, &shape, &activations(rng, shape.iter().product()));
            if scatter { tensor.scattered() } else { tensor }
        });
        Node::new(Op::Map(Function::Scale { factor: 0.3, offset: -1.7 }), vec![gate.clone()]).assert_exact();
        check_swiglu(gate, up);
    }
}

#[test]
fn swiglu_holds_over_the_whole_range() {
    let gates: Vec<f32> =
        (-12_000..12_000).map(|step| step as f32 / 100.0).chain([-3e38, 3e38, 1e-30]).collect();
    let tensor = |values: &[f32]| Tensor::new(DType::F32, &[values.len()], values);
    check_swiglu(tensor(&gates), tensor(&vec![1.0; gates.len()]));
}

#[test]
fn the_output_may_be_either_input_or_both() {
    let rng = &mut Rng::with_seed(1);
    let [a, b] = [(); 2].map(|()| random_rows(rng, 70, 1001));
    for isa in Isa::available() {
        let cpu = cpu(isa);
        for picks in [[0, 1], [1, 0], [0, 0]] {
            let node =
                Node::new(Op::Map(Function::SWIGLU), picks.map(|pick| [&a, &b][pick].clone()).to_vec());
            let operands = [a.upload(&cpu), b.upload(&cpu)];
            let inputs = picks.map(|pick| operands[pick].clone()).to_vec();
            let steps = [
                Step::new(cpu.plan(&node.signature).unwrap(), inputs, operands[0].clone()).unwrap(),
                node.step(&cpu),
            ];
            cpu.open_queue().unwrap().run(&steps).unwrap();
            let mut in_place = vec![0; a.bytes.len()];
            operands[0].buffer.read(operands[0].offset, &mut in_place).unwrap();
            assert!(in_place == crate::harness::guarded_output(&steps[1]), "{isa}, inputs {picks:?}");
        }
    }
}
