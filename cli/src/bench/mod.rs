//! `gyre bench`: our kernels beside the vendor's libraries and the roofline, on random data, in one run.

mod attention;
mod card;
mod cpu;
mod formats;
mod gguf;
mod gpu;
mod layers;
mod peaks;
mod replay;
pub mod summary;
mod table;

use std::ffi::OsStr;
use std::iter;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use clap::error::{ContextKind, ContextValue};
use clap::{Arg, Command, ValueEnum};
use fastrand::Rng;
use gyre::{
    Buffer, CpuOptions, DType, Device, DeviceKind, GpuOptions, Group, Int8Preference, Isa, Op, Settings,
    Signature, TensorDesc,
};
use gyre_conformance::timing::{Timer, copies, load_copies, median_times, timer};
use gyre_conformance::{
    AttentionLayer, Experts, FusedLayer, Linear, Loaded, Problem, W4a8Layer, Z_IMAGE_SHAPES, label, random,
};
use gyre_gpu::{Gpu, VendorGemm};

use self::card::{Bench, replayer};
use self::table::{Table, streaming_cells, streaming_table};
use crate::{devices, progress};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Suite {
    /// Matmuls with the commonest types of GGUF weights, in decode and in prefill
    Gguf,
    /// The ConvRot linear layer, from F32 to F32, beside the peak rates from registers
    Linear,
    /// One row through weights that no cache holds (GPU)
    Decode,
    /// Decode: the fused matmuls of a language model's layer, for 1 to 16 tokens (GPU)
    Blocks,
    /// Prefill: the same for 64 and 512 tokens (GPU)
    Prompts,
    /// Rotate-and-quantize, over ever wider rows (GPU)
    Quantize,
    /// Linear layers with four-bit ConvRot weights beside INT8, and with FP8 weights beside BF16 (GPU)
    Formats,
    /// Grouped W4A8
    W4a8,
    /// Attention for images, prefill and long KV caches (GPU)
    Attention,
}

/// As clap's own parser of a [`Suite`], but it knows what was meant by a file.
#[derive(Clone)]
struct SuiteParser;

impl TypedValueParser for SuiteParser {
    type Value = Suite;

    fn parse_ref(&self, command: &Command, arg: Option<&Arg>, value: &OsStr) -> Result<Suite, clap::Error> {
        EnumValueParser::new().parse_ref(command, arg, value).map_err(|mut error| {
            if Path::new(value).is_file() {
                let tip = format!("to time the shapes in a file, use '--replay {}'", value.display());
                error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
            }
            error
        })
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(Suite::value_variants().iter().filter_map(Suite::to_possible_value)))
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// What to time [default: everything]
    #[arg(value_parser = SuiteParser)]
    suites: Vec<Suite>,
    /// A shape (activation rows, inputs, outputs) to time in place of the usual ones; may be repeated
    #[arg(long = "shape", value_name = "MxKxN", value_parser = parse_shape)]
    shapes: Vec<[usize; 3]>,
    /// Time only the attention layers whose names hold this text
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    layer: String,
    /// Time the shapes of a GYRE_PROFILE file, or of a log with hipblaslt-bench lines, in place of the suites
    #[arg(long, value_name = "FILE", conflicts_with_all = ["suites", "shapes"])]
    replay: Option<PathBuf>,
    /// How many shapes to replay: those that took longest, or in a log came most often
    #[arg(long, value_name = "COUNT", default_value_t = 50, requires = "replay")]
    top: usize,
    /// How many times each kernel is timed, in alternation. Each figure is the median
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

/// No tensor of a benchmark may have more values than this, since each is made in host memory first.
const MAX_VALUES: usize = 1 << 31;

fn parse_shape(text: &str) -> Result<[usize; 3]> {
    let sizes: Option<Vec<usize>> =
        text.split(['x', 'X']).map(|size| size.trim().parse().ok().filter(|&size| size > 0)).collect();
    let shape @ [m, k, n] = sizes
        .and_then(|sizes| sizes.try_into().ok())
        .ok_or_else(|| anyhow::anyhow!("a shape is three positive numbers, such as 512x4096x14336"))?;
    let fits = |(a, b): (usize, usize)| a.saturating_mul(b) <= MAX_VALUES;
    ensure!([(m, k), (k, n), (m, n)].into_iter().all(fits), "a tensor would have more than 2^31 values");
    Ok(shape)
}

impl Args {
    fn wants(&self, suite: Suite) -> bool {
        self.suites.is_empty() || self.suites.contains(&suite)
    }

    /// A suite that is asked for by name must be able to take every shape, or it would be passed over in silence.
    fn check_shapes(&self) -> Result<()> {
        for (suite, &shape @ [_, k, _]) in
            self.suites.iter().flat_map(|it| iter::repeat(it).zip(&self.shapes))
        {
            let shape = label(shape);
            match suite {
                Suite::Gguf | Suite::Linear | Suite::Decode => {}
                Suite::Quantize => {
                    ensure!(rotation(k) > 0, "{shape}: a rotation needs a multiple of 4 inputs")
                }
                Suite::Formats => {
                    ensure!(k.is_multiple_of(16), "{shape}: four-bit weights need a multiple of 16 inputs");
                }
                Suite::W4a8 => {
                    ensure!(w4a8_groups(k).next().is_some(), "{shape}: W4A8 needs a multiple of 32 inputs");
                }
                Suite::Blocks | Suite::Prompts | Suite::Attention => {
                    bail!(
                        "the blocks, prompts and attention suites have layers of their own, and take no --shape"
                    )
                }
            }
        }
        Ok(())
    }

    /// The shapes to time `suite` at; none if it was not asked for.
    fn shapes(&self, suite: Suite, usual: &[[usize; 3]]) -> Vec<[usize; 3]> {
        if !self.wants(suite) {
            return Vec::new();
        }
        if self.shapes.is_empty() { usual.to_vec() } else { self.shapes.clone() }
    }
}

/// The largest rotation that divides `k`, or 0 for none.
fn rotation(k: usize) -> usize {
    gyre::Group::largest_dividing(k).map_or(0, gyre::Group::size)
}

fn operations([m, k, n]: [usize; 3]) -> f64 {
    2.0 * m as f64 * k as f64 * n as f64
}

/// The W4A8 groups that divide `k`.
fn w4a8_groups(k: usize) -> impl Iterator<Item = usize> {
    gyre::W4a8::GROUPS.into_iter().filter(move |&group| k.is_multiple_of(group))
}

pub fn run(args: &Args, settings: &Settings) -> Result<()> {
    args.check_shapes()?;
    let device = devices::find(settings)?.remove(0);
    devices::describe(&*device);
    if let Some(file) = &args.replay {
        return replay::run(file, &*device, args.top, args.rounds.into());
    }
    let is_gpu = device.info().kind == DeviceKind::Gpu;
    let for_gpus =
        [Suite::Decode, Suite::Blocks, Suite::Prompts, Suite::Quantize, Suite::Formats, Suite::Attention];
    ensure!(
        is_gpu || !args.suites.iter().any(|suite| for_gpus.contains(suite)),
        "the decode, blocks, prompts, quantize, formats and attention suites need a GPU"
    );
    gguf::run(args, &*device)?;
    if is_gpu { gpu::run(args, settings, &device.info().name) } else { cpu::run(args, &settings.cpu) }
}
