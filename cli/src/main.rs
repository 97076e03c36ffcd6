//! The gyre command.
#![forbid(unsafe_code)]

// Its `println!` must come before the modules that use it.
#[macro_use]
mod output;

mod bench;
mod compare;
mod completions;
mod convert;
mod demo;
mod devices;
mod doctor;
mod flash_attention;
mod host;
mod inspect;
mod kernels;
mod logger;
mod os;
mod plugin;
mod progress;
mod report;
mod run;
mod test_ops;
mod tiers;
mod tune;
mod uninstall;
mod verdict;

use std::env;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use gyre::{Settings, visible};
use rayon::ThreadPoolBuilder;

/// Fast, exact inference of quantized models. GYRE_DEVICES chooses the devices, and GYRE_LOG how much is said
#[derive(Parser)]
#[command(name = "gyre", version, long_version = env!("GYRE_LONG_VERSION"))]
enum Command {
    /// Start a ggml host, such as llama-server or sd-cli, on gyre's best device
    Run(run::Args),
    /// Check the cards, their libraries and a host, and name the fix for what is missing
    Doctor(doctor::Args),
    /// Run a GGUF model on gyre and on llama.cpp's own backend, and report their speeds and how their logits differ
    Compare(compare::Args),
    /// Write a safetensors or GGUF checkpoint as the INT8 or four-bit ConvRot that ComfyUI and stable-diffusion.cpp load
    Convert(convert::Args),
    /// Say whether a GGUF model runs whole on this machine, or stable-diffusion.cpp will read a checkpoint rightly
    Inspect(inspect::Args),
    /// List the devices, best first
    Devices(devices::Args),
    /// Run a feed-forward block of Z-Image on the best device, check it and time it
    Demo(demo::Args),
    /// Time the best device's kernels beside the vendor's library and the hardware's limits
    Bench(bench::Args),
    /// Time the candidate kernels on the best GPU, and keep the fastest for later runs
    Tune(tune::Args),
    /// Check each device against the reference, and print a report
    TestOps(test_ops::Args),
    /// Write a report on the best GPU to send with an issue: its libraries, its conformance and its speed
    Report(report::Args),
    /// Compile GPU kernels ahead of time
    Kernels(kernels::Args),
    /// Print a script with which a shell completes this command
    Completions(completions::Args),
    /// Remove the files that installing gyre wrote
    Uninstall(uninstall::Args),
}

fn run(command: &Command) -> Result<()> {
    let (settings, mistakes) = Settings::from_env_or_default();
    logger::install(settings.log);
    let bears_mistakes =
        matches!(command, Command::Doctor(_) | Command::Completions(_) | Command::Uninstall(_));
    if let Some(mistake) = mistakes.first().filter(|_| !bears_mistakes) {
        return Err(mistake.clone().into());
    }
    if matches!(command, Command::Bench(_) | Command::TestOps(_)) {
        output::end_with_report();
    }
    let pool = || ThreadPoolBuilder::new().num_threads(settings.cpu.thread_count()).build();
    match command {
        Command::Run(args) => run::run(args, &settings),
        Command::Doctor(args) => doctor::run(args, &settings, &mistakes),
        Command::Compare(args) => compare::run(args, &settings),
        Command::Convert(args) => pool()?.install(|| convert::run(args)),
        Command::Inspect(args) => pool()?.install(|| inspect::run(args, &settings)),
        Command::Devices(args) => devices::run(args, &settings),
        Command::Demo(args) => demo::run(args, &settings),
        Command::Bench(args) => bench::run(args, &settings),
        Command::Tune(args) => tune::run(args, &settings),
        Command::TestOps(args) => test_ops::run(args, &settings),
        Command::Report(args) => report::run(args, &settings),
        Command::Kernels(args) => kernels::run(args, &settings.gpu),
        Command::Completions(args) => {
            completions::run(args, Command::command());
            Ok(())
        }
        Command::Uninstall(args) => uninstall::run(args),
    }
}

/// Prints help or the version. A wrong command line ends the process.
fn explain(outcome: clap::Error) {
    if outcome.use_stderr() {
        // clap quotes arguments as they are, and a wildcard may have brought in any file's name.
        let shown = env::args_os().map(|argument| visible(&argument.to_string_lossy()));
        Command::try_parse_from(shown).err().unwrap_or(outcome).exit();
    }
    output::note(outcome.print());
}

fn main() -> ExitCode {
    let outcome = Command::try_parse().map_err(explain).map_or(Ok(()), |command| run(&command));
    progress::end();
    let outcomes = [outcome, gyre::profile::finish().map_err(Into::into), output::finish()];
    let mut status = ExitCode::SUCCESS;
    for error in outcomes.into_iter().filter_map(Result::err) {
        output::complain(format_args!("{error:#}"));
        status = ExitCode::FAILURE;
    }
    status
}
