//! The family of kernels for GGUF matmuls, by class of formats and of row counts.

use std::ops::RangeInclusive;

use gyre::DType::{self, *};
use gyre::{Op, Signature, TensorDesc};
use gyre_conformance::Problem;
use gyre_gpu::arch::tuned::GgufKernel;
use gyre_gpu::ops::{self, Launcher};

use super::trial::MARGIN;
use super::*;

/// Formats that cost about as much to decode and that the same kernels take. The first of each is timed, and the most
/// used classes come first.
const FORMATS: [&[DType]; 7] = [
    &[Q4_K, Q5_K],
    &[Q6_K],
    &[Q8_0],
    &[Q4_0],
    &[IQ4_XS, IQ4_NL, MXFP4, Q4_1, Q5_0, Q5_1],
    &[Q3_K, Q2_K],
    &[IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_S, IQ1_M],
];
const COMMON_FORMATS: usize = 4;

/// Classes of row counts, each with the count that is timed. Decode and prefill of one sequence come first.
const ROWS: [(RangeInclusive<usize>, usize); 7] =
    [(1..=1, 1), (65..=usize::MAX, 512), (2..=4, 4), (5..=8, 8), (9..=16, 16), (17..=32, 32), (33..=64, 64)];
const COMMON_ROWS: usize = 2;

/// Up to this many rows, activations are quantized to INT8 on every device, and the conformance cases hold kernels to
/// that. So the F16 GEMM is no candidate.
const MAX_DECODE_ROWS: usize = 8;
/// A bare matmul is timed, but in a model the DP4A kernels also leave the norms, the GLU and the residuals to launches
/// of their own, and take seven matmuls for a layer where the others take four. This is an estimate of that cost.
const UNFUSED_COST: f64 = 1.2;

pub fn names() -> impl Iterator<Item = &'static str> {
    FORMATS.into_iter().map(|formats| formats[0].name())
}

/// Those of decode and prefill with the common formats, and then the rest.
pub fn measurements(bench: &Bench<'_>) -> Result<[Vec<Box<dyn Measurement>>; 2]> {
    let mut lists = [Vec::new(), Vec::new()];
    for (row_class, (rows, timed_rows)) in ROWS.into_iter().enumerate() {
        for (format_class, formats) in FORMATS.into_iter().enumerate() {
            let mut class = Class { formats, rows: rows.clone(), timed_rows, kernels: Vec::new() };
            let plans = class.plans(bench)?;
            if plans.len() > 1 {
                class.kernels = plans.iter().flat_map(|(_, launcher)| launcher.kernels()).collect();
                let is_common = row_class < COMMON_ROWS && format_class < COMMON_FORMATS;
                lists[usize::from(!is_common)].push(Box::new(class) as _);
            }
        }
    }
    Ok(lists)
}

struct Class {
    formats: &'static [DType],
    rows: RangeInclusive<usize>,
    timed_rows: usize,
    kernels: Vec<Kernel>,
}

/// A plan with the family that it really is of, which need not be the one that was asked for.
type Plan = (Option<GgufKernel>, Box<dyn Launcher>);

impl Class {
    fn plan(&self, bench: &Bench<'_>, weights: DType, choice: Option<GgufKernel>) -> Result<Plan> {
        let [m, k, n] = bench.shape(self.timed_rows);
        let inputs = vec![TensorDesc::contiguous(weights, &[k, n])?, TensorDesc::contiguous(F32, &[k, m])?];
        let signature = Signature::new(Op::MatMul, inputs, TensorDesc::contiguous(F32, &[n, m])?)?;
        let mut tuned = Tuned::default();
        tuned.set_gguf_kernel(weights, self.rows.clone(), choice);
        let launcher = ops::plan(&bench.props(tuned), &signature)?;
        Ok((launcher.kernels().iter().find_map(|kernel| GgufKernel::of_file(kernel.file)), launcher))
    }

    /// The tables' plan, and then one for each other family that can run the matmul.
    fn plans(&self, bench: &Bench<'_>) -> Result<Vec<Plan>> {
        let mut plans = vec![self.plan(bench, self.formats[0], None)?];
        let is_allowed = |&it: &GgufKernel| it != GgufKernel::GemmF16 || *self.rows.start() > MAX_DECODE_ROWS;
        for choice in GgufKernel::ALL.into_iter().filter(is_allowed).map(Some) {
            let plan = self.plan(bench, self.formats[0], choice)?;
            if plan.0 == choice && plans[0].0 != choice {
                plans.push(plan);
            }
        }
        Ok(plans)
    }
}

impl Measurement for Class {
    fn weights(&self) -> &'static str {
        self.formats[0].name()
    }

    fn subject(&self) -> String {
        match self.rows.clone().into_inner() {
            (1, 1) => "1 row".into(),
            (first, usize::MAX) => format!("{first}+ rows"),
            (first, last) => format!("{first}-{last} rows"),
        }
    }

    fn kernels(&self) -> Vec<Kernel> {
        self.kernels.clone()
    }

    fn run(&self, bench: &Bench<'_>, tuned: &mut Tuned) -> Result<Outcome> {
        let named = |(family, launcher): Plan| {
            let name = family.map_or_else(|| launcher.route(), |family| family.name().into());
            (family, Candidate { name, launcher })
        };
        let mut plans = self.plans(bench)?;
        // Where the tables' kernel may not run, the DP4A kernels do, and so they are the ones to beat.
        if !bench.gpu.approves(&*plans[0].1) {
            plans.sort_by_key(|plan| plan.0 != Some(GgufKernel::Simt));
        }
        plans.retain(|plan| bench.gpu.approves(&*plan.1));
        if plans.len() < 2 {
            self.formats.iter().for_each(|&weights| tuned.set_gguf_kernel(weights, self.rows.clone(), None));
            return Ok(Outcome::untimed(UNAPPROVED));
        }
        let (families, candidates): (Vec<_>, _) = plans.into_iter().map(named).unzip();
        let problem = Problem::matmul(&mut rng(), self.formats[0], bench.shape(self.timed_rows))?;
        let trial = Trial::run(bench.gpu, &problem, candidates)?;

        let cost = |index: usize| if families[index] == Some(GgufKernel::Simt) { UNFUSED_COST } else { 1.0 };
        let best = (1..families.len())
            .filter(|&index| trial.wins(index, MARGIN * cost(index)))
            .max_by(|&a, &b| (trial.speedup(a) / cost(a)).total_cmp(&(trial.speedup(b) / cost(b))));
        let winner = best.map(|index| trial.winner(index)).transpose()?;
        let choice = best.and_then(|index| families[index]);
        for &weights in self.formats {
            // A format that the family does not take would fall to another, which nobody has timed.
            let is_taken = self.plan(bench, weights, choice).is_ok_and(|plan| plan.0 == choice);
            tuned.set_gguf_kernel(weights, self.rows.clone(), choice.filter(|_| is_taken));
        }
        Ok(Outcome { times: trial.times(), winner })
    }
}
