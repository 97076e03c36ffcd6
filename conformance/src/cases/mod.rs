//! The cases that every device must pass.

mod attention;
mod attention_int8;
mod convolution;
mod convrot;
mod copy;
mod delta_net;
mod elementwise;
mod fused;
mod gemm;
mod hyper_connection;
mod image;
mod int8_linear;
mod linalg;
mod linear;
mod matmul;
mod recurrent;
mod reduce;
mod resize;
mod seeded;
mod sparse;
mod w4a8;

use fastrand::Rng;
use gyre_graph::{Device, DeviceKind, Step};
use gyre_ops::DType::{
    self, BF16, F8_E4M3, F8_E5M2, F16, F32, I8, I32, I64, IQ4_NL, MXFP4, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K,
    Q6_K, Q8_0,
};
use gyre_ops::convrot::{Packed, Scales};
use gyre_ops::four_bit::WeightFormat;
use gyre_ops::linear::Epilogue;
use gyre_ops::{
    Attention, Convolution, Function, Group, GroupNorm, Int8Epilogue, MoeTopK, Op, Pointwise, Refusal,
    Resize, Rope, RopeCache, RopeMode, Sampling, Signature, Space, TensorDesc, Timesteps, Unary, Unfold,
    W4a8, Window, reference,
};
use half::f16;

use self::Size::{Large, Medium, Small};
use self::matmul::ragged;
use crate::problem::data::Layout::{Dense, Gaps, Permuted, Transposed};
use crate::problem::data::{Input, POISON, filled, holding, input, poisoned, row_indices};
use crate::{Experts, Failure, FusedLayer, Linear, Loaded, Problem, W4a8Layer, label, random};

/// What a case needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Size {
    /// Little enough for a simulated card.
    Small,
    /// A real layer's worth: under a gigabyte, and about a second on a CPU.
    Medium,
    /// A card with 16 GB, and twice as much host memory.
    Large,
}

/// Makes a problem from random numbers.
trait Generate: Fn(&mut Rng) -> Result<Problem, Refusal> + Send + Sync + 'static {}

impl<F: Fn(&mut Rng) -> Result<Problem, Refusal> + Send + Sync + 'static> Generate for F {}

type Check = Box<dyn Fn(&dyn Device, &mut Rng) -> Result<String, Failure> + Send + Sync>;
type Test = fn(&dyn Device, &Problem) -> Result<String, Failure>;

enum Body {
    Problem(Box<dyn Generate>, Test),
    Check(Check),
}

/// One named check of one device.
pub struct Case {
    /// Starts with the op's name.
    pub name: String,
    /// What it needs.
    pub size: Size,
    body: Body,
}

impl Case {
    /// The name of the op that it checks.
    pub fn op(&self) -> &str {
        self.name.split([' ', ':']).next().unwrap_or_default()
    }

    /// The node that it runs with `seed`, unless it is a scenario with checks of its own.
    pub fn problem(&self, seed: u64) -> Option<Problem> {
        match &self.body {
            Body::Problem(make, _) => Some(valid(make(&mut Rng::with_seed(seed)))),
            Body::Check(_) => None,
        }
    }

    /// Runs with data made from `seed`, and returns the kernels that the device chose.
    pub fn run(&self, device: &dyn Device, seed: u64) -> Result<String, Failure> {
        self.run_on_each(&[device], seed).remove(0)
    }

    /// The same for several devices. They share the data, which for a large case takes longest to make.
    pub fn run_on_each(&self, devices: &[&dyn Device], seed: u64) -> Vec<Result<String, Failure>> {
        match &self.body {
            Body::Problem(make, test) => {
                let problem = valid(make(&mut Rng::with_seed(seed)));
                devices.iter().map(|&device| test(device, &problem)).collect()
            }
            Body::Check(check) => {
                devices.iter().map(|&device| check(device, &mut Rng::with_seed(seed))).collect()
            }
        }
    }
}

/// Every case.
pub fn cases() -> Vec<Case> {
    let mut list = List::default();
    convrot::add(&mut list);
    w4a8::add(&mut list);
    attention::add(&mut list);
    attention_int8::add(&mut list);
    matmul::add(&mut list);
    linear::add(&mut list);
    int8_linear::add(&mut list);
    gemm::add(&mut list);
    elementwise::add(&mut list);
    copy::add(&mut list);
    reduce::add(&mut list);
    image::add(&mut list);
    convolution::add(&mut list);
    sparse::add(&mut list);
    hyper_connection::add(&mut list);
    linalg::add(&mut list);
    resize::add(&mut list);
    recurrent::add(&mut list);
    delta_net::add(&mut list);
    fused::add(&mut list);
    seeded::add(&mut list);
    list.cases
}

#[derive(Default)]
struct List {
    cases: Vec<Case>,
}

impl List {
    fn check(
        &mut self,
        size: Size,
        name: impl Into<String>,
        check: impl Fn(&dyn Device, &mut Rng) -> Result<String, Failure> + Send + Sync + 'static,
    ) {
        self.cases.push(Case { name: name.into(), size, body: Body::Check(Box::new(check)) });
    }

    /// A case that asks only for agreement with the reference.
    fn problem(&mut self, size: Size, name: impl Into<String>, make: impl Generate) {
        self.add(size, name, make, |device, problem| Ok(route(&Loaded::verified(device, problem)?)));
    }

    fn add(&mut self, size: Size, name: impl Into<String>, make: impl Generate, test: Test) {
        self.cases.push(Case { name: name.into(), size, body: Body::Problem(Box::new(make), test) });
    }

    /// A case with a stated result, which also runs in place over each input that the op may overwrite.
    fn strided(
        &mut self,
        size: Size,
        label: impl std::fmt::Display,
        (op, result): (Op, TensorDesc),
        inputs: impl Fn(&mut Rng) -> Vec<Input> + Send + Sync + 'static,
    ) {
        let make = move |rng: &mut Rng| Problem::with_outputs(op, inputs(rng), &[result]);
        self.add(size, format!("{} {label} to {result}", op.name()), make, in_place_too);
    }

    /// A case whose `inputs` hold any activations.
    fn filled(&mut self, size: Size, label: &str, op: Op, inputs: Vec<TensorDesc>) {
        let shapes = inputs.iter().map(TensorDesc::to_string).collect::<Vec<_>>().join(", ");
        self.problem(size, format!("{} {label}of {shapes}", op.name()), move |rng| {
            Problem::new(op, inputs.iter().map(|&desc| filled(rng, desc)).collect(), None)
        });
    }

    /// A case of an op that carries state. It makes several calls on one queue, each with new inputs and with the state
    /// that the call before left, and verifies each.
    fn stateful(&mut self, size: Size, name: &str, make: impl Generate) {
        self.check(size, format!("{name}: state carried over 3 calls"), move |device, rng| {
            let mut problem = valid(make(rng));
            let (loaded, mut queue) = (Loaded::new(device, &problem)?, device.open_queue()?);
            for _ in 0..3 {
                queue.run(std::slice::from_ref(&loaded.step))?;
                queue.synchronize()?;
                loaded.verify(&problem)?;
                loaded.poison()?;
                problem = valid(make(rng));
                for output in 0..problem.signature.outputs().len() {
                    if let Some(state) = problem.signature.updated_input(output) {
                        problem.inputs[state] = loaded.output(output)?;
                    }
                }
                for (at, bytes) in loaded.step.inputs().iter().zip(&problem.inputs) {
                    at.buffer.write(at.offset, bytes)?;
                }
            }
            Ok(route(&loaded))
        });
    }

    /// A plain matmul. `shape` is M, K and N.
    fn matmul(&mut self, size: Size, dtype: DType, shape: [usize; 3]) {
        self.problem(size, format!("matmul {dtype} {}", label(shape)), move |rng| {
            Problem::matmul(rng, dtype, shape)
        });
    }

    /// A case that runs again and again on one queue, and must give the same bits each time. Before each run, another
    /// op fills about `scratch_bytes` of that queue's scratch with NaN.
    fn deterministic(&mut self, size: Size, name: &str, scratch_bytes: usize, make: impl Generate) {
        self.check(size, format!("{name}: the same bits over NaN scratch"), move |device, rng| {
            let loaded = Loaded::verified(device, &valid(make(rng)))?;
            let first = loaded.result()?;
            let steps =
                [Loaded::new(device, &scratch_poisoner(rng, scratch_bytes))?.step, loaded.step.clone()];
            let mut queue = device.open_queue()?;
            for _ in 0..if size == Size::Small { 2 } else { 100 } {
                loaded.poison()?;
                queue.run(&steps)?;
                queue.synchronize()?;
                require(loaded.result()? == first, "a later run gave other bits")?;
            }
            Ok(route(&loaded))
        });
    }
}

fn valid(problem: Result<Problem, Refusal>) -> Problem {
    problem.expect("a case obeys its op's rules")
}

fn in_place_too(device: &dyn Device, problem: &Problem) -> Result<String, Failure> {
    let signature = &problem.signature;
    let mut loaded = Loaded::verified(device, problem)?;
    let (apart, expected) = (loaded.step.clone(), loaded.result()?);
    for (index, desc) in signature.inputs().iter().enumerate() {
        let result = signature.output();
        if signature.op().may_overwrite(index)
            && desc.has_layout_of(result)
            && desc.alignment() == result.alignment()
        {
            let (mut inputs, output) = (apart.inputs().to_vec(), apart.output());
            output.buffer.write(output.offset, &problem.inputs[index])?;
            inputs[index] = output.clone();
            loaded.step =
                Step::new(device.plan(signature).map_err(Failure::Refused)?, inputs, output.clone())?;
            loaded.run(device)?;
            require(loaded.result()? == expected, &format!("the result over input {index} differs"))?;
        }
    }
    Ok(route(&loaded))
}

fn route(loaded: &Loaded) -> String {
    loaded.step.plan().route()
}

fn require(holds: bool, otherwise: &str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::Wrong(otherwise.into())) }
}

/// A linear layer whose quantized activations, `bytes` of them, are NaN when they are read as floats.
fn scratch_poisoner(rng: &mut Rng, bytes: usize) -> Problem {
    const K: usize = 4096;
    let problem = valid(Linear::new([bytes.div_ceil(K), K, 1], 0).problem(rng));
    problem.edited(Linear::ACTIVATIONS, |x: &mut [f32]| {
        for word in x.chunks_exact_mut(4) {
            word.copy_from_slice(&[-1.0, -1.0, -1.0, 127.0]);
        }
    })
}
