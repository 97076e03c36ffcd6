//! `gyre test-ops`: each device against the reference.

mod report;

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use gyre::{Device, DeviceKind, Settings};
use gyre_conformance::{Case, Failure, cases, timing};
use gyre_gpu::AmdKernels;

pub use self::report::Verdict;
use self::report::{Outcome, Subject};
use crate::tiers::{Tier, tiers};
use crate::{devices, output, progress};

/// The ops that a language model spends its time in. They are tested first, in this order.
const FIRST_OPS: [&str; 5] = ["matmul", "linear", "attention", "matmul_id", "rope"];

#[derive(Clone, Copy, ValueEnum)]
enum Size {
    /// Ragged shapes and hard values only
    Small,
    /// Also whole layers
    Medium,
    /// Also tensors of several gigabytes, for a card with 16 GB and a host with 32
    Large,
}

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases whose names hold one of these texts, in either letter case
    filter: Vec<String>,
    /// Run only the cases of these ops, with commas between
    #[arg(long, value_delimiter = ',')]
    op: Vec<String>,
    /// Leave out the cases whose names hold this text
    #[arg(long, value_name = "TEXT")]
    skip: Vec<String>,
    /// The largest cases to run
    #[arg(long, value_enum, default_value_t = Size::Medium)]
    size: Size,
    /// Run every ISA level of the CPU, and every INT8 kernel and older feature level of a card
    #[arg(long)]
    tiers: bool,
    /// Run these ISA levels or kernels, as `gyre doctor` names them, with commas between
    #[arg(long, value_delimiter = ',', conflicts_with = "tiers")]
    tier: Vec<String>,
    /// Makes the data, and the shapes of some cases
    #[arg(long, default_value_t = gyre_conformance::SEED)]
    seed: u64,
    /// List the cases that pass too, with their kernels
    #[arg(long, short)]
    verbose: bool,
    /// Time each case that passes, which takes up to a second
    #[arg(long)]
    time: bool,
    /// End with a table of how many of each op's cases each device ran
    #[arg(long)]
    matrix: bool,
    /// Print one JSON document instead of the report
    #[arg(long)]
    json: bool,
    /// Name the cases, and run none
    #[arg(long, conflicts_with = "json")]
    list: bool,
}

pub fn run(args: &Args, settings: &Settings) -> Result<()> {
    let cases = choose_cases(args.size, &args.filter, &args.op, &args.skip)?;
    if args.list {
        cases.iter().for_each(|case| println!("{}", case.name));
        return Ok(());
    }
    let devices = choose_tiers(args, &without_fallback(settings))?;
    if !args.json {
        println!("gyre {}, seed {}", env!("CARGO_PKG_VERSION"), args.seed);
    }
    let subjects: Vec<_> = devices.iter().flat_map(|tiers| test(tiers, &cases, args)).collect();
    if args.json {
        output::json(&report::json(&subjects, &cases, args.seed));
    } else {
        if args.matrix {
            report::print_matrix(&subjects, &cases);
        }
        if subjects.iter().all(|subject| subject.tier.device.info().kind != DeviceKind::Gpu) {
            println!("No GPU was tested. If there should be one, `gyre doctor` says why it is not used.");
        }
    }
    let failures: usize = subjects.iter().map(|subject| subject.count(Verdict::Failed)).sum();
    ensure!(failures == 0, "{failures} of the cases failed");
    Ok(())
}

/// A kernel that fails its first-use check still runs, or the vector kernels would pass its cases for it.
pub fn without_fallback(settings: &Settings) -> Settings {
    let mut settings = settings.clone();
    if settings.amd_kernels == AmdKernels::Checked {
        settings.amd_kernels = AmdKernels::Forced;
    }
    settings
}

/// Those whose names hold one of the texts in `filter`, if it has any.
pub fn small_cases(filter: &[String]) -> Result<Vec<Case>> {
    choose_cases(Size::Small, filter, &[], &[])
}

fn choose_cases(size: Size, filter: &[String], ops: &[String], skip: &[String]) -> Result<Vec<Case>> {
    let largest = match size {
        Size::Small => gyre_conformance::Size::Small,
        Size::Medium => gyre_conformance::Size::Medium,
        Size::Large => gyre_conformance::Size::Large,
    };
    let mut cases = cases();
    let is_of = |case: &Case, op: &String| case.op().eq_ignore_ascii_case(op);
    for op in ops {
        let known = || report::ops(&cases).join(", ");
        ensure!(cases.iter().any(|case| is_of(case, op)), "`{op}` is not one of {}", known());
    }
    cases.retain(|case| case.size <= largest);
    let holds = |case: &Case, text: &str| case.name.to_lowercase().contains(&text.to_lowercase());
    for text in filter {
        ensure!(
            cases.iter().any(|case| holds(case, text)),
            "no case of this size has `{text}` in its name; `--list` names them"
        );
    }
    cases.retain(|case| {
        let holds_any = |texts: &[String]| texts.iter().any(|text| holds(case, text));
        (filter.is_empty() || holds_any(filter))
            && (ops.is_empty() || ops.iter().any(|op| is_of(case, op)))
            && !holds_any(skip)
    });
    ensure!(!cases.is_empty(), "the filters leave no case");
    cases.sort_by_key(|case| FIRST_OPS.iter().position(|&op| op == case.op()).unwrap_or(FIRST_OPS.len()));
    Ok(cases)
}

/// For each device, the tiers to test. A device that is tested as the settings have it is one tier with no name.
fn choose_tiers(args: &Args, settings: &Settings) -> Result<Vec<Vec<Tier>>> {
    let tiers_of = |device: Arc<dyn Device>| {
        if args.tiers || !args.tier.is_empty() {
            tiers(&*device, settings)
        } else {
            vec![Tier { name: String::new(), device }]
        }
    };
    let mut devices: Vec<_> = devices::find(settings)?.into_iter().map(tiers_of).collect();
    let known: Vec<_> = devices.iter().flatten().map(|tier| tier.name.clone()).collect();
    for name in &args.tier {
        ensure!(known.contains(name), "`{name}` is not one of this machine's tiers: {}", known.join(", "));
    }
    for tiers in &mut devices {
        tiers.retain(|tier| args.tier.is_empty() || args.tier.contains(&tier.name));
    }
    devices.retain(|tiers| !tiers.is_empty());
    Ok(devices)
}

/// Runs the tiers of one device side by side, so that they share each case's data.
fn test<'a>(tiers: &'a [Tier], cases: &[Case], args: &Args) -> Vec<Subject<'a>> {
    let devices: Vec<_> = tiers.iter().map(|tier| &*tier.device).collect();
    let known: Vec<_> = devices.iter().map(|device| device.details()).collect();
    let mut subjects: Vec<_> = tiers.iter().map(|tier| Subject { tier, outcomes: Vec::new() }).collect();
    if !args.json {
        devices::describe(devices[0]);
    }
    for (number, case) in (1..).zip(cases) {
        progress::show(format!(
            "{}, case {number} of {}: {}",
            devices[0].info().name,
            cases.len(),
            case.name
        ));
        for (subject, result) in subjects.iter_mut().zip(attempt(case, &devices, args.seed)) {
            let outcome = outcome_of(result, case, &*subject.tier.device, args);
            if !args.json && (args.verbose || args.time || outcome.verdict == Verdict::Failed) {
                outcome.print(case, &subject.tier.name);
            }
            subject.outcomes.push(outcome);
        }
    }
    for (subject, known) in subjects.iter().zip(known).filter(|_| !args.json) {
        // A right result does not show that the vendor's library made it, but these counts do.
        let details = subject.tier.device.details();
        details.into_iter().filter(|detail| !known.contains(detail)).for_each(devices::print_detail);
        subject.print_summary();
    }
    subjects
}

/// A panic is one case's failure, and not the end of the report.
fn attempt(case: &Case, devices: &[&dyn Device], seed: u64) -> Vec<Result<String, Failure>> {
    panic::catch_unwind(AssertUnwindSafe(|| case.run_on_each(devices, seed))).unwrap_or_else(
        |_| match devices {
            [_] => vec![Err(Failure::Wrong("it panicked".into()))],
            _ => devices.iter().flat_map(|&device| attempt(case, &[device], seed)).collect(),
        },
    )
}

/// Runs a case with the usual seed. The text names the kernels, or gives the reason.
pub fn judge(case: &Case, device: &dyn Device) -> (Verdict, String) {
    verdict_of(attempt(case, &[device], gyre_conformance::SEED).remove(0))
}

fn verdict_of(result: Result<String, Failure>) -> (Verdict, String) {
    match result {
        Ok(route) => (Verdict::Passed, route),
        Err(Failure::Refused(why)) => (Verdict::Refused, why.to_string()),
        Err(failure) => (Verdict::Failed, failure.to_string()),
    }
}

fn outcome_of(result: Result<String, Failure>, case: &Case, device: &dyn Device, args: &Args) -> Outcome {
    let (verdict, mut detail) = verdict_of(result);
    let time = if args.time && verdict == Verdict::Passed { time(case, device, args.seed) } else { Ok(None) };
    // Timing takes several copies of the operands, which a card that ran the case may have no room for.
    let time = time.inspect_err(|error| detail += &format!(" (not timed: {error})")).unwrap_or_default();
    Outcome { verdict, detail, time }
}

fn time(case: &Case, device: &dyn Device, seed: u64) -> Result<Option<Duration>> {
    let Some(problem) = case.problem(seed) else { return Ok(None) };
    let copies = timing::load_copies(device, &problem)?;
    Ok(timing::median_times(&mut [timing::timer(device, &copies)?], 1)?.pop())
}
