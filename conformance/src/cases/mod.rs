//! The cases that every device must pass.

mod attention;
mod convrot;
mod image;
mod linear;
mod many_rows;
mod maps;
mod matmul;
mod moves;
mod rows;
mod seeded;
mod strided;
mod w4a8;

use fastrand::Rng;
use gyre_graph::Device;
use gyre_ops::Refusal;

use crate::{Failure, Loaded, Problem};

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

type Make = Box<dyn Fn(&mut Rng) -> Result<Problem, Refusal> + Send + Sync>;
type Check = Box<dyn Fn(&dyn Device, &mut Rng) -> Result<String, Failure> + Send + Sync>;
type Solve = fn(&dyn Device, &Problem) -> Result<String, Failure>;

enum Body {
    Problem(Make, Solve),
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

    /// The node that it runs with `seed`, unless it is a story of several runs.
    pub fn problem(&self, seed: u64) -> Option<Problem> {
        match &self.body {
            Body::Problem(make, _) => Some(valid(make(&mut Rng::with_seed(seed)))),
            Body::Check(_) => None,
        }
    }

    /// Runs with data made from `seed`, and returns the route that the device took.
    pub fn run(&self, device: &dyn Device, seed: u64) -> Result<String, Failure> {
        self.run_on_each(&[device], seed).remove(0)
    }

    /// The same for several devices. They share the data, which for a large case takes longest to make.
    pub fn run_on_each(&self, devices: &[&dyn Device], seed: u64) -> Vec<Result<String, Failure>> {
        match &self.body {
            Body::Problem(make, solve) => {
                let problem = valid(make(&mut Rng::with_seed(seed)));
                devices.iter().map(|&device| solve(device, &problem)).collect()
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
    matmul::add(&mut list);
    linear::add(&mut list);
    many_rows::add(&mut list);
    maps::add(&mut list);
    moves::add(&mut list);
    rows::add(&mut list);
    image::add(&mut list);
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
    fn problem(
        &mut self,
        size: Size,
        name: impl Into<String>,
        make: impl Fn(&mut Rng) -> Result<Problem, Refusal> + Send + Sync + 'static,
    ) {
        let body = Body::Problem(Box::new(make), |device, problem| Ok(route(&solve(device, problem)?)));
        self.cases.push(Case { name: name.into(), size, body });
    }
}

fn valid(problem: Result<Problem, Refusal>) -> Problem {
    problem.expect("a case obeys its op's rules")
}

fn solve(device: &dyn Device, problem: &Problem) -> Result<Loaded, Failure> {
    let loaded = Loaded::new(device, problem)?;
    loaded.run(device)?;
    loaded.judge(problem)?;
    Ok(loaded)
}

fn route(loaded: &Loaded) -> String {
    loaded.step.plan().route()
}

fn require(holds: bool, otherwise: &str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::Wrong(otherwise.into())) }
}

fn label([rows, depth, columns]: [usize; 3]) -> String {
    format!("{rows}x{depth}x{columns}")
}

/// Runs `problem` again and again on one queue, and asks for the same bits each time. Before each run, `litter`
/// leaves that queue's scratch full of other data.
fn repeats(device: &dyn Device, problem: &Problem, litter: &Problem, runs: usize) -> Result<String, Failure> {
    let loaded = solve(device, problem)?;
    let first = loaded.result()?;
    let steps = [Loaded::new(device, litter)?.step, loaded.step.clone()];
    let mut queue = device.open_queue()?;
    for _ in 0..runs {
        loaded.poison()?;
        queue.run(&steps)?;
        queue.synchronize()?;
        require(loaded.result()? == first, "a later run gave other bits")?;
    }
    Ok(route(&loaded))
}

/// A linear layer whose quantized activations, `bytes` of them, are NaN when they are read as floats.
fn litter(rng: &mut Rng, bytes: usize) -> Problem {
    const DEPTH: usize = 4096;
    let problem = valid(crate::Linear::new([bytes.div_ceil(DEPTH), DEPTH, 1], 0).problem(rng));
    problem.edited(crate::Linear::ACTIVATIONS, |x: &mut [f32]| {
        for word in x.chunks_exact_mut(4) {
            word.copy_from_slice(&[-1.0, -1.0, -1.0, 127.0]);
        }
    })
}
