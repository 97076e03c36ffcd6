//! `gyre convert`: a checkpoint to portable INT8 or four-bit ConvRot.

use std::path::PathBuf;

use anyhow::{Context, Result};
use gyre::Group;
use gyre_checkpoint::{Checkpoint, Entry, Format, Options, Plan, Progress, Rotation};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use crate::{inspect, verdict};

#[derive(clap::Args)]
pub struct Args {
    /// A safetensors or GGUF file; or for shards, their folder, their index or any one of them
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The safetensors file to write
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// What layers become: int8; w4a8, about half the size; or w4a4, a little smaller and less accurate. The older
    /// stable-diffusion.cpp loads only int8
    #[arg(long, default_value = "int8")]
    format: Format,
    /// Quantize the layers whose names hold this, even sensitive ones. It may hold *, ? and [0-9], and be repeated
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Write the layers whose names hold this as INT8, whatever --format says. It wins over --include
    #[arg(long, value_name = "PATTERN")]
    int8: Vec<String>,
    /// Leave the layers whose names hold this in plain floating point. It wins over --include and --int8
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// The largest rotation group to use: 256, 64, 16 or 4
    #[arg(long, value_parser = group, default_value = "256")]
    group: Group,
    /// How INT8 layers with no descriptor are rotated: `unrotated`, or their group
    #[arg(long, value_name = "ROTATION")]
    assume: Option<Rotation>,
    /// Keep the tensor names of diffusers or llama.cpp, though hosts may not load them
    #[arg(long)]
    keep_names: bool,
    /// Replace OUT if it exists
    #[arg(long, short)]
    force: bool,
    /// Check OUT, say what would become of each layer, and write nothing
    #[arg(long)]
    dry_run: bool,
}

fn group(text: &str) -> Result<Group> {
    let group = Group::new(text.parse()?).ok().filter(|&group| group != Group::ONE);
    group.context("the rotation group must be 4, 16, 64 or 256")
}

pub fn run(args: &Args) -> Result<()> {
    let checkpoint = Checkpoint::open(&args.input)?;
    let options = Options {
        format: args.format,
        int8: args.int8.clone(),
        include: args.include.clone(),
        exclude: args.exclude.clone(),
        largest_group: Some(args.group),
        assumed: args.assume,
        keep_names: args.keep_names,
    };
    let plan = Plan::new(&checkpoint, &options)?;
    let width = plan.entries().iter().filter_map(Entry::layer).map(str::len).max().unwrap_or(0);
    let mut report =
        Report { bar: ProgressBar::hidden(), width: width.min(inspect::WIDEST_NAME), errors: Vec::new() };
    if args.dry_run {
        plan.check(&args.output, args.force)?;
        plan.entries().iter().for_each(|entry| report.finished(entry, None));
        print_choices(&plan, args.format);
        println!("{} would take {}", args.output.display(), HumanBytes(plan.bytes()));
        return Ok(());
    }
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left")?;
    report.bar = ProgressBar::new(plan.bytes()).with_style(style);
    let written = plan.write(&args.output, args.force, &mut report);
    report.bar.finish_and_clear();
    written?;

    if let Some((worst, layer)) = report.errors.iter().max_by(|a, b| a.0.total_cmp(&b.0)) {
        let count = report.errors.len();
        let mean = report.errors.iter().map(|(error, _)| error).sum::<f64>() / count as f64;
        println!(
            "Layers quantized: {count}; mean error {}, largest {} in {layer}",
            percent(mean),
            percent(*worst)
        );
    }
    print_choices(&plan, args.format);
    let (from, to) = (inspect::size(&checkpoint), HumanBytes(plan.bytes()));
    println!("Wrote {}: {to}, from {from}", args.output.display());
    let output = Checkpoint::open_file(&args.output)?;
    verdict::print(&output, &output.layers(None).collect::<Result<Vec<_>, _>>()?);
    Ok(())
}

/// What the lines of single layers do not make plain.
fn print_choices(plan: &Plan<'_>, format: Format) {
    if format != Format::Int8 {
        let count = |format| plan.entries().iter().filter(|entry| entry.format() == Some(format)).count();
        println!("Layers in {format}: {}; in INT8: {}", count(format), count(Format::Int8));
    }
    if let Some(names) = plan.renamed() {
        println!("The original names replace {names}, so that hosts load it; --keep-names keeps them.");
    }
}

fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

/// A line for each layer, above a bar that only a terminal shows.
struct Report {
    bar: ProgressBar,
    width: usize,
    errors: Vec<(f64, String)>,
}

impl Progress for Report {
    fn advanced(&mut self, bytes: u64) {
        self.bar.inc(bytes);
    }

    fn finished(&mut self, entry: &Entry<'_>, error: Option<f64>) {
        let Some(layer) = entry.layer() else { return };
        let (width, shape) = (self.width, format!("{:?}", entry.tensor.shape));
        let loss = error.map(|error| format!(", error {}", percent(error))).unwrap_or_default();
        self.bar.suspend(|| println!("{layer:<width$}  {shape:<15} {entry}{loss}"));
        self.errors.extend(error.map(|error| (error, layer.to_owned())));
    }
}
