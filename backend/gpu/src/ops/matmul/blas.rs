//! Large floating-point GEMMs in the vendor's BLAS, which wants the activations in the type of the weights. FP8 weights
//! are widened to BF16 for it, in bounded scratch.

use super::problem::{Layout, Pass};
use super::*;
use crate::arch::Vendor;
use crate::blas::{Element, Gemm, Shape};
use crate::ops::args::{BlasPrologueParams, BlasRescaleParams, BlasWidenParams};

pub(super) const THREADS: u32 = 256;
/// With fewer rows, reading the weights is the whole cost, and our kernel needs no pass over the activations.
const MIN_M: usize = 9;
/// Multiply-adds that repay a call. A batch takes a call for each matrix, where our kernel takes them all at once.
const MIN_WORK: usize = 1 << 20;
const MIN_BATCHED_WORK: usize = 1 << 26;
/// A pass's results may be this many times its scratch, and still be under the libraries' 2 GiB.
const RESULTS_PER_SCRATCH: usize = 16;
/// With fewer rows, our kernels read FP8 weights in less time than it takes to widen them.
const MIN_WIDENED_M: usize = 33;
/// Larger weights are widened in parts.
const MAX_WIDENED_BYTES: usize = 128 << 20;
/// The values that a CTA of `blas_widen` takes.
const WIDENED_PER_CTA: usize = 32 * THREADS as usize;

const WIDEN: Kernel = Kernel::new("blas_widen", Vec::new());
pub(super) const PROLOGUE: Kernel = Kernel::new("blas_prologue", Vec::new());
const RESCALE: Kernel = Kernel::new("blas_rescale", Vec::new());

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    let all = [PROLOGUE, RESCALE].into_iter().chain(can_widen(target).then_some(WIDEN));
    all.filter(|_| !target.caps().blas.is_empty()).collect()
}

/// Whether the BLAS is worth asking for a GEMM in BF16.
fn can_widen(target: &Target) -> bool {
    target.vendor() == Vendor::Amd || target.caps().has_bf16_mma()
}

/// The type in which the BLAS gets both operands, if it can take weights of type `dtype`.
pub(super) fn operand_type(dtype: DType) -> Option<DType> {
    if DType::FP8.contains(&dtype) {
        Some(DType::BF16)
    } else {
        DType::FLOATS.contains(&dtype).then_some(dtype)
    }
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
    widening: Option<Widening>,
}

/// How FP8 weights reach the BLAS.
#[derive(Clone, Copy)]
struct Widening {
    from: DType,
    /// The rows of weights in a part.
    rows: usize,
    /// In scratch.
    offset: u64,
}

impl Widening {
    fn plan(weights: &TensorDesc, scratch: &mut Scratch) -> Self {
        let ([k, n, ..], row_bytes) = (weights.shape(), 2 * weights.width());
        // Whole vectors of results keep each part's output aligned.
        let fitting = (MAX_WIDENED_BYTES / row_bytes / 4).max(1) * 4;
        let granule = if fitting.is_multiple_of(PASS_GRANULE) { PASS_GRANULE } else { 4 };
        let rows = n.div_ceil(n.div_ceil(fitting)).next_multiple_of(granule).min(n);
        Self { from: weights.dtype(), rows, offset: scratch.reserve(2 * k * rows) }
    }

    /// Widens `values` weights, and returns their address.
    fn launch(
        self,
        stream: &mut dyn Dispatch,
        weights: u64,
        values: usize,
        scratch: u64,
    ) -> Result<u64, Error> {
        let widened = scratch + self.offset;
        let params = BlasWidenParams { weights, widened, format: self.from.id(), vectors: count(values / 8) };
        stream.launch(&WIDEN, blocks(values.div_ceil(WIDENED_PER_CTA), THREADS), &params).map(|()| widened)
    }
}

impl BlasMatmul {
    /// Returns the passes in which to run it too, or None where our own kernel is the better choice.
    pub fn plan(
        target: &Target,
        operands: &[TensorDesc],
        scratch: &mut Scratch,
    ) -> Result<Option<(Self, Layout)>, Refusal> {
        let [weights, activations] = operands else { return Ok(None) };
        let Some(dtype) = operand_type(weights.dtype()) else { return Ok(None) };
        let input = match dtype {
            DType::F16 => Element::F16,
            DType::BF16 => Element::Bf16,
            _ => Element::F32,
        };
        let [k, n, ..] = weights.shape();
        let layout = Layout::of(operands, (k * input.bytes() + 4).max(4 * n / RESULTS_PER_SCRATCH))?;
        let (rows, weight_stride) =
            (activations.rows() / layout.groups, weights.strides()[1] / weights.dtype().block_bytes());
        let shape = Shape {
            input,
            output: Element::F32,
            m: layout.matmul.m as usize,
            k,
            n,
            weight_stride,
            output_stride: n,
        };
        let is_widened = dtype != weights.dtype();
        let min_work = if layout.groups == 1 { MIN_WORK } else { MIN_BATCHED_WORK };
        let suits = !target.caps().blas.is_empty()
            && rows >= if is_widened { MIN_WIDENED_M } else { MIN_M }
            && (!is_widened || can_widen(target) && weights.is_contiguous() && weights.rows() == n)
            && rows.saturating_mul(k * n) >= min_work
            && has_aligned_rows(weights, 16)
            && weights.row_bytes().is_multiple_of(16)
            && shape.check().is_ok();
        if !suits {
            return Ok(None);
        }
        let is_ready =
            activations.dtype() == dtype && activations.is_contiguous() && is_fully_aligned(activations);
        let plan = || BlasPrologueParams::plan(activations, dtype, layout.pass_inputs(), scratch);
        let prologue = (!is_ready).then(plan).transpose()?;
        let widening = is_widened.then(|| Widening::plan(weights, scratch));
        Ok(Some((Self { shape, prologue, widening }, layout)))
    }

    /// Whether it reads the activations as they are.
    pub fn has_no_prologue(&self) -> bool {
        self.prologue.is_none()
    }

    fn rescales(&self) -> bool {
        self.prologue.is_some() && self.shape.input == Element::F16
    }

    pub fn kernels(&self) -> Vec<Kernel> {
        let kernels = [
            self.prologue.map(|_| PROLOGUE),
            self.widening.map(|_| WIDEN),
            self.rescales().then_some(RESCALE),
        ];
        kernels.into_iter().flatten().collect()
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
        for part in passes(shape.n, self.widening.map_or(shape.n, |it| it.rows)) {
            let weights = after(pass.matrix(0), part.start * shape.k);
            let widened = self
                .widening
                .map(|it| it.launch(stream, weights, part.len() * shape.k, scratch))
                .transpose()?;
            for group in 0..pass.groups {
                let at = group as usize;
                let operands = [
                    widened.unwrap_or(pass.matrix(group)),
                    after(inputs, at * group_inputs),
                    after(results, at * group_results + 4 * part.start),
                ];
                if !stream.try_blas(Gemm { shape: Shape { n: part.len(), ..shape }, operands })? {
                    return Ok(false);
                }
            }
        }
        if self.rescales() {
            let params = BlasRescaleParams { results, factors, columns: shape.n as u64 };
            stream.launch(&RESCALE, row_blocks, &params)?;
        }
        Ok(true)
    }
}
