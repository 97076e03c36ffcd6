//! `GYRE_CPU` against the host's CPU backend over batch sizes (M), since each side switches kernels at its own
//! thresholds.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{find_plugin, given_or, python};
use crate::process::capture;
use crate::{repository, tools};

/// Every type that gyre multiplies.
const TYPES: &str = "f32,f16,bf16,f8_e4m3,q8_0,q4_0,q4_1,q5_0,q5_1,q2_K,q3_K,q4_K,q5_K,q6_K,iq4_nl,iq4_xs,mxfp4,nvfp4,\
    iq3_s,iq3_xxs,iq2_s,iq2_xs,iq2_xxs,iq1_m,iq1_s,q2_0,q1_0,tq2_0,tq1_0";
/// A lower ratio is more than noise.
const MIN_RATIO: f64 = 0.95;
/// Noise in one round can raise a ratio that is really below the minimum up to this.
const INCONCLUSIVE_BELOW: f64 = 1.1;

#[derive(clap::Args)]
pub struct Args {
    /// The program; by default that of the pinned build 9222
    #[arg(long, value_name = "FILE")]
    llama_bench: Option<PathBuf>,
    /// gyre's library; by default a fresh release build
    #[arg(long, value_name = "FILE")]
    plugin: Option<PathBuf>,
    /// Weight types, under ggml's names
    #[arg(long, value_delimiter = ',', default_value = TYPES)]
    types: Vec<String>,
    /// Batch sizes, as llama-bench takes them
    #[arg(long, default_value = "1-64")]
    rows: String,
    /// How many alternating rounds to run on a batch size whose first ratio is inconclusive
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// How many copies of the host run at once, to compete for the cores
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    processes: u16,
    /// More options for llama-bench, such as -t 1
    #[arg(last = true)]
    options: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<()> {
    let bench = given_or(&args.llama_bench, || Ok(tools::install("llama-9222")?.join("bin/llama-bench")))?;
    let plugin = find_plugin(&args.plugin)?;
    let mut slower = Vec::new();
    println!("| Weights | Lowest ratio | Median | Highest | Rows below {MIN_RATIO} |\n|---|---|---|---|---|");
    for name in &args.types {
        let model = model(name)?;
        let side = |is_ours: bool, rows: &str| {
            let mut command = Command::new(&bench);
            command.env("GGML_BACKEND_PATH", &plugin);
            command.arg("-m").arg(&model).args(["-o", "jsonl", "-n", "0", "-r", "3", "-p", rows]);
            match is_ours {
                true => command.args(["-dev", "GYRE_CPU"]).env("GYRE_DEVICES", "GYRE_CPU"),
                false => command.args(["-dev", "none"]).env_remove("GGML_BACKEND_PATH"),
            };
            command.args(&args.options);
            command
        };
        let round = |rows: &str| -> Result<Measurements> {
            let theirs = speeds(|| side(false, rows), args.processes)?;
            let ours = speeds(|| side(true, rows), args.processes)?;
            Ok(ours
                .into_iter()
                .zip(theirs)
                .map(|((rows, ours), (_, theirs))| (rows, ours / theirs))
                .collect())
        };
        let ratios = remeasured(round(&args.rows)?, args.rounds, round)?;
        println!("| {name} | {} |", summary(&ratios)?);
        slower.extend(ratios.iter().any(|&(_, ratio)| ratio < MIN_RATIO).then_some(name.as_str()));
    }
    ensure!(slower.is_empty(), "gyre is slower than the host alone for {}", slower.join(", "));
    Ok(())
}

/// Three layers of Llama-3.2-1B's shapes with weights of one type. The file is kept for the next run.
fn model(name: &str) -> Result<PathBuf> {
    let folder = repository().join("target/bench");
    let file = folder.join(format!("wide.{name}.gguf"));
    if !file.exists() {
        fs::create_dir_all(&folder)?;
        let draft = tempfile::tempdir_in(&folder)?;
        let written = draft.path().join(file.strip_prefix(&folder)?);
        let ggml = tools::install("llama-1.0")?.join("bin/libggml-base.so");
        capture(python()?.args([&repository().join("tests/hosts/synthetic.py"), &ggml, &written]))?;
        fs::rename(written, &file)?;
    }
    Ok(file)
}

/// A measurement for each batch size.
type Measurements = Vec<(u64, f64)>;

/// The tokens a second of so many `processes` together.
fn speeds(command: impl Fn() -> Command + Sync, processes: u16) -> Result<Measurements> {
    let printed: Vec<_> = thread::scope(|scope| {
        let copies: Vec<_> = (0..processes).map(|_| scope.spawn(|| capture(&mut command()))).collect();
        copies.into_iter().map(|copy| copy.join().expect("running a command does not panic")).collect()
    });
    let mut totals = Measurements::new();
    for printed in printed {
        let results = results(&printed?)?;
        totals.resize(results.len(), (0, 0.0));
        for (total, result) in totals.iter_mut().zip(&results) {
            *total = (result["n_prompt"].as_u64().unwrap_or_default(), total.1 + median_speed(result)?);
        }
    }
    Ok(totals)
}

/// The results in what `llama-bench -o jsonl` printed.
fn results(printed: &str) -> Result<Vec<Value>> {
    printed.lines().filter(|line| line.starts_with('{')).map(|line| Ok(serde_json::from_str(line)?)).collect()
}

/// The median of one result's repetitions. Not the mean, since a backend spends its first ones on graph capture.
fn median_speed(result: &Value) -> Result<f64> {
    median(serde_json::from_value(result["samples_ts"].clone())?)
}

fn median(mut values: Vec<f64>) -> Result<f64> {
    ensure!(!values.is_empty(), "a result has no repetition");
    values.sort_by(f64::total_cmp);
    Ok(values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]))
}

/// Replaces each inconclusive ratio by the median of more `rounds` at that batch size alone, in which the two sides are
/// measured closer in time.
fn remeasured(
    mut ratios: Measurements,
    rounds: u16,
    round: impl Fn(&str) -> Result<Measurements>,
) -> Result<Measurements> {
    for (rows, ratio) in ratios.iter_mut().filter(|(_, ratio)| *ratio < INCONCLUSIVE_BELOW) {
        *ratio = median((0..rounds).map(|_| Ok(round(&rows.to_string())?[0].1)).collect::<Result<_>>()?)?;
    }
    Ok(ratios)
}

fn summary(ratios: &Measurements) -> Result<String> {
    let middle = median(ratios.iter().map(|&(_, ratio)| ratio).collect())?;
    let mut sorted = ratios.clone();
    sorted.sort_by(|a, b| a.1.total_cmp(&b.1));
    let [lowest, highest] =
        [sorted[0], sorted[sorted.len() - 1]].map(|(rows, ratio)| format!("{ratio:.2} at {rows}"));
    let below: Vec<_> = ratios
        .iter()
        .filter(|&&(_, ratio)| ratio < MIN_RATIO)
        .map(|(rows, ratio)| format!("{rows} ({ratio:.2})"))
        .collect();
    Ok(format!("{lowest} | {middle:.2} | {highest} | {}", below.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_odd_round_decides_nothing_and_slow_counts_are_named() {
        let again = |rows: &str| Ok(vec![(0, if rows == "1" { 1.2 } else { 0.8 })]);
        let ratios = remeasured(vec![(1, 0.2), (4, 1.05), (8, 3.0)], 3, again).unwrap();
        assert_eq!(summary(&ratios).unwrap(), "0.80 at 4 | 1.20 | 3.00 at 8 | 4 (0.80)");
    }
}
