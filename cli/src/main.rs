//! The gyre command.
#![forbid(unsafe_code)]

mod bench;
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
mod run;
mod test_ops;
mod tiers;
mod verdict;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use gyre::Settings;

/// Fast, exact inference of quantized models. GYRE_DEVICES chooses the devices, and GYRE_LOG how much is said
#[derive(Parser)]
#[command(name = "gyre", version)]
enum Command {
    /// Start a ggml host, such as llama-server or sd-cli, on gyre's best device
    Run(run::Args),
    /// Check the cards, their libraries and a host, and name the cure for what is missing
    Doctor(doctor::Args),
    /// Write a safetensors checkpoint as the INT8 ConvRot that ComfyUI and stable-diffusion.cpp load
    Convert(convert::Args),
    /// Say what a checkpoint holds, and whether stable-diffusion.cpp will read it rightly
    Inspect(inspect::Args),
    /// List the devices, best first
    Devices,
    /// Run a feed-forward block of Z-Image on the best device, check it and time it
    Demo(demo::Args),
    /// Time the best device's routes beside the vendor's library and the hardware's limits
    Bench(bench::Args),
    /// Check each device against the reference, and print a report
    TestOps(test_ops::Args),
    /// Compile GPU kernels ahead of time
    Kernels(kernels::Args),
}

fn run(command: &Command) -> Result<()> {
    let (settings, mistakes) = Settings::from_env_or_default();
    logger::install(settings.log);
    if let Some(mistake) = mistakes.first().filter(|_| !matches!(command, Command::Doctor(_))) {
        return Err(mistake.clone().into());
    }
    match command {
        Command::Run(args) => run::run(args, &settings),
        Command::Doctor(args) => doctor::run(args, &settings, &mistakes),
        Command::Convert(args) => convert::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Devices => devices::run(&settings),
        Command::Demo(args) => demo::run(args, &settings),
        Command::Bench(args) => bench::run(args, &settings),
        Command::TestOps(args) => test_ops::run(args, &settings),
        Command::Kernels(args) => kernels::run(args, &settings.gpu),
    }
}

fn main() -> ExitCode {
    // A reader that stops early, such as `head`, is no reason to panic.
    sigpipe::reset();
    match run(&Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gyre: {error:#}");
            ExitCode::FAILURE
        }
    }
}
