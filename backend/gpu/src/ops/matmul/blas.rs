//! Large floating-point GEMMs in the vendor's BLAS, which wants the activations in the type of the weights.

use super::problem::{Layout, Pass};
use super::*;
use crate::blas::{Element, Gemm, Shape};
use crate::ops::args::{BlasPrologueParams, BlasRescaleParams};

pub(super) const THREADS: u32 = 256;
/// With fewer rows, reading the weights is the whole cost, and our kernel needs no pass over the activations.
const MIN_M: usize = 9;
/// Multiply-adds that repay a call. A batch takes a call for each matrix, where our kernel takes them all at once.
const MIN_WORK: usize = 1 << 20;
const MIN_BATCHED_WORK: usize = 1 << 26;
/// A pass's results may be this many times its scratch, and still be under the libraries' 2 GiB.
const RESULTS_PER_SCRATCH: usize = 16;

pub(super) const PROLOGUE: Kernel = Kernel::new("blas_prologue", Vec::new());
const RESCALE: Kernel = Kernel::new("blas_rescale", Vec::new());

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    if target.caps().blas.is_empty() { Vec::new() } else { vec![PROLOGUE, RESCALE] }
}

impl BlasPrologueParams {
    /// Converts `m` rows at a time to `dtype`. It has offsets in place of the addresses in scratch.
    pub(super) fn plan(
        activations: &TensorDesc,
        dtype: DType,
        m: usize,
        scratch: &mut Scratch,
    ) -> Result<Self, Refusal> {
        Ok(Self {
            rows: FlatRows::of("the activations", activations)?,
            converted: scratch.reserve(m * activations.width() * dtype.block_bytes()),
            factors: scratch.reserve(4 * m),
            format: dtype.id(),
            vectors: count(activations.width() / 4),
            ..Self::zeroed()
        })
    }

    /// For the rows from `first` on.
    pub(super) fn at(self, activations: u64, first: usize, scratch: u64) -> Self {
        let (converted, factors) = (scratch + self.converted, scratch + self.factors);
        Self { rows: self.rows.at(activations, first), converted, factors, ..self }
    }
}

/// A matmul that the BLAS is asked to run.
pub(super) struct BlasMatmul {
    /// Of a whole group.
    shape: Shape,
    /// None if the BLAS can read the activations as they are.
    prologue: Option<BlasPrologueParams>,
}

impl BlasMatmul {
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
            DType::F32 => Element::F32,
            _ => return Ok(None),
        };
        let [k, n, ..] = weights.shape();
        let layout = Layout::of(operands, (k * input.bytes() + 4).max(4 * n / RESULTS_PER_SCRATCH))?;
        let (rows, weight_stride) =
            (activations.rows() / layout.groups, weights.strides()[1] / input.bytes());
        let shape = Shape { input, output: Element::F32, m: layout.matmul.m as usize, k, n, weight_stride };
        let min_work = if layout.groups == 1 { MIN_WORK } else { MIN_BATCHED_WORK };
        let suits = !target.caps().blas.is_empty()
            && rows >= MIN_M
            && rows.saturating_mul(k * n) >= min_work
            && has_aligned_rows(weights, 16)
            && weights.row_bytes().is_multiple_of(16)
            && shape.check().is_ok();
        if !suits {
            return Ok(None);
        }
        let is_ready = activations.dtype() == weights.dtype()
            && activations.is_contiguous()
            && is_fully_aligned(activations);
        let plan = || BlasPrologueParams::plan(activations, weights.dtype(), layout.pass_inputs(), scratch);
        let prologue = (!is_ready).then(plan).transpose()?;
        Ok(Some((Self { shape, prologue }, layout)))
    }

    fn rescales(&self) -> bool {
        self.prologue.is_some() && self.shape.input == Element::F16
    }

    pub fn kernels(&self) -> Vec<Kernel> {
        self.prologue.map(|_| PROLOGUE).into_iter().chain(self.rescales().then_some(RESCALE)).collect()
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
        let shape = Shape { m: pass.matmul.m as usize, ..self.shape };
        let [_, group_inputs, group_results] = shape.operand_bytes();
        let row_blocks = blocks(pass.inputs.len(), THREADS);
        let (mut inputs, mut factors) =
            (after(activations, pass.inputs.start * shape.k * shape.input.bytes()), 0);
        if let Some(planned) = self.prologue {
            let params = planned.at(activations, pass.inputs.start, scratch);
            (inputs, factors) = (params.converted, params.factors);
            stream.launch(&PROLOGUE, row_blocks, &params)?;
        }
        let results = pass.matmul.results;
        for group in 0..pass.groups {
            let at = group as usize;
            let operands =
                [pass.matrix(group), after(inputs, at * group_inputs), after(results, at * group_results)];
            if !stream.try_blas(Gemm { shape, operands })? {
                return Ok(false);
            }
        }
        if self.rescales() {
            let params = BlasRescaleParams { results, factors, columns: shape.n as u64 };
            stream.launch(&RESCALE, row_blocks, &params)?;
        }
        Ok(true)
    }
}
