//! The decode GEMV on tensor cores, for GGUF and 16-bit weights.

use gyre_ops::linear::Epilogue;

use super::tiling::{ACT_BLOCK, Problem, Tiling, WARP_K, row_stride};
use super::*;
use crate::arch::Caps;
use crate::arch::tuned::GgufKernel;
use crate::ops::args::{ExpertIds, GemvMmaParams, GemvPrologueParams, Glu};
use crate::ops::formats::check_alignment;
use crate::ops::matmul::MatmulCandidate;
use crate::ops::matmul::problem::{MAX_BLOCK_GEMV_ROWS, address, boxed, is_decode, tuned_kernel};
use crate::ops::matmul::streaming::{FRAGMENT_FORMATS, VECTOR_BYTES};

/// The K and the threads of each CTA of `gemv_prologue`.
const PROLOGUE_CTA: (u32, u32) = (4096, 512);
/// FP8 is widened to F16 in registers.
const FLOAT16: &[DType] = &[DType::F16, DType::BF16, DType::F8_E4M3, DType::F8_E5M2];

pub const CANDIDATE: MatmulCandidate = MatmulCandidate {
    requires: |caps| caps.has_mma_sync(),
    kernels: |target| configs(target.caps()).flat_map(Config::kernels).collect(),
    plan: |props, signature| boxed(Decode::of(signature).and_then(|decode| Gemv::plan(props, decode))),
};

#[derive(Clone, Copy)]
struct Config {
    max_m: usize,
    formats: &'static [DType],
}

/// The first that suits is used. Turing has no BF16, and takes several rows in the INT8 GEMM.
fn configs(caps: Caps) -> impl Iterator<Item = Config> {
    let blocks = |max_m| formats::sets(&[]).map(move |formats| Config { max_m, formats });
    let others =
        [(1, FLOAT16), (16, FLOAT16), (MAX_BLOCK_GEMV_ROWS, FRAGMENT_FORMATS), (16, FRAGMENT_FORMATS)];
    blocks(1)
        .chain(others.map(|(max_m, formats)| Config { max_m, formats }))
        .chain(blocks(MAX_BLOCK_GEMV_ROWS))
        .filter(move |config| caps.cp_async || config.max_m == 1 && !config.is_float16())
}

/// Beyond decode, a GEMM with short tiles is faster for each weight but slower to start. With Q8_0 the memory bounds both.
fn beats_gemm(caps: Caps, inputs: &Inputs<'_, TensorDesc>) -> bool {
    const MAX_WEIGHTS: usize = 1 << 25;
    let narrow = inputs.weights.iter().filter(|it| it.dtype().is_block() && it.dtype() != DType::Q8_0);
    let is_small = || narrow.map(TensorDesc::values).sum::<usize>() <= if caps.tma { MAX_WEIGHTS } else { 0 };
    is_decode(caps, inputs) || inputs.expert_ids.is_none() && is_small()
}

impl Config {
    fn is_float16(self) -> bool {
        self.formats == FLOAT16
    }

    fn takes(self, m: usize, weights: &TensorDesc) -> bool {
        let k_multiple = if self.formats == FRAGMENT_FORMATS { WARP_K } else { ACT_BLOCK };
        m <= self.max_m
            && self.formats.contains(&weights.dtype())
            && weights.width().is_multiple_of(k_multiple)
    }

    /// With one row, the GEMV packs the activations itself.
    fn kernels(self) -> Vec<Kernel> {
        let float16 = ("FLOAT16_WEIGHTS", self.is_float16().into());
        let reads_fragments = [FLOAT16, FRAGMENT_FORMATS].contains(&self.formats);
        let blocks = if self.is_float16() { &[] } else { self.formats };
        let gemv = Kernel::new(
            "gemv_mma",
            vec![float16, ("READS_FRAGMENTS", reads_fragments.into()), ("ROWS", count(self.max_m))],
        )
        .taking(blocks);
        (self.max_m > 1)
            .then(|| Kernel::new("gemv_prologue", vec![float16]))
            .into_iter()
            .chain([gemv])
            .collect()
    }
}

/// Whether whole vectors cover each matrix without passing its ends, and its rows suit the kernel's loads.
fn can_stream(weights: &TensorDesc) -> bool {
    let ([k, n, experts, _], dtype) = (weights.shape(), weights.dtype());
    let row_alignment = match dtype {
        _ if !dtype.is_block() => VECTOR_BYTES,
        // Blocks of 32 are read in pairs, as whole words.
        _ if dtype.block_values() == 32 && dtype.block_bytes().is_multiple_of(2) => 4,
        _ => 2,
    };
    k.max(n).max(experts) <= MAX_WIDTH
        && check_alignment("the weights", weights).is_ok()
        && row_stride(weights).is_multiple_of(row_alignment)
        && weights.alignment() >= VECTOR_BYTES
        && weights.span().is_multiple_of(VECTOR_BYTES)
        && (experts == 1 || weights.strides()[2].is_multiple_of(VECTOR_BYTES))
}

struct Gemv {
    layer: Linear,
    /// The prologue, if there is one, and the GEMV.
    kernels: Vec<Kernel>,
    geometry: Geometry,
    is_bfloat: bool,
    has_scaled_terms: bool,
    pdl_inputs: Vec<usize>,
    /// Without the addresses.
    params: GemvMmaParams,
}

impl Gemv {
    fn plan(props: &DeviceProps, Decode { layer, inputs, activation_stride }: Decode<'_>) -> Option<Self> {
        let Inputs { weights, activations, residual, expert_ids, .. } = inputs;
        let (first, has_glu) = (&weights[0], matches!(layer.epilogue, Epilogue::Gated(_)));
        let (m, gemvs) = expert_ids.map_or((activations.rows(), 1), |ids| (1, ids.values()));
        let slots = expert_ids.map_or(1, TensorDesc::width);
        let by_table = || beats_gemm(props.target.caps(), &inputs);
        if !tuned_kernel(props, &inputs).map_or_else(by_table, |it| it == GgufKernel::GemvMma) {
            return None;
        }
        let config =
            configs(props.target.caps()).find(|config| weights.iter().all(|it| config.takes(m, it)))?;
        // Gate and up share an MMA tile, and 16-bit weights share activations of their type.
        let agrees = |other: &TensorDesc| {
            (!has_glu || other.has_layout_of(first))
                && (!config.is_float16() || other.dtype() == first.dtype())
        };
        if !weights.iter().all(|it| can_stream(it) && agrees(it)) {
            return None;
        }
        let problem = Problem { weights: if has_glu { &weights[..1] } else { weights }, has_glu, m, gemvs };
        let Tiling { params, ctas, threads, shared_bytes } = problem.tile(props)?;
        let (glu, clamp) = Glu::clamped(layer)?;
        // A layer with experts has no residual before its ids.
        let ids_index = layer
            .experts
            .then(|| weights.len() + 1 + usize::from(layer.norm.is_some()) + inputs.biases.len());
        Some(Self {
            layer,
            kernels: config.kernels(),
            geometry: Geometry {
                grid: [ctas, slots, gemvs / slots].map(count),
                block: threads,
                shared_bytes: count(shared_bytes),
            },
            is_bfloat: first.dtype() == DType::BF16,
            has_scaled_terms: config.formats == FRAGMENT_FORMATS,
            pdl_inputs: (0..weights.len()).chain(ids_index).collect(),
            params: GemvMmaParams {
                expert_ids: expert_ids
                    .map_or(Some(Zeroable::zeroed()), |ids| ExpertIds::of(ids, activations).ok())?,
                activation_stride,
                residual_stride: residual.map_or(0, |residual| residual.strides()[1] as u64),
                experts: count(first.shape()[2]),
                epsilon: layer.norm.unwrap_or(0.0),
                glu,
                clamp,
                ..params
            },
        })
    }

    /// Starts packing the activations of `params` into `scratch`, and points `params` at them.
    fn launch_prologue(
        &self,
        stream: &mut dyn Dispatch,
        params: &mut GemvMmaParams,
        scratch: u64,
    ) -> Result<(), Error> {
        let prologue = GemvPrologueParams {
            activations: std::mem::replace(&mut params.activations, scratch),
            row_stride: params.activation_stride,
            norm_weights: std::mem::take(&mut params.norm_weights),
            act_blocks: scratch,
            k: params.act_blocks * count(ACT_BLOCK),
            is_bfloat: self.is_bfloat.into(),
            has_scaled_terms: self.has_scaled_terms.into(),
            epsilon: params.epsilon,
            act_pitch: params.act_pitch,
            k_tile_shift: params.k_tile_act_blocks.ilog2(),
        };
        let grid = [prologue.k.div_ceil(PROLOGUE_CTA.0), params.rows, 1];
        stream.launch(&self.kernels[0], Geometry { grid, block: PROLOGUE_CTA.1, shared_bytes: 0 }, &prologue)
    }
}

impl Launcher for Gemv {
    fn kernels(&self) -> Vec<Kernel> {
        self.kernels.clone()
    }

    fn scratch_bytes(&self) -> usize {
        let GemvMmaParams { rows, k_tiles, act_pitch, .. } = self.params;
        if rows == 1 { 0 } else { k_tiles as usize * (rows * act_pitch) as usize }
    }

    fn pdl_inputs(&self) -> &[usize] {
        &self.pdl_inputs
    }

    fn streamed_input(&self) -> Option<usize> {
        (!self.layer.experts).then_some(0)
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let Inputs { weights, activations, norm_weights, biases, residual, expert_ids, .. } =
            self.layer.inputs(at.inputs)?;
        let mut params = GemvMmaParams {
            expert_ids: ExpertIds { ids: address(expert_ids), ..self.params.expert_ids },
            results: at.outputs[0],
            activations: *activations,
            norm_weights: address(norm_weights),
            residual: address(residual),
            is_hazard_free: at.neighbours.is_hazard_free.into(),
            next_weights: self.params.next_weights.at(at.neighbours),
            ..self.params
        };
        for (index, (matrix, &data)) in params.matrices.iter_mut().zip(weights).enumerate() {
            (matrix.data, matrix.biases[0]) = ([data; 2], address(biases.get(index)));
        }
        if let Epilogue::Gated(_) = self.layer.epilogue {
            (params.matrices[0].data[1], params.matrices[0].biases[1]) = (weights[1], address(biases.get(1)));
        }
        if self.kernels.len() > 1 {
            self.launch_prologue(stream, &mut params, at.scratch)?;
        }
        stream.launch(&self.kernels[self.kernels.len() - 1], self.geometry, &params)
    }
}
