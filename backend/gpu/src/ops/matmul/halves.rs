//! Fused layers of F16 or BF16 weights and many rows: one narrowing, the vendor's products, and one epilogue.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::linear::{Epilogue, Inputs};
use gyre_ops::{DType, Linear, Refusal, Signature, TensorDesc};

use super::floats;
use super::gate::Glu;
use super::vendor::{NarrowParams, narrow_kernel};
use crate::arch::Target;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::formats::{FlatRows, float_number};
use crate::ops::{ACTIVATION_BYTES, Addresses, Launcher, MAX_PASS_ROWS, Scratch, after, blocks, count};
use crate::runtime::stream::Geometry;

const THREADS: u32 = 256;
const BLOCK_COLUMNS: usize = 8 * THREADS as usize;

pub(super) fn join_kernel() -> Kernel {
    Kernel::new("blas_epilogue", Vec::new())
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Part {
    products: u64,
    bias: u64,
    results: u64,
    columns: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct JoinParams {
    parts: [Part; Linear::MAX_MATRICES],
    factors: u64,
    residual: u64,
    residual_stride: u64,
    gate: Glu,
    is_gated: u32,
    row_blocks: u32,
}

pub(super) struct Layer {
    layer: Linear,
    rows: usize,
    products: Vec<floats::Layer>,
    /// With offsets in place of the addresses in scratch.
    narrowing: NarrowParams,
    /// The sizes alone.
    epilogue: JoinParams,
    /// Where in scratch the last product goes, if the output is not free for it.
    spare: Option<u64>,
    scratch: Scratch,
}

impl Layer {
    /// Returns None unless the BLAS suits each product, and all the rows fit in scratch at once.
    pub fn plan(target: &Target, signature: &Signature, layer: Linear) -> Result<Option<Self>, Refusal> {
        let Inputs { weights, activations, residual, .. } = layer.inputs(signature.inputs())?;
        let (dtype, depth, rows) = (weights[0].dtype(), activations.width(), activations.rows());
        let suits = !layer.experts
            && matches!(dtype, DType::F16 | DType::BF16)
            && weights.iter().all(|other| other.dtype() == dtype && !other.is_empty());
        let Some(gate) = Glu::of(layer.epilogue).filter(|_| suits) else { return Ok(None) };
        let narrowed = TensorDesc::contiguous(dtype, &[depth, rows])?;
        let plan_product = |&weights: &TensorDesc| floats::Layer::plan(target, &[weights, narrowed]);
        let products = weights.iter().map(plan_product).collect::<Result<Vec<_>, _>>()?;
        let is_gated = matches!(layer.epilogue, Epilogue::Gated(_));
        let spare_bytes = (is_gated || residual.is_some()).then(|| signature.output().span());
        if !products.iter().all(floats::Layer::needs_only_blas)
            || rows > MAX_PASS_ROWS
            || narrowed.span() + spare_bytes.unwrap_or(0) > ACTIVATION_BYTES
        {
            return Ok(None);
        }

        let mut scratch = Scratch::default();
        let narrowing = NarrowParams {
            rows: FlatRows::of("the activations", activations)?,
            narrowed: scratch.reserve(narrowed.span()),
            factors: scratch.reserve(4 * rows),
            format: float_number("the weights", dtype)?,
            quads: count(depth / 4),
            epsilon: layer.norm.unwrap_or(0.0),
            ..NarrowParams::zeroed()
        };
        let mut epilogue = JoinParams {
            residual_stride: residual.map_or(0, |residual| residual.strides()[1] as u64 / 4),
            gate,
            is_gated: is_gated.into(),
            ..JoinParams::zeroed()
        };
        for (part, weights) in epilogue.parts.iter_mut().zip(weights) {
            part.columns = weights.rows() as u64;
            epilogue.row_blocks = epilogue.row_blocks.max(count(weights.rows().div_ceil(BLOCK_COLUMNS)));
        }
        let spare = spare_bytes.map(|bytes| scratch.reserve(bytes));
        Ok(Some(Self { layer, rows, products, narrowing, epilogue, spare, scratch }))
    }
}

impl Launcher for Layer {
    fn route(&self) -> String {
        format!("{} + {} + {}", narrow_kernel().name(), self.products[0].route(), join_kernel().name())
    }

    fn kernels(&self) -> Vec<Kernel> {
        vec![narrow_kernel(), join_kernel()]
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let inputs = self.layer.inputs(at.inputs)?;
        let (narrowed, factors) = (at.scratch + self.narrowing.narrowed, at.scratch + self.narrowing.factors);
        let narrowing = NarrowParams {
            rows: self.narrowing.rows.at(*inputs.activations, 0),
            narrowed,
            factors,
            norm_weights: inputs.norm_weights.copied().unwrap_or(0),
            ..self.narrowing
        };
        stream.launch(&narrow_kernel(), blocks(self.rows, THREADS), &narrowing)?;

        let mut epilogue =
            JoinParams { factors, residual: inputs.residual.copied().unwrap_or(0), ..self.epilogue };
        let mut results = at.outputs[0];
        for (index, (product, part)) in self.products.iter().zip(&mut epilogue.parts).enumerate() {
            let spare = self.spare.filter(|_| index + 1 == self.products.len());
            let output = spare.map_or(results, |spare| at.scratch + spare);
            product.launch(
                stream,
                &Addresses {
                    inputs: &[inputs.weights[index], narrowed],
                    outputs: &[output],
                    scratch: 0,
                    ..*at
                },
            )?;
            let bias = inputs.biases.get(index).copied().unwrap_or(0);
            *part = Part { products: output, bias, results, ..*part };
            results = after(results, 4 * self.rows * part.columns as usize);
        }
        let outputs = if self.spare.is_some() { 1 } else { self.products.len() };
        let grid = [count(self.rows * epilogue.row_blocks as usize), count(outputs), 1];
        stream.launch(&join_kernel(), Geometry { grid, block: THREADS, shared_bytes: 0 }, &epilogue)
    }
}
