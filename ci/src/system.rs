//! What the machine must supply, because no pinned package can.

use std::process::Command;

use anyhow::{Result, ensure};

/// Something that the user installs.
pub struct Requirement {
    what: &'static str,
    remedy: &'static str,
    present: fn() -> bool,
}

pub const PYTHON: Requirement = Requirement {
    what: "Python 3.11 or later, with venv",
    remedy: "apt-get install python3 python3-venv",
    present: || succeeds("python3", &["-c", "import ensurepip, sys; assert sys.version_info >= (3, 11)"]),
};

pub const COMPILER: Requirement = Requirement {
    what: "a C and C++ compiler",
    remedy: "apt-get install g++",
    present: || succeeds("cc", &["--version"]) && succeeds("c++", &["--version"]),
};

pub const MICROMAMBA: Requirement = Requirement {
    what: "micromamba, to fetch conda-forge packages",
    remedy: "put the one-file program from the mamba project on PATH",
    present: || succeeds("micromamba", &["--version"]),
};

const FOR_CHECKS: [Requirement; 5] = [
    Requirement {
        what: "rustfmt and clippy",
        remedy: "rustup component add rustfmt clippy",
        present: || succeeds("cargo", &["fmt", "--version"]) && succeeds("cargo", &["clippy", "--version"]),
    },
    Requirement {
        what: "libclang, to read the hosts' and vendors' headers",
        remedy: "apt-get install libclang-dev",
        present: || clang_sys::load_manually().is_ok(),
    },
    Requirement {
        what: "qemu-x86_64, to run on an SSE2-only processor",
        remedy: "apt-get install qemu-user",
        present: || succeeds("qemu-x86_64", &["--version"]),
    },
    Requirement {
        what: "pkg-config, to build the C callers",
        remedy: "apt-get install pkg-config",
        present: || succeeds("pkg-config", &["--version"]),
    },
    Requirement {
        what: "valgrind, to check the C callers' memory",
        remedy: "apt-get install valgrind",
        present: || succeeds("valgrind", &["--version"]),
    },
];

/// For the slow tests only.
pub const FOR_AARCH64: [Requirement; 2] = [
    Requirement {
        what: "a linker and a C library for aarch64",
        remedy: "apt-get install gcc-aarch64-linux-gnu libc6-dev-arm64-cross",
        present: || succeeds("aarch64-linux-gnu-gcc", &["-E", "-include", "stdio.h", "-xc", "/dev/null"]),
    },
    Requirement {
        what: "qemu-aarch64, to run on an Arm processor",
        remedy: "apt-get install qemu-user",
        present: || succeeds("qemu-aarch64", &["--version"]),
    },
];

/// Names everything that `cargo xtask test` needs and the machine lacks.
pub fn require_all() -> Result<()> {
    require([PYTHON, COMPILER, MICROMAMBA].iter().chain(&FOR_CHECKS))
}

/// Names each of `requirements` that the machine lacks.
pub fn require<'a>(requirements: impl IntoIterator<Item = &'a Requirement>) -> Result<()> {
    let absent: Vec<_> = requirements
        .into_iter()
        .filter(|requirement| !(requirement.present)())
        .map(|requirement| format!("  {}: {}", requirement.what, requirement.remedy))
        .collect();
    ensure!(absent.is_empty(), "this machine lacks (package names are Debian's):\n{}", absent.join("\n"));
    Ok(())
}

fn succeeds(program: &str, arguments: &[&str]) -> bool {
    Command::new(program).args(arguments).output().is_ok_and(|output| output.status.success())
}
