//! Graphs over several devices.

use std::sync::Arc;

use fastrand::Rng;
use gyre::{DType, Device, DeviceInfo, Error, Function, Graph, Group, Int8Preference, Memory, Op, Program};
use gyre::{Refusal, Signature, TensorDesc, Value};
use gyre_conformance::{Linear, Loaded, random};
use gyre_graph::{Buffer, Plan, Queue};
use gyre_tests::sim::Simulator;

use crate::subjects;

/// A device whose planner refuses the signatures for which the function is false.
pub struct Filtered<F>(pub F, pub Arc<dyn Device>);

/// `device` for one op only.
pub fn only(op: &'static str, device: Arc<dyn Device>) -> Arc<dyn Device> {
    Arc::new(Filtered(move |signature: &Signature| signature.op().name() == op, device))
}

impl<F: Fn(&Signature) -> bool + Send + Sync + 'static> Device for Filtered<F> {
    fn info(&self) -> &DeviceInfo {
        self.1.info()
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        self.1.details()
    }

    fn memory(&self) -> Result<Memory, Error> {
        self.1.memory()
    }

    fn plan(&self, signature: &Signature) -> Result<Arc<dyn Plan>, Refusal> {
        let name = signature.op().name();
        if self.0(signature) { self.1.plan(signature) } else { Err(Refusal::Op { name: name.into() }) }
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>, Error> {
        self.1.allocate(bytes)
    }

    fn open_queue(&self) -> Result<Box<dyn Queue>, Error> {
        self.1.open_queue()
    }
}

pub fn floats(shape: &[usize]) -> TensorDesc {
    TensorDesc::contiguous(DType::F32, shape).unwrap()
}

pub fn scale(factor: f32) -> Op {
    Op::Map(Function::Scale { factor, offset: 0.0 })
}

fn placed(program: &Program) -> Vec<&str> {
    program.placements().iter().map(|place| place.device.as_str()).collect()
}

/// Packs on each of `card` and the CPU, and multiplies on the other.
pub fn packs_across(card: &Arc<dyn Device>, shape: [usize; 3]) {
    let cpu = subjects::cpu();
    let problem = Linear::new(shape, 64).problem(&mut Rng::with_seed(3)).unwrap();
    let alone = Loaded::new(&*cpu, &problem).unwrap();
    alone.run(&*cpu).unwrap();
    alone.verify(&problem).unwrap();

    let mut graph = Graph::new();
    let inputs: Vec<Value> = problem.signature.inputs().iter().map(|&desc| graph.input(desc)).collect();
    let packed = graph.apply(Op::QuantizeConvRot { group: Group::new(64).unwrap() }, &inputs[1..2]).unwrap();
    let y = graph.apply(Op::MatMulInt8 { group: None }, &[inputs[0], packed, inputs[2], inputs[3]]).unwrap();
    graph.mark_output(y).unwrap();
    for (packer, multiplier) in [(card, &cpu), (&cpu, card)] {
        let devices = [only("quantize_convrot", Arc::clone(packer)), Arc::clone(multiplier)];
        let mut program = Program::compile(&graph, &devices).unwrap();
        assert_eq!(placed(&program), [&packer.info().name, &multiplier.info().name]);
        inputs.iter().zip(&problem.inputs).for_each(|(&input, data)| program.write(input, data).unwrap());
        program.run().unwrap();
        assert!(
            program.read::<u8>(y).unwrap() == alone.result().unwrap(),
            "{shape:?} packed on {}",
            packer.info().name
        );
    }
}

#[test]
fn activations_packed_on_one_device_multiply_on_another() {
    let simulator = Simulator::new("gfx1030");
    let card = subjects::simulated(&simulator, Int8Preference::Auto).device;
    [1, 5, 8104].into_iter().for_each(|rows| packs_across(&card, [rows, 64, 12]));
}

#[test]
fn a_node_goes_to_the_first_device_that_accepts_it() {
    let simulator = Simulator::new("sm_86");
    let card = subjects::simulated(&simulator, Int8Preference::Auto).device;
    let devices = [only("scale", card), subjects::cpu()];
    let mut graph = Graph::new();
    let weights = graph.input(TensorDesc::contiguous(DType::Q8_0, &[32, 1]).unwrap());
    let x = graph.input(floats(&[32]));
    let doubled = graph.apply(scale(2.0), &[x]).unwrap();
    let matmul = graph.apply(Op::MatMul, &[weights, doubled]).unwrap();
    let y = graph.apply(scale(0.25), &[matmul]).unwrap();
    graph.mark_output(y).unwrap();

    let mut program = Program::compile(&graph, &devices).unwrap();
    assert_eq!(placed(&program), ["GYRE0", "GYRE_CPU", "GYRE0"]);
    program.write(weights, &[&[0x00, 0x3c][..], &[1_u8; 32]].concat()).unwrap();
    for value in [127.0_f32, -254.0] {
        program.write(x, &[value; 32]).unwrap();
        program.run().unwrap();
        assert_eq!(program.read::<f32>(y).unwrap(), [16.0 * value]);
    }
    let refused = Program::compile(&graph, &devices[..1]).err().unwrap().to_string();
    assert_eq!(
        refused,
        "no device runs matmul(q8_0[32], f32[32]) -> f32[1]: on GYRE0, the op matmul is not supported"
    );
}

/// Marking every value as an output gives each memory of its own, which the reusing plan must agree with.
#[test]
fn random_graphs_over_two_devices_survive_memory_reuse() {
    let devices = [only("scale", subjects::cpu()), subjects::cpu()];
    for seed in 0..50 {
        let results = [false, true].map(|keeps_all| {
            let (mut graph, mut rng) = (Graph::new(), Rng::with_seed(seed));
            let mut values = vec![graph.input(floats(&[100]))];
            let mut outputs = Vec::new();
            for node in 0..30 {
                let [a, b] =
                    [(); 2].map(|()| values[rng.usize(values.len().saturating_sub(6)..values.len())]);
                let value = if rng.bool() {
                    graph.apply(scale(-0.9), &[a])
                } else {
                    graph.apply(Op::Map(Function::SWIGLU), &[a, b])
                };
                values.push(value.unwrap());
                outputs.extend(values.last().filter(|_| rng.u8(..6) == 0 || node == 29).copied());
            }
            if keeps_all { &values } else { &outputs }
                .iter()
                .for_each(|&value| graph.mark_output(value).unwrap());
            let mut program = Program::compile(&graph, &devices).unwrap();
            program.write(values[0], &random::activations(&mut rng, 100)).unwrap();
            program.run().unwrap();
            program.run().unwrap();
            outputs.iter().map(|&output| program.read::<u32>(output).unwrap()).collect::<Vec<_>>()
        });
        assert_eq!(results[0], results[1], "seed {seed}");
    }
}

#[test]
fn misuse_of_a_program_is_explained() {
    let mut graph = Graph::new();
    let x = graph.input(floats(&[3]));
    let hidden = graph.apply(scale(2.0), &[x]).unwrap();
    let y = graph.apply(scale(2.0), &[hidden]).unwrap();
    graph.mark_output(y).unwrap();
    let stranger = Graph::new().input(floats(&[3]));
    let mut program = Program::compile(&graph, &[subjects::cpu()]).unwrap();

    let says = |error: Option<Error>, cause: &str| {
        assert!(
            error.as_ref().is_some_and(|error| error.to_string().contains(cause)),
            "{error:?} lacks `{cause}`"
        );
    };
    says(graph.apply(scale(2.0), &[stranger]).err(), "another graph");
    says(graph.apply(Op::Map(Function::SWIGLU), &[x]).err(), "takes 2 inputs, not 1");
    says(Program::compile(&graph, &[]).err(), "there are no devices");
    says(program.run().err(), "was never written");
    says(program.read::<f32>(y).err(), "before a run");
    says(program.write(x, &[1.0_f32; 2]).err(), "takes 12 bytes, not 8");
    says(program.write(stranger, &[1.0_f32; 3]).err(), "only an input");
    program.write(x, &[1.0_f32; 3]).unwrap();
    program.run().unwrap();
    says(program.read::<f32>(hidden).err(), "marked as an output");
    says(program.read::<f64>(y).err(), "items of 8 bytes");
    assert_eq!(program.read::<f32>(y).unwrap(), [4.0; 3]);
}
