//! gyre beside a host's own backend.

mod llama;
mod rows;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{checks, tools};

#[derive(clap::Subcommand)]
pub enum Benchmark {
    /// Tokens a second in llama-bench
    Llama(llama::Args),
    /// GYRE_CPU against the host's CPU backend, for each weight type and each batch of up to 64 rows
    Rows(rows::Args),
}

pub fn run(benchmark: &Benchmark) -> Result<()> {
    match benchmark {
        Benchmark::Llama(args) => llama::run(args),
        Benchmark::Rows(args) => rows::run(args),
    }
}

#[derive(clap::Args)]
struct HostArgs {
    /// The program; by default that of the pinned build 9222
    #[arg(long, value_name = "FILE")]
    llama_bench: Option<PathBuf>,
    /// gyre's library; by default a fresh release build
    #[arg(long, value_name = "FILE")]
    plugin: Option<PathBuf>,
}

impl HostArgs {
    /// What makes commands for llama-bench with gyre loaded.
    fn find(&self) -> Result<impl Fn() -> Command + use<>> {
        let program =
            given_or(&self.llama_bench, || Ok(tools::install("llama-9222")?.join("bin/llama-bench")))?;
        let plugin = given_or(&self.plugin, || Ok(checks::build_release()?.join("libggml_gyre.so")))?;
        Ok(move || {
            let mut command = Command::new(&program);
            command.env("GGML_BACKEND_PATH", &plugin);
            command
        })
    }
}

fn given_or(given: &Option<PathBuf>, default: impl FnOnce() -> Result<PathBuf>) -> Result<PathBuf> {
    match given {
        Some(file) => file.canonicalize().with_context(|| format!("cannot find {}", file.display())),
        None => default(),
    }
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
