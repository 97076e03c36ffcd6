//! `gyre tune`: timing the candidate kernels on the user's card, and keeping the winners in the cache.

mod gguf;
mod int8;
mod report;
mod schedule;
mod trial;

use std::any::Any;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::PossibleValuesParser;
use fastrand::Rng;
use gyre::{Device, Int8Preference, Settings};
use gyre_gpu::Gpu;
use gyre_gpu::arch::DeviceProps;
use gyre_gpu::arch::tuned::Tuned;
use gyre_gpu::jit::Kernel;

use self::report::Report;
use self::schedule::Schedule;
use self::trial::{Candidate, Trial};
use crate::devices;

/// The most inputs or outputs of the timed layer, whose weights are made in host memory first.
const MAX_SIDE: usize = 1 << 15;
/// The values in the largest block, and in ConvRot's usual group.
const GRANULE: usize = 256;

#[derive(clap::Args)]
pub struct Args {
    /// The weights to tune for. Each GGUF format stands for those like it [default: all]
    #[arg(ignore_case = true, value_parser = PossibleValuesParser::new(gguf::names().chain([int8::NAME])))]
    weights: Vec<String>,
    /// The time limit, with compiling. The first measurement always runs
    #[arg(long, default_value_t = 120)]
    seconds: u32,
    /// The inputs and outputs of the layer to time
    #[arg(long, value_name = "KxN", default_value = "4096x14336", value_parser = parse_layer)]
    layer: [usize; 2],
    /// Delete the card's results, so that the built-in tables decide again
    #[arg(long, exclusive = true)]
    forget: bool,
}

fn parse_layer(text: &str) -> Result<[usize; 2]> {
    let sizes: Option<Vec<usize>> = text.split(['x', 'X']).map(|size| size.trim().parse().ok()).collect();
    let layer @ [k, n] = sizes
        .and_then(|sizes| sizes.try_into().ok())
        .context("a layer is two numbers, such as 4096x14336")?;
    ensure!([k, n].iter().all(|size| (1..=MAX_SIDE).contains(size)), "K and N must be from 1 to {MAX_SIDE}");
    ensure!(k.is_multiple_of(GRANULE), "K must be a multiple of {GRANULE}");
    Ok(layer)
}

/// The card, and what all measurements on it share.
struct Bench<'a> {
    gpu: &'a Gpu,
    /// K and N.
    layer: [usize; 2],
}

impl Bench<'_> {
    /// The card as the planners would see it with these results. With the default, the tables decide.
    fn props(&self, tuned: Tuned) -> DeviceProps {
        self.gpu.props_with(tuned)
    }

    /// M, K and N.
    fn shape(&self, rows: usize) -> [usize; 3] {
        [rows, self.layer[0], self.layer[1]]
    }
}

/// One choice that the tables make, and that timing may change.
trait Measurement {
    /// The weights, as the command line names them.
    fn weights(&self) -> &'static str;

    /// What is chosen for those weights, such as the kernel for `5-8 rows`.
    fn subject(&self) -> String;

    /// The kernels to compile beforehand.
    fn kernels(&self) -> Vec<Kernel>;

    /// Times the candidates and verifies the winner. Only if that succeeds does it replace its own part of `tuned`.
    fn run(&self, bench: &Bench<'_>, tuned: &mut Tuned) -> Result<Outcome>;

    fn name(&self) -> String {
        format!("{}, {}", self.weights(), self.subject())
    }
}

/// What a measurement found.
struct Outcome {
    /// The candidates' times, in one line.
    times: String,
    /// None if the tables' choice stands.
    winner: Option<Winner>,
}

impl Outcome {
    /// For a choice that has fewer than two candidates after all.
    fn untimed(why: impl Into<String>) -> Self {
        Self { times: why.into(), winner: None }
    }
}

/// Why a kernel is no candidate. The device has warned of it.
const UNAPPROVED: &str = "not timed, as a kernel did not pass its first-use check";

struct Winner {
    name: String,
    /// The tables' choice.
    displaced: String,
    /// How many times faster than that it is.
    speedup: f64,
}

/// Those that have a choice on this card, the most valuable first.
fn measurements(bench: &Bench<'_>) -> Result<Vec<Box<dyn Measurement>>> {
    let [common, others] = gguf::measurements(bench)?;
    Ok(common.into_iter().chain(int8::measurements(bench)).chain(others).collect())
}

pub fn run(args: &Args, settings: &Settings) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(args.seconds.into());
    // The results serve the automatic route, whichever this process was given.
    let mut settings = settings.clone();
    settings.gpu.int8_gemm = Int8Preference::Auto;
    let devices = devices::find(&settings)?;
    let gpu = devices.iter().find_map(|device| (&**device as &dyn Any).downcast_ref::<Gpu>());
    let gpu = gpu.context(if settings.devices.is_some() {
        "GYRE_DEVICES names no GPU, and the CPU needs no tuning"
    } else {
        "there is no GPU to tune, and the CPU needs no tuning; if this machine has a GPU, run `gyre doctor`"
    })?;
    let forget = || gpu.forget_tuned().context("cannot delete the earlier results");
    let card = format!("{}: {}", gpu.info().name, gpu.info().description);
    if args.forget {
        println!("{card} {}", if forget()? { "is no longer tuned." } else { "was not tuned." });
        return Ok(());
    }
    // Earlier results stand until they are measured again. Stale ones go now, or the device would warn of them.
    let mut tuned = gpu.read_tuned().or_else(|_| forget().map(|_| None))?.unwrap_or_default();

    println!("{card}");
    let bench = Bench { gpu, layer: args.layer };
    let mut measurements = measurements(&bench)?;
    let is_named = |name: &str| args.weights.iter().any(|it| it.eq_ignore_ascii_case(name));
    measurements.retain(|it| args.weights.is_empty() || is_named(it.weights()));
    if measurements.is_empty() {
        println!("This card has only one kernel for each of these matmuls, so there is nothing to tune.");
        return Ok(());
    }

    let (mut report, mut schedule) = (Report::new(&measurements)?, Schedule::new(gpu, deadline));
    for (index, measurement) in measurements.iter().enumerate() {
        report.start(&**measurement);
        let work = || measurement.run(&bench, &mut tuned);
        let Some(outcome) = schedule.run(&measurements[index..], work) else { break };
        // Storing each result at once keeps it through an interruption, and shows early if the cache is unusable.
        let stored = outcome.is_ok().then(|| gpu.write_tuned(&tuned)).transpose();
        let file = stored.map_err(|why| {
            anyhow!("cannot keep the results ({why}); GYRE_CACHE_DIR may name another folder")
        })?;
        report.add(&**measurement, outcome, file);
    }
    report.finish()
}

/// Every measurement gets the same data on every run.
fn rng() -> Rng {
    Rng::with_seed(gyre_conformance::SEED)
}
