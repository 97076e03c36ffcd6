//! The lints and tests that a change must pass.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::process::{run, stage};
use crate::{os, repository, system, tools};

/// Everything that CI runs.
pub fn everything() -> Result<()> {
    system::require_all()?;
    lint()?;
    tools::install_all()?;
    let release = build_release()?;
    stage("tests", || {
        run(cargo("test --workspace --locked --no-fail-fast")
            .env("GYRE_TEST_STRICT", "1")
            .env("GYRE_TEST_RELEASE", release))
    })
}

/// Builds what users get, and returns its folder.
pub fn build_release() -> Result<PathBuf> {
    stage("release build", || run(&mut cargo("build --release --locked")))?;
    let target = env::var_os("CARGO_TARGET_DIR").map_or_else(|| "target".into(), PathBuf::from);
    Ok(repository().join(target).join("release"))
}

/// Formatting and static checks of the Rust and Python source.
pub fn lint() -> Result<()> {
    stage("rustfmt", || run(&mut cargo("fmt --all --check")))?;
    stage("clippy", || run(&mut cargo("clippy --workspace --all-targets --locked -- --deny warnings")))?;

    let programs = os::python_programs(&tools::install("python")?);
    stage("ruff and mypy", || {
        run(&mut in_repository(programs.join("ruff"), "check"))?;
        run(&mut in_repository(programs.join("ruff"), "format --check"))?;
        run(&mut in_repository(programs.join("mypy"), "."))
    })
}

fn cargo(arguments: &str) -> Command {
    in_repository(env::var_os("CARGO").map_or_else(|| "cargo".into(), PathBuf::from), arguments)
}

fn in_repository(program: PathBuf, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split(' ')).current_dir(repository());
    command
}
