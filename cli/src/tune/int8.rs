//! The INT8 ConvRot GEMM: the rates of its tilings, and whether the vendor's BLAS is faster.

use gyre_conformance::{Linear, Problem};
use gyre_gpu::arch::route::Int8Route;
use gyre_gpu::ops::matmul::int8::gemm::{Gemm, Shape};
use gyre_gpu::ops::matmul::int8::{self, rates};
use gyre_gpu::ops::{self, Launcher};

use super::trial::MARGIN;
use super::*;

pub const NAME: &str = "int8";

/// Enough for many tiles on each SM, as in a diffusion model.
const MANY_ROWS: usize = 2048;
/// Where the cost model must gain from new rates before they are kept.
const CHECKED_ROWS: [usize; 5] = [32, 80, 192, 512, MANY_ROWS];

/// The tilings come first, so that the BLAS meets the best of ours.
pub fn measurements(bench: &Bench<'_>) -> Vec<Box<dyn Measurement>> {
    let (props, mut all) = (bench.gpu.props(), Vec::<Box<dyn Measurement>>::new());
    let kernel = |(tiling, _)| Gemm::new(tiling, bench.layer[0], 1).kernel;
    let kernels: Vec<_> = rates::measurable(props).into_iter().map(kernel).collect();
    if kernels.len() > 1 {
        all.push(Box::new(Tilings { kernels: kernels.clone() }));
    }
    if !props.target.caps().blas.is_empty() {
        all.push(Box::new(Blas { kernels }));
    }
    all
}

/// Packed activations leave out the quantizer, which is the same for every candidate.
fn problem(bench: &Bench<'_>, rows: usize) -> Result<Problem> {
    Ok(Linear { packed: true, ..Linear::new(bench.shape(rows), GRANULE) }.problem(&mut rng())?)
}

/// The card with `tuned`, on our own kernels.
fn without_blas(bench: &Bench<'_>, tuned: Tuned) -> DeviceProps {
    let props = bench.props(tuned);
    DeviceProps { int8_route: props.own_route, ..props }
}

fn by_route(launcher: Box<dyn Launcher>) -> Candidate {
    Candidate { name: launcher.route(), launcher }
}

struct Tilings {
    kernels: Vec<Kernel>,
}

impl Tilings {
    /// The card with the measured rates, and the times that they come from.
    fn measure(bench: &Bench<'_>, tables: &DeviceProps) -> Result<(DeviceProps, String)> {
        let (problem, [m, k, n]) = (problem(bench, MANY_ROWS)?, bench.shape(MANY_ROWS));
        let mut candidates = Vec::new();
        for (tiling, _) in rates::measurable(tables) {
            let launcher = int8::Linear::with_gemm(tables, &problem.signature, Gemm::new(tiling, k, 1))?;
            candidates.push(by_route(Box::new(launcher)));
        }
        let trial = Trial::run(bench.gpu, &problem, candidates)?;
        // New rates may bring any of them to a shape that it did not have.
        (0..trial.names.len()).try_for_each(|index| trial.verify(index))?;
        let seconds: Vec<f64> = (0..trial.names.len()).map(|index| trial.seconds(index)).collect();
        let mut measured = tables.clone();
        measured.tuned.int8_rates = rates::from_times(tables, Shape { m, n, k }, &seconds);
        Ok((measured, trial.times()))
    }
}

impl Measurement for Tilings {
    fn weights(&self) -> &'static str {
        NAME
    }

    fn subject(&self) -> String {
        "tilings".into()
    }

    fn kernels(&self) -> Vec<Kernel> {
        self.kernels.clone()
    }

    /// The rates win if the plans that they change are clearly faster for some row count, and slower for none.
    fn run(&self, bench: &Bench<'_>, tuned: &mut Tuned) -> Result<Outcome> {
        let tables = without_blas(bench, Tuned::default());
        if !self.kernels.iter().all(|kernel| bench.gpu.may_run(kernel)) {
            tuned.int8_rates.clear();
            return Ok(Outcome::untimed(UNAPPROVED));
        }
        let (measured, times) = Self::measure(bench, &tables)?;
        let (mut speedups, mut has_won) = (Vec::new(), false);
        for rows in CHECKED_ROWS {
            let problem = problem(bench, rows)?;
            let plan = |props| ops::plan(props, &problem.signature).map(by_route);
            let candidates = vec![plan(&tables)?, plan(&measured)?];
            if candidates[0].name != candidates[1].name {
                let trial = Trial::run(bench.gpu, &problem, candidates)?;
                speedups.push(trial.speedup(1));
                if trial.wins(1, MARGIN) {
                    trial.verify(1)?;
                    has_won = true;
                }
            }
        }
        let is_kept = has_won && speedups.iter().all(|speedup| speedup * MARGIN > 1.0);
        let winner = is_kept.then(|| Winner {
            name: "measured rates".into(),
            displaced: "built-in rates".into(),
            speedup: speedups.iter().product::<f64>().powf(1.0 / speedups.len() as f64),
        });
        tuned.int8_rates = if is_kept { measured.tuned.int8_rates } else { Vec::new() };
        Ok(Outcome { times, winner })
    }
}

struct Blas {
    kernels: Vec<Kernel>,
}

impl Measurement for Blas {
    fn weights(&self) -> &'static str {
        NAME
    }

    fn subject(&self) -> String {
        format!("{}+ rows", Tuned::MIN_BLAS_ROWS)
    }

    fn kernels(&self) -> Vec<Kernel> {
        self.kernels.clone()
    }

    /// The other route must win at both ends of the range. The lesser gain is reported.
    fn run(&self, bench: &Bench<'_>, tuned: &mut Tuned) -> Result<Outcome> {
        if let Err(why) = bench.gpu.find_blas() {
            tuned.int8_uses_blas = None;
            return Ok(Outcome::untimed(format!("there is no BLAS to time: {why}")));
        }
        // If ours wins, it takes every shape.
        if !self.kernels.iter().all(|kernel| bench.gpu.may_run(kernel)) {
            tuned.int8_uses_blas = None;
            return Ok(Outcome::untimed(UNAPPROVED));
        }
        let mut untimed = tuned.clone();
        untimed.int8_uses_blas = None;
        let mut props = bench.props(untimed);
        let (tables_use_blas, mut times) = (props.int8_route == Int8Route::Blas, Vec::new());
        let mut winners = Vec::new();
        for rows in [Tuned::MIN_BLAS_ROWS, MANY_ROWS] {
            let (problem, mut candidates) = (problem(bench, rows)?, Vec::new());
            for uses_blas in [tables_use_blas, !tables_use_blas] {
                props.tuned.int8_uses_blas = Some(uses_blas);
                let name = if uses_blas { Int8Route::Blas } else { props.own_route }.to_string();
                candidates.push(Candidate { name, launcher: ops::plan(&props, &problem.signature)? });
            }
            let trial = Trial::run(bench.gpu, &problem, candidates)?;
            times.push(format!("{} at {rows} rows", trial.times()));
            winners.push(trial.wins(1, MARGIN).then(|| trial.winner(1)).transpose()?);
        }
        let winners = winners.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default();
        let winner = winners.into_iter().min_by(|a, b| a.speedup.total_cmp(&b.speedup));
        tuned.int8_uses_blas = winner.is_some().then_some(!tables_use_blas);
        Ok(Outcome { times: times.join("; "), winner })
    }
}
