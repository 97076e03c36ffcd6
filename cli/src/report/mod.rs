//! `gyre report`: one Markdown text about a GPU, with its libraries, its conformance and its speed.
//!
//! Only child processes touch the GPU, and each line is written as soon as it is known. So a crash costs one case or
//! the rest of one part.

mod child;
mod conformance;
mod text;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use gyre::Settings;
use serde_json::Value;

use self::child::Child;
use self::text::Text;
use crate::{bench, compare, output, progress, test_ops};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// The small cases of `gyre test-ops`, and the first-use checks
    Conformance,
    /// The card's ceilings, and common ops beside them
    Speed,
}

#[derive(clap::Args)]
pub struct Args {
    /// Run only the conformance cases whose names hold one of these texts
    filter: Vec<String>,
    /// Write the report to this file instead of standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Leave out a part
    #[arg(long, value_enum, value_name = "PART")]
    skip: Vec<Part>,
    /// Start no conformance case after this time, most of which goes into compiling
    #[arg(long, default_value_t = 300)]
    seconds: u32,
    /// Do the work of one part for the process that writes the report
    #[arg(long, hide = true)]
    worker: Option<Part>,
}

pub fn run(args: &Args, settings: &Settings) -> Result<()> {
    let cases = test_ops::small_cases(&args.filter)?;
    if args.out.is_none() {
        output::end_with_report();
    }
    match args.worker {
        Some(Part::Conformance) => return conformance::work(&cases, settings),
        Some(Part::Speed) => return bench::summary::run(settings),
        None => {}
    }
    let mut text = Text::open(args.out.as_deref())?;
    text.line("# gyre report")?;
    text.heading("Devices and libraries")?;
    progress::show("looking at the devices".into());
    // Its faults are findings, and need not concern the GPU.
    _ = quote(&mut text, &["doctor"])?;
    let variables = compare::variables(&["HSA_", "ROCR_", "HIP_", "ROCBLAS_", "HIPBLASLT_", "CUDA_VISIBLE"]);
    if !variables.is_empty() {
        text.paragraph("Variables:")?;
        text.line("")?;
        // A list of visible devices may name a card by its unique ID.
        let without_id = |it: &str| {
            ["GPU-", "MIG-"].iter().find_map(|id| Some(format!("{}{id}...", it.split_once(id)?.0)))
        };
        variables.iter().try_for_each(|it| text.quoted(&without_id(it).unwrap_or(it.clone())))?;
    }
    let gpu = match first_gpu() {
        Ok(gpu) => gpu,
        Err(error) => return text.paragraph(&format!("Nothing was tested: {error}.")).and(Err(error)),
    };
    let mut failed = Vec::new();
    if !args.skip.contains(&Part::Conformance) {
        let limit = Duration::from_secs(args.seconds.into());
        let has_passed = conformance::run(&cases, &args.filter, &gpu, limit, &mut text)?;
        failed.extend((!has_passed).then_some("conformance"));
    }
    if !args.skip.contains(&Part::Speed) {
        text.heading(&format!("Speed of {}", gpu.name))?;
        progress::show("measuring speed".into());
        failed.extend((!quote(&mut text, &["report", "--worker", "speed"])?).then_some("speed"));
    }
    if let Some(file) = &args.out {
        output::complain(format_args!("the report is in {}", file.display()));
    }
    ensure!(failed.is_empty(), "the report has failures under {}", failed.join(" and "));
    Ok(())
}

/// The GPU that the report is about.
struct Subject {
    name: String,
    free_bytes: u64,
}

fn first_gpu() -> Result<Subject> {
    let mut child = Child::start(["devices", "--json"], false)?;
    let printed: String = child.by_ref().collect();
    child.end().map_err(|ending| anyhow::anyhow!("`gyre devices` {ending}"))?;
    let list: Value = serde_json::from_str(&printed).context("`gyre devices` printed no list")?;
    let Some(gpu) = list["devices"].as_array().into_iter().flatten().find(|it| it["kind"] == "gpu") else {
        bail!("gyre can use no GPU here");
    };
    let name = gpu["name"].as_str().unwrap_or_default().to_owned();
    Ok(Subject { name, free_bytes: gpu["memory"]["free"].as_u64().unwrap_or(0) })
}

/// Copies all that another `gyre` prints, and returns whether that succeeded.
fn quote(text: &mut Text, arguments: &[&str]) -> Result<bool> {
    let mut child = Child::start(arguments, true)?;
    text.line("")?;
    for line in child.by_ref() {
        progress::show(line.split_whitespace().collect::<Vec<_>>().join(" "));
        text.quoted(&line)?;
    }
    let Err(ending) = child.end() else { return Ok(true) };
    text.paragraph(&format!("That part {ending}.")).map(|()| false)
}
