//! Where tests find the pinned tools, and what happens when one is missing.
//!
//! A test whose tool is missing says that it was skipped, and returns:
//!
//! ```no_run
//! let Some(cuda) = gyre_tests::tools::find("cuda-12.9") else { return };
//! ```
//!
//! `cargo xtask test` installs every tool and sets `GYRE_TEST_STRICT`, which turns that skip into a failure.

use std::env;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The root of this checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the tests crate is inside the workspace")
}

/// The folder of a tool that `cargo xtask tools` installs.
pub fn find(name: &str) -> Option<PathBuf> {
    let root = env::var_os("GYRE_TEST_TOOLS")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache/gyre-test-tools")));
    let found = root.map(|root| root.join(name)).filter(|folder| folder.is_dir());
    if found.is_none() {
        missing(&format!("{name} is not installed; run `cargo xtask tools {name}`"));
    }
    found
}

/// The folder with the release build of `package`, which is made here unless `cargo xtask test` has made it.
pub fn release(package: &str) -> PathBuf {
    env::var_os("GYRE_TEST_RELEASE").map(PathBuf::from).unwrap_or_else(|| {
        let mut build = Command::new(env!("CARGO"));
        build.args(["build", "--quiet", "--release", "-p", package]).current_dir(repository());
        assert!(build.status().is_ok_and(|status| status.success()), "{build:?} failed");
        let program = env::current_exe().expect("the test program has a path");
        program.ancestors().nth(2).expect("tests run from target/PROFILE/deps").with_file_name("release")
    })
}

/// A program on `PATH`, which the system's `package` provides.
pub fn program(name: &str, package: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|folder| folder.join(name)).find(|file| file.is_file());
    if found.is_none() {
        missing(&format!("{name} is not on PATH; install the {package} package"));
    }
    found
}

/// Reports something absent that any machine can install: a skip, or a failure in a strict run.
pub fn missing(reason: &str) {
    assert!(env::var_os("GYRE_TEST_STRICT").is_none(), "{reason}");
    skip(reason);
}

/// Reports that this test cannot run on this hardware. Even a strict run allows that.
pub fn skip(reason: &str) {
    let thread = std::thread::current();
    // The test harness hides what `eprintln!` prints in a passing test, but not a direct write.
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", thread.name().unwrap_or("a test"));
}
