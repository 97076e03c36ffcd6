//! The lints and tests that a change must pass.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::process::{beside, capture, run, stage};
use crate::{cross, os, repository, system, target_folder, tools};

/// Part of the names of the tests that put the catalog through the vendors' compilers. They take the longest.
const CATALOG_TESTS: &str = "kernels_use_their_instructions";
/// Part of the names of the tests that are ignored because they fail without a GPU.
const REAL_CARD_TESTS: &str = "on_a_real_card";

/// Everything that CI runs. Downloads, one large crate and the last test of a program each leave cores idle, so
/// every phase has other work beside it.
pub fn usual() -> Result<()> {
    system::require_all()?;
    let build = || {
        lint()?;
        stage("test build", || run(&mut cargo("test --workspace --locked --no-run")))?;
        build_release()
    };
    let release = beside(|| tools::install_all().and_then(|()| cross::check()), build)?;

    let catalogs = || {
        let mut command = os::on_idle_cores(&test(&release, &format!("--test vendors -- {CATALOG_TESTS}")));
        let report = stage("tests of the catalogs", || capture(&mut command))?;
        eprint!("{report}");
        Ok(())
    };
    beside(catalogs, || stage("tests", || run(&mut test(&release, &format!("-- --skip {CATALOG_TESTS}")))))
}

/// What takes too long for CI: the ignored tests, and the cross-compiled builds.
pub fn slow() -> Result<()> {
    system::require_all()?;
    system::require(&system::FOR_AARCH64)?;
    let release = beside(tools::install_all, build_release)?;
    let mut tests = test(&release, &format!("--tests -- --ignored --skip {REAL_CARD_TESTS}"));
    beside(cross::build_and_test, || stage("slow tests", || run(&mut tests)))
}

/// The workspace's tests against the build in `release`, with a missing tool as a failure.
fn test(release: &Path, arguments: &str) -> Command {
    let mut command = cargo(&format!("test --workspace --locked --no-fail-fast {arguments}"));
    command.env("GYRE_TEST_STRICT", "1").env("GYRE_TEST_RELEASE", release);
    command
}

/// Builds what users get, and returns its folder.
pub fn build_release() -> Result<PathBuf> {
    stage("release build", || run(&mut cargo("build --release --locked")))?;
    Ok(target_folder().join("release"))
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
