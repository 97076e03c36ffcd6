//! gyre beside a host's own backend.

mod rows;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{checks, process, repository, tools};

#[derive(clap::Subcommand)]
pub enum Benchmark {
    /// A GPU against a peer backend, over today's models and ways of running them
    Matrix {
        /// gyre's library; by default a fresh release build
        #[arg(long, value_name = "FILE")]
        plugin: Option<PathBuf>,
        /// The options of ci/matrix, which `-- --help` lists
        #[arg(last = true)]
        options: Vec<OsString>,
    },
    /// GYRE_CPU against the host's CPU backend, for each weight type and each batch of up to 64 rows
    Rows(rows::Args),
}

pub fn run(benchmark: &Benchmark) -> Result<()> {
    match benchmark {
        Benchmark::Matrix { plugin, options } => process::run(
            python()?.args(["-m", "ci.matrix", "--plugin"]).arg(find_plugin(plugin)?).args(options),
        ),
        Benchmark::Rows(args) => rows::run(args),
    }
}

/// Python with this checkout's packages, and with llama.cpp's gguf module, as the released one lacks the newest types.
fn python() -> Result<Command> {
    let mut python = Command::new(tools::install("python")?.join("bin/python"));
    let modules = [repository().into(), tools::install("llama-1.0-source")?.join("gguf-py")];
    python.env("PYTHONPATH", env::join_paths(modules)?);
    Ok(python)
}

fn find_plugin(given: &Option<PathBuf>) -> Result<PathBuf> {
    given_or(given, || Ok(checks::build_release()?.join("libggml_gyre.so")))
}

fn given_or(given: &Option<PathBuf>, default: impl FnOnce() -> Result<PathBuf>) -> Result<PathBuf> {
    match given {
        Some(file) => file.canonicalize().with_context(|| format!("cannot find {}", file.display())),
        None => default(),
    }
}
