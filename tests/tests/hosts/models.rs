//! Seeded models, and the program that runs them and compares their logits.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use gyre_tests::sim::Simulator;
use gyre_tests::tools;
use tempfile::TempDir;

use crate::support::{Printed, compile_host, run, with_plugin};

/// The prompt runs as one batch, and the tokens after it one by one.
pub const PHASES: [&str; 2] = ["prompt", "single"];

/// A folder of models, which lasts as long as this value.
pub struct Models {
    folder: TempDir,
    host: PathBuf,
    program: PathBuf,
}

impl Models {
    /// Writes each of `names`, which are `MODEL.TYPE` as `tests/hosts/synthetic.py` describes.
    pub fn write(names: &[impl AsRef<str>]) -> Option<Self> {
        let host = tools::find("llama-1.0")?.join("bin");
        let models =
            Self { folder: tempfile::tempdir().unwrap(), program: logits_program(&host)?.into(), host };
        if !names.is_empty() {
            gyre_tests::models::write(names.iter().map(|name| models.file(name.as_ref())))?;
        }
        Some(models)
    }

    /// The same models in one of conda-forge's builds of llama.cpp.
    pub fn in_host(self, tool: &str) -> Option<Self> {
        let prefix = tools::find(tool)?;
        let header = fs::read_to_string(prefix.join("include/llama.h")).unwrap();
        let mut arguments = vec!["logits.cpp", "-lllama"];
        for (field, flag) in [("n_rs_seq", "-DWITHOUT_SNAPSHOTS"), ("moe_cache_size", "-DWITHOUT_MOE_CACHE")]
        {
            arguments.extend((!header.contains(field)).then_some(flag));
        }
        let (name, headers) = (format!("logits-{tool}"), [prefix.join("include")]);
        let program = compile_host(&name, "tests/hosts", &arguments, &headers, &prefix.join("lib"));
        Some(Self { program, host: prefix.join("bin"), ..self })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder().join(format!("{name}.gguf"))
    }

    /// `tests/hosts/logits.cpp` on a model, with gyre loaded. `options` are separated by spaces.
    pub fn logits(&self, name: &str, options: &str) -> Command {
        let mut command = with_plugin(&self.program);
        // ggml seeks its CPU backend in the current folder.
        command.current_dir(&self.host).arg("--model").arg(self.file(name)).args(options.split_whitespace());
        command
    }

    /// Makes the logits of a run on the host's own CPU backend the reference.
    pub fn record(&self, logits: &mut Command) {
        run(on_the_host(logits).arg("--write").arg(self.folder().join("reference")));
    }

    /// Runs against the reference.
    pub fn compare(&self, logits: &mut Command) -> Report {
        Report(run(logits.arg("--against").arg(self.folder().join("reference"))))
    }
}

/// Runs without gyre.
pub fn on_the_host(logits: &mut Command) -> &mut Command {
    logits.env_remove("GGML_BACKEND_PATH")
}

/// A device that the host picks unasked: a card, or the CPU on a machine without one.
pub enum Subject {
    Cpu,
    Gpu(Simulator),
    RealGpu,
}

impl Subject {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Cpu => "GYRE_CPU",
            Self::Gpu(_) | Self::RealGpu => "GYRE0",
        }
    }

    pub fn runs<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        match self {
            Self::Cpu => command,
            Self::Gpu(machine) => command.envs(machine.environment()),
            Self::RealGpu => command.env_remove("GYRE_GPU_LIBRARIES"),
        }
    }
}

/// What the logits program said.
pub struct Report(pub Printed);

impl Report {
    pub fn facts<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.stdout.lines().filter_map(move |line| line.strip_prefix(start)?.strip_prefix(' '))
    }

    /// A phase's `kl` or `nmse`.
    pub fn figure(&self, phase: &str, name: &str) -> f64 {
        self.facts(&format!("{phase} {name}")).next().unwrap().parse().unwrap()
    }

    /// How many nodes of an op, or how many `splits`, a backend ran. The scheduler cuts names at ten letters.
    pub fn count(&self, phase: &str, backend: &str, op: &str) -> usize {
        self.facts(&format!("{phase} {backend} {op}")).next().map_or(0, |count| count.parse().unwrap())
    }

    /// Checks that `device` ran every node in one piece, but for the token embedding. That is two nodes, one
    /// for each form that a batch may take.
    #[track_caller]
    pub fn assert_whole_on(&self, device: &str) {
        for phase in PHASES {
            let left: Vec<_> = self.facts(&format!("{phase} CPU")).map(str::to_owned).collect();
            let is_whole = left.is_empty() || left == ["GET_ROWS 2", "splits 1"];
            assert!(is_whole && self.count(phase, device, "splits") == 1, "{}", self.0.stdout);
        }
    }
}

fn logits_program(host: &Path) -> Option<&'static Path> {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let source = tools::find("llama-1.0-source")?;
    let headers = [source.join("include"), source.join("ggml/include")];
    // The batch functions that every supported llama.cpp has are deprecated in this one.
    let arguments = ["logits.cpp", "-O1", "-Wno-deprecated-declarations", "-lllama"];
    Some(PROGRAM.get_or_init(|| compile_host("logits", "tests/hosts", &arguments, &headers, host)))
}
