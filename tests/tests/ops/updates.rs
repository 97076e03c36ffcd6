//! Views, nodes that write over other tensors, and nodes with several outputs.

use std::sync::Arc;

use gyre::{DType, Device, Function, Graph, Op, Program, Rope, RopeMode, Signature, TensorDesc};
use gyre_graph::{Operand, Step};
use gyre_ops::{MoeTopK, RopeCache};

use crate::fusion::scalar::Scalar;
use crate::router::{floats, only, scale};
use crate::subjects;

#[test]
fn a_cache_keeps_its_rows_across_runs_and_devices() {
    let mut graph = Graph::new();
    let [cache, row] = [3, 1].map(|rows| graph.input(floats(&[2, rows])));
    let index = graph.input(TensorDesc::contiguous(DType::I64, &[1]).unwrap());
    let before = graph.apply(scale(1.0), &[cache]).unwrap();
    let updated = graph.apply(Op::SetRows, &[row, index, cache]).unwrap();
    let after = graph.apply(scale(1.0), &[updated]).unwrap();
    [before, updated, after].into_iter().for_each(|value| graph.mark_output(value).unwrap());

    let two = vec![only("scale", subjects::cpu()), subjects::cpu()];
    for devices in [vec![subjects::cpu()], two] {
        let mut program = Program::compile(&graph, &devices).unwrap();
        let mut expected = [0.0_f32; 6];
        program.write(cache, &expected).unwrap();
        for (at, values) in [(2, [1.0, 2.0]), (0, [3.0, 4.0]), (2, [5.0, 6.0])] {
            program.write(row, &values).unwrap();
            program.write(index, &[at as i64]).unwrap();
            program.run().unwrap();
            assert_eq!(program.read::<f32>(before).unwrap(), expected);
            expected[2 * at..][..2].copy_from_slice(&values);
            assert_eq!([updated, after].map(|value| program.read::<f32>(value).unwrap()), [expected; 2]);
        }
    }
}

#[test]
fn a_write_to_a_view_keeps_the_rest_of_a_result_on_any_device() {
    let mut graph = Graph::new();
    let x = graph.input(floats(&[2, 3]));
    let doubled = graph.apply(Op::Map(Function::Add), &[x, x]).unwrap();
    let column = TensorDesc::strided(DType::F32, [3, 1, 1, 1], [8, 0, 0, 0], 0).unwrap();
    let (source, target) = (graph.view(x, column, 0).unwrap(), graph.view(doubled, column, 4).unwrap());
    graph.apply_over(scale(-1.0), &[source], target).unwrap();
    let y = graph.apply(Op::Map(Function::Add), &[doubled, doubled]).unwrap();
    graph.mark_output(y).unwrap();

    let devices = [only("scale", subjects::cpu()), subjects::cpu()];
    let mut program = Program::compile(&graph, &devices).unwrap();
    program.write(x, &[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0]).unwrap();
    program.run().unwrap();
    assert_eq!(program.read::<f32>(y).unwrap(), [4.0, -2.0, 12.0, -6.0, 20.0, -10.0]);
}

#[test]
fn views_and_overlaps_that_cannot_work_are_explained() {
    let mut graph = Graph::new();
    let x = graph.input(floats(&[4]));
    assert!(graph.view(x, floats(&[4]), 4).is_err(), "it ends past its source");
    assert!(graph.view(x, floats(&[2]), 2).unwrap_err().to_string().contains("aligned"));
    let repeated = TensorDesc::strided(DType::F32, [3, 1, 1, 1], [0; 4], 0).unwrap();
    let [first, shifted, repeated] = [(floats(&[3]), 0), (floats(&[3]), 4), (repeated, 0)]
        .map(|(desc, offset)| graph.view(x, desc, offset).unwrap());
    assert!(
        graph.apply_over(scale(2.0), &[first], repeated).unwrap_err().to_string().contains("share memory")
    );
    graph.apply_over(scale(2.0), &[first], shifted).unwrap();
    assert!(
        Program::compile(&graph, &[subjects::cpu()]).err().unwrap().to_string().contains("overlaps an input")
    );
}

#[test]
fn a_row_update_must_be_given_its_table_as_its_result() {
    let (cpu, table) = (subjects::cpu(), floats(&[2, 3]));
    let inputs = vec![floats(&[2]), TensorDesc::contiguous(DType::I32, &[1]).unwrap(), table];
    let plan = cpu.plan(&Signature::new(Op::SetRows, inputs, table).unwrap()).unwrap();
    let [row, index, table, other] =
        [(); 4].map(|()| Operand { buffer: cpu.allocate(24).unwrap(), offset: 0 });
    let step = Step::new(plan, vec![row, index, table], other);
    assert!(step.err().unwrap().to_string().contains("must be its input 2"));
}

#[test]
fn every_output_of_a_node_reaches_its_readers_on_any_device() {
    let mut graph = Graph::new();
    let logits = graph.input(floats(&[4]));
    let top_k = Op::MoeTopK(MoeTopK { sigmoid: true, normalize: Some([0.0, 9.0]), bias: false });
    graph.apply_into(top_k, &[logits], floats(&[2])).unwrap();
    let [weights, ids] = graph.nodes()[0].outputs[..] else { panic!("there are two outputs") };
    let ids = graph.apply(Op::Copy { to: DType::F32 }, &[ids]).unwrap();
    let y = graph.apply(Op::Map(Function::Add), &[ids, weights]).unwrap();
    graph.mark_output(y).unwrap();

    let reference: Arc<dyn Device> = Arc::new(Scalar::new());
    for devices in [vec![reference.clone()], vec![subjects::cpu(), reference]] {
        let mut program = Program::compile(&graph, &devices).unwrap();
        program.write(logits, &[-1.0_f32, 2.0, 0.0, 2.0]).unwrap();
        program.run().unwrap();
        assert_eq!(program.read::<f32>(y).unwrap(), [1.5, 3.5]);
    }
}

#[test]
fn a_node_carries_two_states_across_runs_and_devices() {
    let mut graph = Graph::new();
    let [x, key_cache, value_cache] = [1, 2, 2].map(|rows| graph.input(floats(&[2, rows])));
    let [position, index] = [(); 2].map(|()| graph.input(TensorDesc::contiguous(DType::I32, &[1]).unwrap()));
    let negated = graph.apply(scale(-1.0), &[x]).unwrap();
    let op = RopeCache { rope: Rope::new(RopeMode::Adjacent, 1, 1e4), divisors: false, norm: None };
    graph.apply(Op::RopeCache(op), &[x, x, negated, position, index, index, key_cache, value_cache]).unwrap();
    let [_, keys, values] = graph.nodes()[1].outputs[..] else { panic!("there are three outputs") };
    let y = graph.apply(Op::Map(Function::Sub), &[keys, values]).unwrap();
    graph.mark_output(y).unwrap();

    let reference: Arc<dyn Device> = Arc::new(Scalar::new());
    for devices in [vec![reference.clone()], vec![subjects::cpu(), reference]] {
        let mut program = Program::compile(&graph, &devices).unwrap();
        [key_cache, value_cache].into_iter().for_each(|cache| program.write(cache, &[0.0_f32; 4]).unwrap());
        program.write(position, &[0]).unwrap();
        for (at, row, expected) in
            [(1, [1.0_f32, 2.0], [0.0, 0.0, 2.0, 4.0]), (0, [3.0, 4.0], [6.0, 8.0, 2.0, 4.0])]
        {
            program.write(x, &row).unwrap();
            program.write(index, &[at]).unwrap();
            program.run().unwrap();
            assert_eq!(program.read::<f32>(y).unwrap(), expected);
        }
    }
}

#[test]
fn a_step_needs_every_output_in_memory_of_its_own() {
    let (device, top_k) =
        (Scalar::new(), Op::MoeTopK(MoeTopK { sigmoid: true, normalize: None, bias: false }));
    let plan = device.plan(&Signature::new(top_k, vec![floats(&[4])], floats(&[4])).unwrap()).unwrap();
    let [logits, weights] = [(); 2].map(|()| Operand { buffer: device.allocate(16).unwrap(), offset: 0 });
    for (ids, cause) in
        [(None, "given 1 outputs"), (Some(&weights), "two results"), (Some(&logits), "overlaps an input")]
    {
        let outputs = [&weights].into_iter().chain(ids).cloned().collect();
        let step = Step::with_outputs(plan.clone(), vec![logits.clone()], outputs);
        assert!(step.err().unwrap().to_string().contains(cause), "{cause}");
    }
}
