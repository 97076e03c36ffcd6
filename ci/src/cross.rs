//! Checks that keep the portable crates portable: they compile for Windows and Arm, and give right results on Arm.
//!
//! These use a pinned toolchain, since a target's standard library must come from the compiler's own release.

use std::process::Command;

use anyhow::Result;

use crate::process::{run, stage};
use crate::system::{self, FOR_AARCH64};
use crate::{repository, target_folder, tools};

const PORTABLE_CRATES: &str = "-p gyre-ops -p gyre-graph -p gyre-conformance -p gyre-cpu";
const WINDOWS: &str = "--target x86_64-pc-windows-msvc";
/// conda-forge has no standard library of this release for aarch64, so it is built from source.
const AARCH64: &str = "--target aarch64-unknown-linux-gnu -Zbuild-std";
/// A Cortex-A72 has no extension beyond baseline NEON. The folder is where Debian puts aarch64's C library.
const QEMU: &str = "qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu";

/// Type-checks the portable crates for both targets, which needs no linker.
pub fn check() -> Result<()> {
    stage("check for Windows", || run(&mut cargo(&format!("check {WINDOWS} {PORTABLE_CRATES}"))?))?;
    stage("check for aarch64", || run(&mut cargo(&format!("check {AARCH64} {PORTABLE_CRATES}"))?))
}

/// Compiles the portable crates for Windows, and runs the small conformance cases on an emulated Arm CPU.
pub fn build_and_test() -> Result<()> {
    system::require(&FOR_AARCH64)?;
    stage("build for Windows", || run(&mut cargo(&format!("build {WINDOWS} {PORTABLE_CRATES}"))?))?;
    stage("conformance cases on aarch64", || {
        run(cargo(&format!("run {AARCH64} -p gyre-cli -- test-ops --size small"))?
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", QEMU)
            .env("GYRE_DEVICES", "GYRE_CPU"))
    })
}

fn cargo(arguments: &str) -> Result<Command> {
    let programs = tools::install("rust-cross")?.join("bin");
    let mut command = Command::new(programs.join("cargo"));
    command.arg("--locked").args(arguments.split(' ')).current_dir(repository());
    command.env("RUSTC", programs.join("rustc")).env("CARGO_TARGET_DIR", target_folder().join("cross"));
    // `-Zbuild-std` is unstable. `cargo xtask` leaves the usual toolchain's libraries on the search path.
    command.env("RUSTC_BOOTSTRAP", "1").env_remove("LD_LIBRARY_PATH");
    Ok(command)
}
