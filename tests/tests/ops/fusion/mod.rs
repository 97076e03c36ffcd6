//! Fused programs against the same graphs run node by node.

pub mod blocks;
mod compiled;
mod convolution;
mod decomposed;
mod hyper_connection;
mod int8_layers;
mod random;
mod recurrent;
pub mod scalar;

use std::cell::LazyCell;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use gyre::{DType, Device, DeviceInfo, Error, Function, Graph, Int8Preference, Memory, Op, Program};
use gyre::{Refusal, Signature, TensorDesc, Value};
use gyre_conformance::random::values;
use gyre_graph::{Buffer, Plan, Queue, Step};
use gyre_ops::reference;
use gyre_tests::sim::Simulator;
use half::f16;

use crate::subjects::{self, Subject};

/// Made when a run first needs it.
type Data = LazyCell<Vec<u8>, Box<dyn FnOnce() -> Vec<u8>>>;

/// A graph with its data, and the error that fusing may add, relative to each output's largest value.
pub struct Sample {
    pub graph: Graph,
    pub rng: Rng,
    inputs: Vec<(Value, Data)>,
    outputs: Vec<Value>,
    tolerance: f32,
}

impl Sample {
    pub fn new(seed: u64, tolerance: f32) -> Self {
        Self {
            graph: Graph::new(),
            rng: Rng::with_seed(seed),
            inputs: Vec::new(),
            outputs: Vec::new(),
            tolerance,
        }
    }

    pub fn given(&mut self, dtype: DType, shape: &[usize], data: &[u8]) -> Value {
        let data = data.to_vec();
        self.input(dtype, shape, || data)
    }

    fn input(&mut self, dtype: DType, shape: &[usize], data: impl FnOnce() -> Vec<u8> + 'static) -> Value {
        let input = self.graph.input(TensorDesc::contiguous(dtype, shape).unwrap());
        self.inputs.push((input, LazyCell::new(Box::new(data))));
        input
    }

    /// Values below `size`, or any quants.
    pub fn noise(&mut self, dtype: DType, shape: &[usize], size: f32) -> Value {
        let mut rng = self.rng.fork();
        let count = shape.iter().product();
        self.input(dtype, shape, move || {
            let mut value = || (2.0 * rng.f32() - 1.0) * size;
            match dtype {
                DType::F32 => bytemuck::cast_slice(&values(count, value)).to_vec(),
                DType::F16 => bytemuck::cast_slice(&values(count, || f16::from_f32(value()))).to_vec(),
                _ => values(count, || (127.0 * value() / size) as i8 as u8),
            }
        })
    }

    pub fn floats(&mut self, shape: &[usize]) -> Value {
        self.noise(DType::F32, shape, 1.0)
    }

    pub fn inputs(&self) -> impl Iterator<Item = Value> {
        self.inputs.iter().map(|(input, _)| *input)
    }

    pub fn desc(&self, x: Value) -> TensorDesc {
        self.graph.desc(x).unwrap()
    }

    pub fn apply(&mut self, op: Op, inputs: &[Value]) -> Value {
        self.graph.apply(op, inputs).unwrap()
    }

    pub fn map(&mut self, function: Function, inputs: &[Value]) -> Value {
        self.apply(Op::Map(function), inputs)
    }

    pub fn copy(&mut self, x: Value) -> Value {
        self.apply(Op::Copy { to: self.desc(x).dtype() }, &[x])
    }

    pub fn view(&mut self, x: Value, shape: [usize; 4], strides: [usize; 4], offset: usize) -> Value {
        let desc = TensorDesc::strided(self.desc(x).dtype(), shape, strides, 0).unwrap();
        self.graph.view(x, desc, offset).unwrap()
    }

    pub fn reshape(&mut self, x: Value, shape: &[usize]) -> Value {
        self.graph.view(x, TensorDesc::contiguous(self.desc(x).dtype(), shape).unwrap(), 0).unwrap()
    }

    /// Axis `i` of the view is axis `from[i]` of `x`.
    pub fn permute(&mut self, x: Value, from: [usize; 4]) -> Value {
        let desc = self.desc(x);
        self.view(x, from.map(|axis| desc.shape()[axis]), from.map(|axis| desc.strides()[axis]), 0)
    }

    /// `count` entries of an axis, from `first` on.
    pub fn slice(&mut self, x: Value, axis: usize, first: usize, count: usize) -> Value {
        let (mut shape, strides) = (self.desc(x).shape(), self.desc(x).strides());
        shape[axis] = count;
        self.view(x, shape, strides, first * strides[axis])
    }

    pub fn output(&mut self, x: Value) {
        self.graph.mark_output(x).unwrap();
        self.outputs.push(x);
    }

    /// The outputs of a second run, so that what the first left in the inputs counts, and the ops of that run.
    fn run(&self, device: &Arc<dyn Device>, fuses: bool) -> (Vec<Vec<f32>>, Vec<&'static str>) {
        let ops = Arc::<Mutex<Vec<_>>>::default();
        let watched = Arc::new(Watched { device: device.clone(), fuses, ops: ops.clone() });
        let mut program = Program::compile(&self.graph, &[watched]).unwrap();
        self.inputs.iter().for_each(|(input, data)| program.write(*input, data.as_slice()).unwrap());
        program.run().unwrap();
        ops.lock().unwrap().clear();
        program.run().unwrap();
        let read = |&output: &Value| {
            let (desc, bytes) = (self.desc(output), program.read::<u8>(output).unwrap());
            (0..desc.rows()).flat_map(|row| reference::values(&desc, &bytes, row)).collect()
        };
        (self.outputs.iter().map(read).collect(), ops.lock().unwrap().clone())
    }

    /// Gives the ops that ran fused, and how many ran unfused.
    pub fn check(&self, Subject { name, device }: &Subject, what: &str) -> (Vec<&'static str>, usize) {
        let ((fused, ops), (unfused, nodes)) = (self.run(device, true), self.run(device, false));
        for (output, (fused, unfused)) in fused.iter().zip(&unfused).enumerate() {
            let largest =
                unfused.iter().filter(|it| it.is_finite()).fold(0.0_f32, |largest, it| largest.max(it.abs()));
            for (at, (&a, &b)) in fused.iter().zip(unfused).enumerate() {
                let agree = a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= self.tolerance * largest;
                assert!(
                    agree,
                    "{what} on {name}: value {at} of output {output} is {a}, and {b} unfused; ran {ops:?}"
                );
            }
        }
        (ops, nodes.len())
    }
}

/// A device that notes the ops that it runs.
struct Watched<D = Arc<dyn Device>> {
    device: D,
    fuses: bool,
    ops: Arc<Mutex<Vec<&'static str>>>,
}

impl Device for Watched {
    fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        self.device.details()
    }

    fn memory(&self) -> Result<Memory, Error> {
        self.device.memory()
    }

    fn fuses(&self) -> bool {
        self.fuses
    }

    fn plan(&self, signature: &Signature) -> Result<Arc<dyn Plan>, Refusal> {
        self.device.plan(signature)
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>, Error> {
        let buffer = self.device.allocate(bytes)?;
        buffer.fill(0, bytes, 0xff).map(|()| buffer)
    }

    fn open_queue(&self) -> Result<Box<dyn Queue>, Error> {
        Ok(Box::new(Watched { device: self.device.open_queue()?, fuses: self.fuses, ops: self.ops.clone() }))
    }
}

impl Queue for Watched<Box<dyn Queue>> {
    fn run(&mut self, steps: &[Step]) -> Result<(), Error> {
        self.ops.lock().unwrap().extend(steps.iter().map(|step| step.plan().signature().op().name()));
        self.device.run(steps)
    }

    fn synchronize(&mut self) -> Result<(), Error> {
        self.device.synchronize()
    }

    fn time(&mut self, steps: &[Step]) -> Result<Duration, Error> {
        self.device.time(steps)
    }
}

fn check_random(subject: &Subject, seeds: std::ops::Range<u64>) {
    let (mut steps, mut nodes, mut expressions) = (0, 0, 0);
    for seed in seeds {
        let (ops, unfused) = random::sample(seed).check(subject, &format!("seed {seed}"));
        (steps, nodes) = (steps + ops.len(), nodes + unfused);
        expressions += ops.iter().filter(|&&op| op == "formula").count();
    }
    assert!(expressions > 0 && 10 * steps < 9 * nodes, "{} fused {nodes} nodes into {steps}", subject.name);
}

#[test]
fn the_passes_keep_the_results_of_random_graphs() {
    check_random(&Subject { name: "the reference".into(), device: Arc::new(scalar::Scalar::new()) }, 0..3000);
}

#[test]
fn random_graphs_fuse_on_every_cpu_tier() {
    subjects::cpu_tiers().iter().for_each(|tier| check_random(tier, 0..300));
}

#[test]
fn random_graphs_fuse_on_a_simulated_card() {
    check_random(&subjects::simulated(&Simulator::new("gfx906"), Int8Preference::Dp4a), 0..3);
}

#[test]
fn random_graphs_fuse_on_real_cards() {
    subjects::real_routes().iter().take(1).for_each(|card| check_random(card, 0..40));
}
