//! `gyre compare`: one model on gyre and on another backend of the user's llama.cpp, the peer.
//!
//! Each side runs in processes of its own, so it has the whole device, and a crash costs only its own results.

mod distribution;
mod logits;
mod model;
mod process;
mod report;
mod sides;
mod speed;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use gyre::Settings;

use self::model::Model;
use self::process::Findings;
pub use self::report::variables;
use self::sides::{Llama, Side};
use crate::{devices, plugin};

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, or any file of a split model
    #[arg(value_name = "MODEL")]
    model: PathBuf,
    /// The llama.cpp to use: its folder, or any of its programs. By default, the one whose llama-bench is on PATH
    #[arg(long, value_name = "PATH")]
    host: Option<PathBuf>,
    /// A backend to compare with that the host does not find by itself, such as libggml-cuda.so
    #[arg(long, value_name = "FILE")]
    peer: Option<PathBuf>,
    /// The host's devices to compare with, such as Vulkan0, or none for its CPU backend
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    peer_device: Vec<String>,
    /// Measure only the speed
    #[arg(long)]
    no_logits: bool,
    /// More options for llama-bench, such as -p 2048 -d 0,32768 -ctk q8_0
    #[arg(last = true)]
    options: Vec<OsString>,
}

pub fn run(args: &Args, settings: &Settings) -> Result<()> {
    speed::check(&args.options)?;
    let model = Model::open(&args.model)?;
    let llama = Llama::find(args.host.as_deref())?;
    let devices = devices::best(settings)?;
    let names: Vec<_> = devices.iter().map(|device| device.info().name.clone()).collect();
    let gyre = Side::gyre(&llama, plugin::find()?, &names)?;
    let peer = Side::peer(&llama, args.peer.as_deref(), &args.peer_device, &gyre)?;
    if peer.is_cpu() && !gyre.is_cpu() && args.peer_device.is_empty() {
        log::warn!(
            "the host has no GPU backend, so this compares with its CPU backend; --peer loads another"
        );
    }

    let options =
        speed::with_defaults(&args.options, model.metadata.context(), peer.is_cpu() || gyre.is_cpu());
    let mut findings = Findings::default();
    let theirs = speed::measure(&llama.bench, &peer, &model, &options, &mut findings)?;
    let ours = speed::measure(&llama.bench, &gyre, &model, &options, &mut findings)?;
    let differences = match (&llama.perplexity, theirs.first().and(ours.first())) {
        _ if args.no_logits => Ok(Vec::new()),
        _ if !model.metadata.has_tokenizer => Err("the model has no tokenizer".into()),
        (None, _) => Err("the host has no llama-perplexity".into()),
        (_, None) => Err("the model did not run on both backends".into()),
        (Some(perplexity), Some(timed)) => {
            logits::compare(perplexity, [&peer, &gyre], &model, timed, &mut findings)
                .map_err(|error| format!("{error:#}"))
        }
    };

    report::setup(&model, &peer, &devices, &options, theirs.first().or(ours.first()));
    report::speeds([&peer, &gyre], [&theirs, &ours]);
    match &differences {
        Ok(differences) => report::logits(&peer, differences),
        Err(reason) => {
            println!();
            println!("The logits were not compared: {reason}.");
        }
    }
    report::findings(&findings, !ours.is_empty());
    let hint = if theirs.is_empty() || ours.is_empty() { "; llama-bench says more with `-- -v`" } else { "" };
    ensure!(findings.failures.is_empty(), "the comparison is incomplete{hint}");
    Ok(())
}
