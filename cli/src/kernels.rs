//! `gyre kernels`: compiling the GPU kernels ahead of time.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use gyre_gpu::GpuOptions;
use gyre_gpu::arch::Target;
use gyre_gpu::jit::Kernel;
use gyre_gpu::jit::bundle;
use gyre_gpu::jit::compiler::Compiler;
use gyre_gpu::jit::sources::Sources;
use gyre_gpu::ops::catalog;
use gyre_gpu::vendor::search::Search;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Compile a bundle, on which a card runs with no compiler. This needs NVRTC or hiprtc, and no GPU
    Build {
        /// The architecture, such as sm_90a or gfx1030, or several with commas between
        #[arg(long, required = true, value_delimiter = ',')]
        arch: Vec<Target>,
        /// The folder to write to, which may hold the bundles of other architectures
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// Sources of generated kernels to compile too, for `cargo xtask kernel-diff`
        #[arg(long, hide = true, num_args = 0..)]
        generated: Vec<PathBuf>,
        /// Only the kernels whose names contain one of these, for the same
        #[arg(long, hide = true, num_args = 1..)]
        only: Vec<String>,
    },
}

pub fn run(args: &Args, options: &GpuOptions) -> Result<()> {
    let Action::Build { arch, out, generated, only } = &args.action;
    let read = |file| fs::read_to_string(file).map(|text| Kernel::generated("pointwise", text));
    let generated = generated.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    let find = |target: &Target| {
        let search = Search::new(target.vendor(), options.library_dir.as_deref());
        Compiler::find(&target.clone().capped(options.isa_cap), &search).map_err(|error| {
            anyhow!("{error}; install one that knows the target, or name its folder in GYRE_GPU_LIBRARIES")
        })
    };
    // A missing compiler is reported before any time is spent on the others.
    for compiler in arch.iter().map(find).collect::<Result<Vec<_>, _>>()? {
        let target = compiler.target();
        let mut kernels = [catalog(target), generated.clone()].concat();
        kernels.retain(|kernel| only.is_empty() || only.iter().any(|part| kernel.name().contains(part)));
        let files = bundle::build(&compiler, Sources::embedded(), &kernels, out)?;
        println!(
            "{target}: {} kernels in {}, compiled by {}",
            files.len(),
            out.display(),
            compiler.describe()
        );
    }
    Ok(())
}
