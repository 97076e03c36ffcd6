//! `gyre inspect`: what a checkpoint holds, and what stable-diffusion.cpp makes of it. A GGUF file goes to [`model`].

mod model;
mod needs;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use gyre::Settings;
use gyre_checkpoint::{Checkpoint, Layer, Rotation, gguf};
use indicatif::HumanBytes;

use crate::{output, verdict};

/// A longer name pushes its own line out, and not the whole table.
pub const WIDEST_NAME: usize = 72;
/// A fault in one layer is mostly in all of them.
const MAX_FAULTS: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF or safetensors file; or for safetensors shards, their folder, their index or any one of them
    file: PathBuf,
    /// How INT8 layers with no descriptor are rotated: `unrotated`, or their group
    #[arg(long, value_name = "ROTATION")]
    assume: Option<Rotation>,
    /// List every tensor
    #[arg(long, short)]
    verbose: bool,
}

pub fn run(args: &Args, settings: &Settings) -> Result<()> {
    if gguf::is_meant(&args.file) {
        ensure!(args.assume.is_none(), "--assume is for safetensors, and this is a GGUF file");
        return model::run(&args.file, args.verbose, settings);
    }
    let checkpoint = Checkpoint::open(&args.file)?;
    let (mut layers, mut faults) = (Vec::new(), Vec::new());
    for layer in checkpoint.layers(args.assume) {
        match layer {
            Ok(layer) => layers.push(layer),
            Err(fault) => faults.push(fault),
        }
    }
    let shards = Some(checkpoint.files().len()).filter(|&files| files > 1);
    let shards = shards.map(|files| format!(" in {files} shards")).unwrap_or_default();
    println!(
        "{}: {} tensors, {}{shards}",
        args.file.display(),
        checkpoint.tensors().count(),
        size(&checkpoint)
    );
    for (dtype, tensors) in grouped(checkpoint.tensors(), |tensor| tensor.dtype.to_string()) {
        let bytes = HumanBytes(tensors.iter().map(|tensor| tensor.bytes() as u64).sum());
        println!("  {:>6} of {dtype}, {bytes}", tensors.len());
    }
    if args.verbose {
        list(&checkpoint, &layers);
    }
    println!("Quantized layers: {}", layers.len());
    for (format, layers) in grouped(layers.iter(), ToString::to_string) {
        println!("  {:>6} of {format}, such as {}", layers.len(), layers[0].name);
    }
    faults.extend(checkpoint.check_values(&layers));
    if !faults.is_empty() {
        println!("stable-diffusion.cpp will NOT read it rightly: some layers are unsound.");
        faults.iter().take(MAX_FAULTS).for_each(|fault| output::complain(format_args!("{fault}")));
        bail!("unsound layers: {}", faults.len());
    }
    verdict::print(&checkpoint, &layers);
    Ok(())
}

pub fn size(checkpoint: &Checkpoint) -> HumanBytes {
    HumanBytes(checkpoint.tensors().map(|tensor| tensor.bytes() as u64).sum())
}

fn grouped<T, K: Ord>(items: impl Iterator<Item = T>, key: impl Fn(&T) -> K) -> BTreeMap<K, Vec<T>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    items.for_each(|item| groups.entry(key(&item)).or_default().push(item));
    groups
}

fn list(checkpoint: &Checkpoint, layers: &[Layer<'_>]) {
    let formats: BTreeMap<_, _> =
        layers.iter().map(|it| (format!("{}.weight", it.name), format!("  {it}"))).collect();
    let width = checkpoint.tensors().map(|tensor| tensor.name.len()).max().unwrap_or(0).min(WIDEST_NAME);
    println!("Tensors:");
    for tensor in checkpoint.tensors() {
        let format = formats.get(&tensor.name).map_or("", String::as_str);
        println!("  {:<width$}  {} {:?}{format}", tensor.name, tensor.dtype, tensor.shape);
    }
}
