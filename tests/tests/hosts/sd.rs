//! The stand-in for stable-diffusion.cpp in `tests/hosts/sd`, whose `main.cpp` gives its usage.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use gyre_gpu::GpuOptions;
use gyre_tests::sim::Simulator;
use gyre_tests::tools;

use crate::models::Subject;
use crate::support::{Printed, compile_host, run, with_plugin};

/// How often the commands `bits` and `compare` build and run their graph.
pub const STEPS: usize = 3;

/// The machine's own card, or else a simulated one.
pub fn card() -> Subject {
    if gyre_gpu::discover(&GpuOptions::default()).is_empty() {
        Subject::Gpu(Simulator::new("sm_86"))
    } else {
        Subject::RealGpu
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Generation {
    /// With the INT8 ops inside ggml.
    Older,
    /// With operator extensions.
    Newer,
}

impl Generation {
    /// The folder of its ggml's libraries.
    pub fn ggml(self) -> Option<PathBuf> {
        Some(tools::find(["ggml-convrot", "ggml-extensions"][self as usize])?.join("bin"))
    }

    fn program(self, ggml: &Path) -> &'static Path {
        static PROGRAMS: [OnceLock<PathBuf>; 2] = [const { OnceLock::new() }; 2];
        let (name, own): (_, &[_]) = match self {
            Self::Older => ("sd-older", &["older.cpp"]),
            Self::Newer => ("sd-newer", &["newer.cpp", "newer_graphs.cpp", "ops.cpp"]),
        };
        // A test hides a function of ggml's that the program names, so it must be bound lazily.
        let arguments = [&["-O1", "-Wl,-z,lazy", "main.cpp", "model.cpp", "graphs.cpp"], own].concat();
        PROGRAMS[self as usize]
            .get_or_init(|| compile_host(name, "tests/hosts/sd", &arguments, &[ggml.join("include")], ggml))
    }

    /// The program with the plugin, which offers `subject`.
    pub fn on(self, subject: &Subject) -> Option<Command> {
        let ggml = self.ggml()?;
        let mut command = with_plugin(self.program(&ggml));
        // ggml seeks its CPU backend in the current folder.
        subject.runs(&mut command).current_dir(ggml);
        Some(command)
    }

    /// Runs `command` on `subject`. `words` are its other arguments, separated by spaces.
    pub fn run(self, subject: &Subject, command: &str, words: &str) -> Option<Printed> {
        let mut program = self.on(subject)?;
        Some(run(program
            .env("GYRE_LOG", "debug")
            .args([command, subject.name()])
            .args(words.split_whitespace())))
    }

    /// Runs a graph, all of whose results must be within `most_nmse` of the float model's.
    pub fn compare(self, subject: &Subject, graph: &str, most_nmse: f64) -> Option<Printed> {
        let printed = self.run(subject, "compare", graph)?;
        let errors: Vec<f64> = facts(&printed, "nmse ").iter().map(|error| error.parse().unwrap()).collect();
        println!("{graph} on {} in the {self:?} host: {errors:?}", subject.name());
        assert!(!errors.is_empty() && errors.iter().all(|&error| error <= most_nmse), "{}", printed.stdout);
        Some(printed)
    }
}

/// What follows `label` in each line of the program's own that starts with it.
pub fn facts<'a>(printed: &'a Printed, label: &str) -> Vec<&'a str> {
    printed.stdout.lines().filter_map(|line| line.strip_prefix(label)).collect()
}

#[track_caller]
pub fn assert_nothing_is_left_to_the_host(printed: &Printed) {
    let left: Vec<_> = printed
        .log()
        .into_iter()
        .filter(|line| line.contains("the host's CPU") || line.contains("to the host"))
        .collect();
    assert!(left.is_empty() && !printed.stdout.contains("refused"), "{left:#?}\n{}", printed.stdout);
}

/// Checks that a user would see one line from gyre, which holds `part`.
#[track_caller]
pub fn assert_one_warning(printed: &Printed, part: &str) {
    let mut lines = printed.log();
    lines.retain(|line| !line.starts_with("[info]") && !line.starts_with("[debug]"));
    assert!(matches!(lines[..], [line] if line.starts_with("[warn]") && line.contains(part)), "{lines:#?}");
}
