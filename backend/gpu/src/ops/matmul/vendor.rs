//! Large floating-point products in the vendor's BLAS, which wants the activations in the type of the weights.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::{DType, Refusal, TensorDesc};

use super::halves::join_kernel;
use super::layout::{Layout, Pass};
use crate::arch::Target;
use crate::blas::{Element, Gemm, Shape};
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::formats::{FlatRows, float_number, has_aligned_rows};
use crate::ops::{Scratch, after, blocks, count, is_fully_aligned};

const THREADS: u32 = 256;
/// With fewer rows, reading the weights is the whole cost, and our kernel needs no pass over the activations.
const FEWEST_ROWS: usize = 9;
/// Multiply-adds that repay a call. A batch takes a call for each matrix, where our kernel takes them all at once.
const LEAST_WORK: usize = 1 << 20;
const LEAST_BATCHED_WORK: usize = 1 << 26;
/// A pass's results may be this many times its scratch, and still be under the libraries' 2 GiB.
const RESULTS_PER_SCRATCH: usize = 16;

pub(super) fn narrow_kernel() -> Kernel {
    Kernel::new("blas_prologue", Vec::new())
}

fn rescale_kernel() -> Kernel {
    Kernel::new("blas_rescale", Vec::new())
}

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    target
        .caps()
        .blas
        .first()
        .copied()
        .map_or_else(Vec::new, |_| vec![narrow_kernel(), rescale_kernel(), join_kernel()])
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct NarrowParams {
    pub rows: FlatRows,
    pub narrowed: u64,
    pub factors: u64,
    pub norm_weights: u64,
    pub format: u32,
    pub quads: u32,
    pub epsilon: f32,
    pub unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RescaleParams {
    results: u64,
    factors: u64,
    columns: u64,
}

/// A product that the BLAS is asked to run.
pub(super) struct VendorProduct {
    /// Of a whole group.
    shape: Shape,
    /// With offsets in place of the addresses in scratch. None if the BLAS can read the activations as they are.
    narrowing: Option<NarrowParams>,
}

impl VendorProduct {
    /// Returns the passes in which to run it too, or None where our own kernel is the better choice.
    pub fn plan(
        target: &Target,
        operands: &[TensorDesc],
        scratch: &mut Scratch,
    ) -> Result<Option<(Self, Layout)>, Refusal> {
        let [weights, activations] = operands else { return Ok(None) };
        let input = match weights.dtype() {
            DType::F16 => Element::F16,
            DType::BF16 => Element::Bf16,
            _ => Element::F32,
        };
        let [depth, columns, ..] = weights.shape();
        let layout =
            Layout::of(operands, (depth * input.bytes() + 4).max(4 * columns / RESULTS_PER_SCRATCH))?;
        let (rows, weight_stride) =
            (activations.rows() / layout.groups, weights.strides()[1] / input.bytes());
        let shape = Shape {
            input,
            output: Element::F32,
            rows: layout.product.rows as usize,
            depth,
            columns,
            weight_stride,
        };
        let least_work = if layout.groups == 1 { LEAST_WORK } else { LEAST_BATCHED_WORK };
        let suits = target.caps().blas.first().copied().is_some()
            && rows >= FEWEST_ROWS
            && rows.saturating_mul(depth * columns) >= least_work
            && has_aligned_rows(weights, 16)
            && weights.row_bytes().is_multiple_of(16)
            && shape.check().is_ok();
        if !suits {
            return Ok(None);
        }
        let is_ready = activations.dtype() == weights.dtype()
            && activations.is_contiguous()
            && is_fully_aligned(activations);
        let narrowing = if is_ready {
            None
        } else {
            Some(NarrowParams {
                rows: FlatRows::of("the activations", activations)?,
                narrowed: scratch.reserve(layout.pass_inputs() * weights.row_bytes()),
                factors: scratch.reserve(4 * layout.pass_inputs()),
                format: float_number("the weights", weights.dtype())?,
                quads: count(depth / 4),
                ..NarrowParams::zeroed()
            })
        };
        Ok(Some((Self { shape, narrowing }, layout)))
    }

    fn rescales(&self) -> bool {
        self.narrowing.is_some() && self.shape.input == Element::F16
    }

    pub fn kernels(&self) -> Vec<Kernel> {
        self.narrowing
            .map(|_| narrow_kernel())
            .into_iter()
            .chain(self.rescales().then(rescale_kernel))
            .collect()
    }

    /// Starts one pass, and returns false if the library is missing or declines any of it.
    pub fn launch(
        &self,
        stream: &mut dyn Dispatch,
        pass: &Pass,
        activations: u64,
        scratch: u64,
    ) -> Result<bool, Error> {
        if !stream.may_have_blas(self.shape.input) {
            return Ok(false);
        }
        let shape = Shape { rows: pass.product.rows as usize, ..self.shape };
        let [_, group_inputs, group_results] = shape.operand_bytes();
        let row_blocks = blocks(pass.inputs.len(), THREADS);
        let (mut inputs, mut factors) =
            (after(activations, pass.inputs.start * shape.depth * shape.input.bytes()), 0);
        if let Some(planned) = self.narrowing {
            (inputs, factors) = (scratch + planned.narrowed, scratch + planned.factors);
            let rows = planned.rows.at(activations, pass.inputs.start);
            stream.launch(
                &narrow_kernel(),
                row_blocks,
                &NarrowParams { rows, narrowed: inputs, factors, ..planned },
            )?;
        }
        let results = pass.product.results;
        for group in 0..pass.groups {
            let at = group as usize;
            let operands =
                [pass.matrix(group), after(inputs, at * group_inputs), after(results, at * group_results)];
            if !stream.try_blas(Gemm { shape, operands })? {
                return Ok(false);
            }
        }
        if self.rescales() {
            let params = RescaleParams { results, factors, columns: shape.columns as u64 };
            stream.launch(&rescale_kernel(), row_blocks, &params)?;
        }
        Ok(true)
    }
}
