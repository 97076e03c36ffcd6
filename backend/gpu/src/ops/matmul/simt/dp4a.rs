//! Quantized weights, in GGUF's blocks or as grouped W4A8, times INT8 activations on DP4A.

use gyre_ops::W4a8;
use gyre_ops::w4a8::Inputs;

use super::*;
use crate::ops::args::{Dp4aParams, Dp4aPrologueParams, ExpertIds};
use crate::ops::formats::check_alignment;
use crate::ops::matmul::MatmulCandidate;
use crate::ops::matmul::problem::{Layout, boxed};
use crate::ops::moe::sort;

/// Activations that share a scale and a sum of quants, in scratch.
const SUB_BLOCK: usize = 32;
const TERM_BYTES: usize = 8;
const PROLOGUE: Kernel = Kernel::new("dp4a_prologue", Vec::new());
const PROLOGUE_THREADS: u32 = 256;

pub(in crate::ops::matmul) const CANDIDATE: MatmulCandidate = MatmulCandidate {
    requires: |_| true,
    kernels: catalog,
    plan: |_, signature| boxed(Dp4aMatmul::gguf(signature)?),
};

/// For GGUF's `format`, or else for W4A8.
fn tilings(format: Option<DType>) -> [Tiling; 4] {
    use DType::{IQ4_NL, IQ4_XS, MXFP4, Q2_K, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q8_0};
    // How many sub-blocks a lane has the registers to load at once. Two suit any format.
    let mut tilings = Tiling::all(match format {
        None | Some(Q4_0 | Q4_1) => 8,
        Some(Q8_0 | Q5_0 | Q5_1 | Q2_K | Q4_K | IQ4_NL | IQ4_XS | MXFP4) => 4,
        Some(_) => 2,
    });
    if format.is_none() {
        // One row of W4A8 is faster with half the loads in each lane, and more CTAs at once.
        tilings[0] = Tiling::all(4)[0];
    }
    tilings
}

/// `group` values of K share their scales. The GEMV is compiled for each format.
fn kernel(tiling: Tiling, format: Option<DType>, group: usize) -> Kernel {
    let set =
        |own| formats::sets(own).find(|set| format.is_some_and(|it| set.contains(&it))).unwrap_or_default();
    match tiling {
        Tiling::Gemv { m, n, loads } => {
            Kernel::new("gemv_dp4a", vec![("ROWS", m), ("COLUMNS", n), ("SUB_BLOCKS_IN_FLIGHT", loads)])
                .taking(set(DType::BLOCKS))
        }
        Tiling::Gemm { m } => {
            let folded = ("FOLDED_SUB_BLOCKS", if group == SUB_BLOCK { 1 } else { 2 });
            Kernel::new("gemm_dp4a", vec![("TILE_M", m), folded]).taking(set(&[]))
        }
    }
}

fn catalog(_: &Target) -> Vec<Kernel> {
    let gguf = DType::BLOCKS.iter().map(|&dtype| (Some(dtype), SUB_BLOCK));
    let formats = W4a8::GROUPS.into_iter().map(|group| (None, group)).chain(gguf);
    let matmuls = formats.flat_map(|(format, group)| {
        tilings(format).into_iter().map(move |tiling| kernel(tiling, format, group))
    });
    matmuls.chain([PROLOGUE, sort::kernel()]).collect()
}

fn scratch_row_bytes(activations: &TensorDesc) -> usize {
    activations.width() / SUB_BLOCK * (SUB_BLOCK + TERM_BYTES)
}

/// A planned layer.
pub struct Dp4aMatmul {
    w4a8: Option<W4a8>,
    layout: Layout,
    schedule: Schedule,
    /// The matmul's kernel.
    pub kernel: Kernel,
    activations: FlatRows,
    has_dense_activations: bool,
    /// The sizes, with offsets in place of the addresses that lie in scratch.
    params: Dp4aParams,
    scratch: Scratch,
}

impl Dp4aMatmul {
    fn gguf(signature: &Signature) -> Result<Option<Self>, Refusal> {
        let (weights, activations) = (&signature.inputs()[0], &signature.inputs()[1]);
        if matches!(signature.op(), Op::Linear(_)) || !weights.dtype().is_block() {
            return Ok(None);
        }
        let layout = Layout::of(signature.inputs(), scratch_row_bytes(activations))?;
        check_alignment("the weights", weights)?;
        Self::new(layout, Some(weights.dtype()), None, activations, None).map(Some)
    }

    /// The planner chooses the tiling unless one is given.
    pub fn w4a8(signature: &Signature, layer: W4a8, tiling: Option<Tiling>) -> Result<Self, Refusal> {
        let Inputs { codes: quants, activations, scales, .. } = layer.inputs(signature.inputs())?;
        let slots = signature.output().rows() / activations.rows();
        let expert_ids = layer.experts.then(|| ExpertIds::new(slots, 4 * slots, 1)).transpose()?;
        let layout = Layout::new(&quants, &activations, expert_ids, scratch_row_bytes(&activations))?;
        if !has_aligned_rows(&quants, 16) {
            return Err(Refusal::Layout { operand: "the codes", required: "aligned to 16 bytes" });
        }
        let mut planned = Self::new(layout, None, Some(layer), &activations, tiling)?;
        planned.params.has_f16_scales = (scales.dtype() == DType::F16).into();
        Ok(planned)
    }

    fn new(
        layout: Layout,
        format: Option<DType>,
        w4a8: Option<W4a8>,
        activations: &TensorDesc,
        tiling: Option<Tiling>,
    ) -> Result<Self, Refusal> {
        let tiling = tiling.unwrap_or(tilings(format)[Tiling::choice(&layout)]);
        let (sub_blocks, group) =
            (activations.width() / SUB_BLOCK, w4a8.map_or(SUB_BLOCK, |layer| layer.group));
        let mut scratch = Scratch::default();
        let params = Dp4aParams {
            quants: scratch.reserve(layout.pass_inputs() * sub_blocks * SUB_BLOCK),
            terms: scratch.reserve(layout.pass_inputs() * sub_blocks * TERM_BYTES),
            group_shift: (group / SUB_BLOCK).ilog2(),
            format: format.map_or(0, DType::id),
            sub_blocks: count(sub_blocks),
            ..Dp4aParams::zeroed()
        };
        Ok(Self {
            w4a8,
            schedule: Schedule::new(tiling, &layout, &mut scratch),
            layout,
            kernel: kernel(tiling, format, group),
            activations: FlatRows::of("the activations", activations)?,
            has_dense_activations: activations.dtype() == DType::F32
                && activations.is_contiguous()
                && is_fully_aligned(activations),
            params,
            scratch,
        })
    }
}

impl Launcher for Dp4aMatmul {
    fn kernels(&self) -> Vec<Kernel> {
        [PROLOGUE].into_iter().chain(self.schedule.kernel()).chain([self.kernel.clone()]).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let (quants, terms) = (at.scratch + self.params.quants, at.scratch + self.params.terms);
        let mut params = Dp4aParams { quants, terms, ..self.params };
        let (weights, activations, ids) = match self.w4a8 {
            Some(layer) => {
                let Inputs { codes: quants, activations, scales, zero_points, bias, expert_ids } =
                    layer.inputs(at.inputs)?;
                params = Dp4aParams {
                    scales,
                    zero_points: zero_points.unwrap_or(0),
                    bias: bias.unwrap_or(0),
                    ..params
                };
                (quants, activations, expert_ids)
            }
            None => (at.inputs[0], at.inputs[1], at.inputs.get(2).copied()),
        };
        let k = params.sub_blocks as usize * SUB_BLOCK;
        self.layout.passes(weights, ids, at.outputs[0]).try_for_each(|pass| {
            let words = pass.inputs.len() * k / 4;
            let prologue = Dp4aPrologueParams {
                rows: self.activations.at(activations, pass.inputs.start),
                dense: if self.has_dense_activations {
                    after(activations, 4 * pass.inputs.start * k)
                } else {
                    0
                },
                quants,
                terms,
                count: count(words),
                group: count(SUB_BLOCK / 4) << params.group_shift,
                width: count(k / 4),
                ..Zeroable::zeroed()
            };
            let geometry = blocks(words.div_ceil(PROLOGUE_THREADS as usize), PROLOGUE_THREADS);
            stream.launch(&PROLOGUE, geometry, &prologue)?;
            let (geometry, matmul) = self.schedule.start(stream, &pass, at.scratch)?;
            stream.launch(&self.kernel, geometry, &Dp4aParams { matmul, ..params })
        })
    }
}
