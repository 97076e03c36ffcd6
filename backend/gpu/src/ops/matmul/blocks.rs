//! Quantized weights, in GGUF's blocks or as grouped W4A8, times activations that are quantized to 8 bits.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::w4a8::Inputs;
use gyre_ops::{DType, Refusal, Signature, TensorDesc, W4a8};

use super::layout::{Layout, MoeTopK, Product};
use super::schedule::{Engine, Height, Schedule};
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::formats::{ANY_BLOCK, BLOCK_FORMATS, BlockFormat, FlatRows, W4A8};
use crate::ops::{Addresses, Launcher, Scratch, after, blocks, count, is_fully_aligned};

/// Inputs that share a scale and a sum of quants, in scratch.
const RUN: usize = 32;
const RUN_TERM_BYTES: usize = 8;
const QUANTIZE_THREADS: u32 = 256;

fn choose_engine(height: Height, format: BlockFormat) -> Engine {
    // One row of W4A8 streams faster with half the loads in each lane, and more blocks at once.
    let halving = u32::from(format == W4A8 && height == Height::OneRow);
    height.engine(format.runs_in_flight >> halving)
}

/// `group` inputs share their scales.
fn product_kernel(engine: Engine, format: BlockFormat, group: usize) -> Kernel {
    match engine {
        Engine::Matvec { rows, columns, loads } => Kernel::new(
            "gemv_dp4a",
            vec![("FORMAT", format.number), ("ROWS", rows), ("COLUMNS", columns), ("RUNS", loads)],
        ),
        Engine::Tiled { rows } => Kernel::new(
            "gemm_dp4a",
            vec![
                ("FORMAT", if format == W4A8 { format.number } else { ANY_BLOCK }),
                ("TILE_ROWS", rows),
                ("FOLD_RUNS", if group == RUN { 1 } else { 2 }),
            ],
        ),
    }
}

fn quantize_kernel() -> Kernel {
    Kernel::new("dp4a_prologue", Vec::new())
}

pub(super) fn catalog() -> Vec<Kernel> {
    let mut kernels = vec![quantize_kernel()];
    let groupings = W4a8::GROUPS.into_iter().map(|group| (W4A8, group));
    for (format, group) in groupings.chain(BLOCK_FORMATS.map(|(_, format)| (format, RUN))) {
        for height in Height::ALL {
            let kernel = product_kernel(choose_engine(height, format), format, group);
            if !kernels.contains(&kernel) {
                kernels.push(kernel);
            }
        }
    }
    kernels
}

fn scratch_row_bytes(activations: &TensorDesc) -> usize {
    activations.width() / RUN * (RUN + RUN_TERM_BYTES)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct QuantizeParams {
    rows: FlatRows,
    dense: u64,
    quants: u64,
    terms: u64,
    count: u32,
    group: u32,
    width: u32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    product: Product,
    quants: u64,
    terms: u64,
    scales: u64,
    zero_points: u64,
    bias: u64,
    group_shift: u32,
    has_half_scales: u32,
    block_format: u32,
    runs: u32,
}

/// A planned layer.
pub struct Layer {
    w4a8: Option<W4a8>,
    layout: Layout,
    schedule: Schedule,
    /// The product's kernel.
    pub kernel: Kernel,
    activations: FlatRows,
    has_dense_activations: bool,
    /// The sizes, with offsets in place of the addresses that lie in scratch.
    params: Params,
    scratch: Scratch,
}

impl Layer {
    pub(super) fn gguf(signature: &Signature) -> Result<Self, Refusal> {
        let (weights, activations) = (&signature.inputs()[0], &signature.inputs()[1]);
        let layout = Layout::of(signature.inputs(), scratch_row_bytes(activations))?;
        Self::new(layout, BlockFormat::of("the weights", weights)?, None, activations, None)
    }

    /// The planner chooses the engine unless one is given.
    pub fn w4a8(signature: &Signature, layer: W4a8, engine: Option<Engine>) -> Result<Self, Refusal> {
        let Inputs { codes: quants, activations, scales, .. } = layer.inputs(signature.inputs())?;
        let slots = signature.output().rows() / activations.rows();
        let routing = layer.experts.then(|| MoeTopK::new(slots, 4 * slots, 1)).transpose()?;
        let layout = Layout::new(&quants, &activations, routing, scratch_row_bytes(&activations))?;
        let mut planned =
            Self::new(layout, W4A8.checked("the codes", &quants)?, Some(layer), &activations, engine)?;
        planned.params.has_half_scales = (scales.dtype() == DType::F16).into();
        Ok(planned)
    }

    fn new(
        layout: Layout,
        format: BlockFormat,
        w4a8: Option<W4a8>,
        activations: &TensorDesc,
        engine: Option<Engine>,
    ) -> Result<Self, Refusal> {
        let engine = engine.unwrap_or_else(|| choose_engine(Height::of(&layout), format));
        let (runs, group) = (activations.width() / RUN, w4a8.map_or(RUN, |layer| layer.group));
        let mut scratch = Scratch::default();
        let params = Params {
            quants: scratch.reserve(layout.pass_inputs() * runs * RUN),
            terms: scratch.reserve(layout.pass_inputs() * runs * RUN_TERM_BYTES),
            group_shift: (group / RUN).ilog2(),
            block_format: format.number,
            runs: count(runs),
            ..Params::zeroed()
        };
        Ok(Self {
            w4a8,
            schedule: Schedule::new(engine, &layout, &mut scratch),
            layout,
            kernel: product_kernel(engine, format, group),
            activations: FlatRows::of("the activations", activations)?,
            has_dense_activations: activations.dtype() == DType::F32
                && activations.is_contiguous()
                && is_fully_aligned(activations),
            params,
            scratch,
        })
    }
}

impl Launcher for Layer {
    fn kernels(&self) -> Vec<Kernel> {
        [quantize_kernel()].into_iter().chain(self.schedule.kernel()).chain([self.kernel.clone()]).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let (quants, terms) = (at.scratch + self.params.quants, at.scratch + self.params.terms);
        let mut params = Params { quants, terms, ..self.params };
        let (weights, activations, ids) = match self.w4a8 {
            Some(layer) => {
                let Inputs { codes: quants, activations, scales, zero_points, bias, expert_ids } =
                    layer.inputs(at.inputs)?;
                params = Params {
                    scales,
                    zero_points: zero_points.unwrap_or(0),
                    bias: bias.unwrap_or(0),
                    ..params
                };
                (quants, activations, expert_ids)
            }
            None => (at.inputs[0], at.inputs[1], at.inputs.get(2).copied()),
        };
        let depth = params.runs as usize * RUN;
        self.layout.passes(weights, ids, at.outputs[0]).try_for_each(|pass| {
            let words = pass.inputs.len() * depth / 4;
            let quantize = QuantizeParams {
                rows: self.activations.at(activations, pass.inputs.start),
                dense: if self.has_dense_activations {
                    after(activations, 4 * pass.inputs.start * depth)
                } else {
                    0
                },
                quants,
                terms,
                count: count(words),
                group: count(RUN / 4) << params.group_shift,
                width: count(depth / 4),
                unused: 0,
            };
            let geometry = blocks(words.div_ceil(QUANTIZE_THREADS as usize), QUANTIZE_THREADS);
            stream.launch(&quantize_kernel(), geometry, &quantize)?;
            let (geometry, product) = self.schedule.start(stream, &pass, at.scratch)?;
            stream.launch(&self.kernel, geometry, &Params { product, ..params })
        })
    }
}
