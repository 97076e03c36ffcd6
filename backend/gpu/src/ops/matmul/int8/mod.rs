//! The INT8 ConvRot layer, dense or by expert, alone or fused.
//!
//! One row goes to a GEMV that does everything. Otherwise a pass has up to four launches: `moe_sort` with experts,
//! `convrot_quantize` for F32 activations, one matmul for all the matrices, and `int8_epilogue` after
//! split-K or a BLAS. Four-bit weights may be expanded before the first pass.

mod four_bit;
pub mod gemm;
mod gemv;
mod layer;
pub mod quantize;
pub mod rates;
mod tiling;

use gyre_ops::convrot::Packed;

use self::four_bit::Expansion;
use self::gemm::{Gemm, Shape};
use self::gemv::{FewRows, OneRow};
use self::layer::Layer;
use self::quantize::{MAX_NORM_WIDTH, Quantizer, check_packed};
use self::tiling::{MATRIX_GRANULE, Needs};
use super::problem::address;
use super::*;
use crate::arch::Int8Tiling;
use crate::arch::route::Int8Route;
use crate::arch::tuned::Tuned;
use crate::blas::{MAX_OPERAND_BYTES, VendorGemm};
use crate::ops::args::{Codebook, ConvrotQuantizeParams, ExpertIds, Glu, Int8Params, NextWeights};
use crate::ops::moe::sort::{self, ExpertSort, MAX_EXPERTS};

/// Up to this many rows, a GEMM is bound by reading its weights.
const MAX_STREAMED_ROWS: usize = 64;

/// The M of one BLAS call: as large as keeps each operand within its limit, and the next call's aligned.
fn blas_rows(Shape { n, k, .. }: Shape) -> usize {
    MAX_OPERAND_BYTES / k.max(4 * n) / 4 * 4
}

pub(crate) fn catalog(target: &Target) -> Vec<Kernel> {
    let gemms = tiling::shipped(target).map(|tiling| tiling.configured());
    gemms
        .chain([gemm::EPILOGUE])
        .chain(four_bit::catalog())
        .chain([gemv::ONE_ROW, gemv::FEW_ROWS].into_iter().filter(|_| gemv::runs_on(&target.caps())))
        .collect()
}

pub(crate) fn plan(props: &DeviceProps, signature: &Signature) -> PlanResult {
    let layer = Layer::to_plan(signature)?;
    let has_own_tensor_route = matches!(props.int8_route, Int8Route::Wgmma | Int8Route::Mma);
    // Hosts convert experts only if this accepts them, so it refuses at every batch size those that either kernel would.
    if layer.expert_ids.is_some() {
        let weights = &layer.weights[0];
        if !has_own_tensor_route {
            return Err(Refusal::Op { name: signature.op().name().into() });
        }
        Refusal::check_layout(
            gemv::can_stream(weights),
            "INT8 experts",
            "aligned, and a multiple of 64 wide",
        )?;
        check_limits([
            ("the number of experts", weights.shape()[2], MAX_EXPERTS),
            ("the number of rows of experts", weights.rows(), i32::MAX as usize / 2),
        ])?;
    }
    if props.own_route != Int8Route::Dp4a
        && let Some(gemv) = OneRow::plan(props, signature.op(), &layer)
    {
        return Ok(Box::new(gemv));
    }
    if layer.weights.len() > 1 && !has_own_tensor_route {
        return Err(Refusal::Op { name: signature.op().name().into() });
    }
    let choose = |shape: Shape, needs: Needs| {
        if layer.has_four_bits
            && needs.is_aligned
            && let Some(gemv) = four_bit::gemv(shape.m, shape.k)
        {
            return Matmul::Gemm(gemv);
        }
        let few_rows =
            (has_own_tensor_route && needs.is_aligned).then(|| FewRows::plan(props, &layer, shape.m));
        few_rows.flatten().map_or_else(
            || Matmul::Gemm(tiling::choose(props, shape, needs)),
            |it| Matmul::Gemv(Box::new(it)),
        )
    };
    Ok(Box::new(Linear::new(props, signature, choose)?))
}

/// What multiplies the quants.
enum Matmul {
    Gemv(Box<FewRows>),
    Gemm(Gemm),
    /// The GEMM runs if the vendor's BLAS declines.
    Blas(Gemm),
}

/// A layer whose activations are quantized before its matmul starts.
pub struct Linear {
    op: Op,
    /// Without experts, a token is a row.
    tokens: usize,
    pass_tokens: usize,
    /// Without their address. A dense layer has one slot.
    expert_ids: ExpertIds,
    sort: Option<ExpertSort>,
    /// For four-bit weights, unless the matmul reads them as they are.
    expansion: Option<Expansion>,
    /// For F32 activations.
    quantizer: Option<Quantizer>,
    matmul: Matmul,
    /// With experts, every tiling. No vector kernel takes them, so a host must be refused before it converts them.
    expert_tilings: Vec<Int8Tiling>,
    wave_size: u32,
    /// The sizes, with offsets in place of the addresses in scratch and in the output.
    params: Int8Params,
    pdl_inputs: Vec<usize>,
    /// For a GEMM that is bound by reading its weights, and otherwise zero.
    next_weights: NextWeights,
    scratch: Scratch,
}

impl Linear {
    /// With `gemm` in place of the planner's choice.
    pub fn with_gemm(props: &DeviceProps, signature: &Signature, gemm: Gemm) -> Result<Self, Refusal> {
        Self::new(props, signature, |_, _| Matmul::Gemm(gemm))
    }

    /// `choose` gets the shape of a pass.
    fn new(
        props: &DeviceProps,
        signature: &Signature,
        choose: impl FnOnce(Shape, Needs) -> Matmul,
    ) -> Result<Self, Refusal> {
        let layer = Layer::to_plan(signature)?;
        let Layer { weights, activations, .. } = &layer;
        let ([k, n, experts, _], is_packed) = (weights[0].shape(), activations.dtype() == DType::I8);
        check_operands(&layer, signature.output())?;
        let expert_ids = layer.expert_ids.map(|ids| ExpertIds::of(&ids, activations)).transpose()?;
        let has_experts = expert_ids.is_some();
        let expert_ids = expert_ids.unwrap_or(ExpertIds { slots: 1, inputs: 1, ..Zeroable::zeroed() });
        let slots = expert_ids.slots as usize;
        let m = if is_packed || has_experts { signature.output().rows() } else { activations.rows() };
        let tokens = m / slots;
        let pass_tokens =
            pass_rows(tokens, if is_packed { 0 } else { slots * (k + 4) }).min(MAX_PASS_ROWS / slots);

        let mut params = sizes(&layer, m).ok_or(Refusal::Op { name: signature.op().name().into() })?;
        let shape = Shape { m: pass_tokens * slots, n: params.n as usize, k };
        let is_aligned = k.is_multiple_of(16)
            && weights.iter().all(is_fully_aligned)
            && (!is_packed || is_fully_aligned(activations));
        let needs = Needs {
            is_aligned,
            has_one_matrix: weights.len() == 1,
            has_residual: layer.residual.is_some(),
            experts: has_experts.then_some(experts),
        };
        // The BLAS would overwrite a residual that is updated in place.
        let is_in_place = matches!(signature.op(), Op::Linear(_)) && layer.residual.is_some();
        let is_tuned_for = needs.has_one_matrix && !has_experts && shape.m >= Tuned::MIN_BLAS_ROWS;
        let tuned = props.tuned.int8_uses_blas.filter(|_| is_tuned_for);
        let wants_blas = tuned.unwrap_or(props.int8_route == Int8Route::Blas)
            && k * n <= MAX_OPERAND_BYTES
            && !is_in_place;
        let matmul = match choose(shape, needs) {
            Matmul::Gemm(gemm) if wants_blas && !gemm.is_gemv() => Matmul::Blas(gemm),
            matmul => matmul,
        };
        let (mut scratch, mut sort) = (Scratch::default(), None);
        if let Matmul::Gemm(gemm) | Matmul::Blas(gemm) = &matmul {
            sort = has_experts
                .then(|| ExpertSort::plan(count(shape.m), count(experts), gemm.tile_rows(), &mut scratch));
            params.partials = scratch.reserve(gemm.partial_bytes(shape.m, shape.n));
        }
        let is_expanded = layer.has_four_bits && !matches!(&matmul, Matmul::Gemm(gemm) if gemm.is_gemv());
        let expansion = is_expanded.then(|| Expansion::plan(k * n, &mut scratch)).transpose()?;
        let quantizer = (!is_packed).then(|| Quantizer::choose(props, activations, layer.group));
        if quantizer.is_some() {
            let rows = sort.map_or(shape.m, |sort| sort.max_positions(count(shape.m)) as usize);
            [params.quants, params.row_scales] = [k, 4].map(|bytes| scratch.reserve(rows * bytes));
        }
        let starts_early = match &matmul {
            Matmul::Gemv(_) => true,
            // Which experts' weights a tile needs is known only after the sort.
            Matmul::Gemm(gemm) => gemm.is_wgmma() && !has_experts,
            Matmul::Blas(_) => false,
        };
        let is_streamed = matches!(&matmul, Matmul::Gemm(gemm) if gemm.is_wgmma() && m <= MAX_STREAMED_ROWS);
        let next_weights =
            if is_streamed { NextWeights::plan(props, props.sm_count as usize) } else { Zeroable::zeroed() };
        let pdl_inputs = (0..weights.len()).filter(|_| starts_early && !is_expanded).collect();
        Ok(Self {
            op: signature.op(),
            tokens,
            pass_tokens,
            expert_ids,
            sort,
            expansion,
            quantizer,
            matmul,
            expert_tilings: tiling::usable(props, true).filter(|_| has_experts).map(|it| it.0).collect(),
            wave_size: props.target.caps().wave_size,
            params,
            pdl_inputs,
            next_weights,
            scratch,
        })
    }

    fn prologue(&self) -> impl Iterator<Item = Kernel> {
        let kernels = [self.expansion.map(|_| four_bit::EXPAND), self.sort.map(|_| sort::kernel())];
        kernels.into_iter().flatten().chain(self.quantizer.iter().map(|it| it.kernel.clone()))
    }

    fn multiply(
        &self,
        stream: &mut dyn Dispatch,
        layer: &Layer<u64>,
        params: Int8Params,
        neighbours: Neighbours,
    ) -> Result<(), Error> {
        let is_hazard_free = neighbours.is_hazard_free && !self.pdl_inputs.is_empty();
        let next_weights = self.next_weights.at(neighbours);
        let gemm = match &self.matmul {
            Matmul::Gemv(gemv) => {
                return gemv.launch(stream, layer, params, Neighbours { is_hazard_free, ..neighbours });
            }
            Matmul::Gemm(gemm) => {
                return gemm.launch(stream, params, self.wave_size, self.sort, is_hazard_free, next_weights);
            }
            Matmul::Blas(gemm) => gemm,
        };
        let (m, n, k) = (params.m as usize, params.matrices[0].n, params.k as usize);
        // The BLAS leaves its accumulators where the results go, so it needs no scratch.
        passes(m, blas_rows(Shape { m, n: n as usize, k })).try_for_each(|rows| {
            let part = params.rows(rows.start, rows.len());
            let (shape, matrix) = (VendorGemm::Int8.shape(rows.len(), k, n as usize), part.matrices[0]);
            if stream
                .try_blas(dispatch::Gemm { shape, operands: [matrix.weights, part.quants, matrix.results] })?
            {
                gemm::launch_epilogue(
                    stream,
                    Int8Params { partials: matrix.results, n, splits: 1, strip: 1, ..part },
                )
            } else {
                gemm.launch(stream, part, self.wave_size, None, is_hazard_free, next_weights)
            }
        })
    }

    /// The argument for all the rows at once.
    fn bind(&self, layer: &Layer<u64>, at: &Addresses<'_>) -> Int8Params {
        let packed = Packed { depth: self.params.k as usize, rows: self.tokens };
        let mut params = Int8Params {
            quants: layer.activations,
            row_scales: layer.row_scales.unwrap_or(after(layer.activations, packed.scales_offset())),
            partials: at.scratch + self.params.partials,
            shift: layer.shift.unwrap_or(0),
            gate: layer.gate.unwrap_or(0),
            residual: layer.residual.unwrap_or(0),
            codebook: Codebook::of(layer),
            ..self.params
        };
        for (index, (matrix, &weights)) in params.matrices.iter_mut().zip(&layer.weights).enumerate() {
            (matrix.weights, matrix.results) = (weights, at.outputs[0] + matrix.results);
            (matrix.scales, matrix.bias) =
                (address(layer.scales.get(index)), address(layer.biases.get(index)));
        }
        params
    }
}

fn check_operands(layer: &Layer<TensorDesc>, output: &TensorDesc) -> Result<(), Refusal> {
    let Layer { weights, activations, residual, .. } = layer;
    weights.iter().try_for_each(|weights| check_width("the number of outputs", weights.shape()[1]))?;
    Refusal::check_layout(weights.iter().all(|it| !it.is_empty()), "the weights", "at least one row")?;
    if activations.dtype() == DType::I8 {
        check_packed(activations)?;
    }
    if let Some((_, weights)) = &layer.norm {
        check_limits([("the width of a norm", weights.width(), MAX_NORM_WIDTH)])?;
        let is_aligned =
            weights.width().is_multiple_of(4) && [weights, activations].into_iter().all(is_fully_aligned);
        Refusal::check_layout(is_aligned, "the rows of a norm", "aligned to 16 bytes")?;
    }
    // The kernels read residuals and store such results in aligned pairs.
    let has_pairs = output.width().is_multiple_of(2)
        && residual.iter().chain([output]).all(|it| it.alignment() >= 8 && it.is_contiguous());
    let needs_pairs = layer.has_glu() || layer.rescales() || residual.is_some();
    Refusal::check_layout(has_pairs || !needs_pairs, "the rows of an epilogue", "aligned to 8 bytes")
}

/// The argument for `m` rows, with the offsets of its results and no addresses. None for a GLU that the kernels lack.
fn sizes(layer: &Layer<TensorDesc>, m: usize) -> Option<Int8Params> {
    let (factor, zero) = layer.factor.map_or((1.0, -0.0), |factor| (factor, 0.0));
    let mut params = Int8Params {
        factor,
        zero,
        has_epilogue: (layer.rescales() || layer.residual.is_some()).into(),
        has_glu: layer.has_glu().into(),
        glu: Glu::of(layer.epilogue)?,
        experts: count(layer.weights[0].shape()[2]),
        k: count(layer.weights[0].width()),
        ..Zeroable::zeroed()
    };
    let mut results = 0;
    for (index, matrix) in params.matrices.iter_mut().enumerate() {
        matrix.first_column = i32::MAX.cast_unsigned();
        let Some(n) = layer.weights.get(index).map(|weights| weights.shape()[1]) else { continue };
        matrix.n = count(n);
        if index == 0 || !layer.has_glu() {
            (matrix.first_column, matrix.results) = (params.n, results as u64);
        }
        params.n += count(n.next_multiple_of(MATRIX_GRANULE));
        results += size_of::<f32>() * m * n;
    }
    Some(params)
}

impl Launcher for Linear {
    fn route(&self) -> String {
        let matmul = match &self.matmul {
            Matmul::Gemv(_) => gemv::FEW_ROWS.name(),
            Matmul::Gemm(gemm) => gemm.to_string(),
            Matmul::Blas(gemm) => format!("blas, else {gemm}"),
        };
        self.prologue().map(|kernel| kernel.name()).chain([matmul]).collect::<Vec<_>>().join(" + ")
    }

    fn kernels(&self) -> Vec<Kernel> {
        let matmul = match &self.matmul {
            Matmul::Gemv(_) => vec![gemv::FEW_ROWS],
            Matmul::Gemm(gemm) => gemm.kernels(),
            Matmul::Blas(_) => vec![gemm::EPILOGUE],
        };
        self.prologue().chain(matmul).collect()
    }

    fn alternatives(&self) -> Vec<Kernel> {
        match &self.matmul {
            Matmul::Blas(gemm) => gemm.kernels(),
            _ => self.expert_tilings.iter().map(Int8Tiling::configured).collect(),
        }
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn pdl_inputs(&self) -> &[usize] {
        &self.pdl_inputs
    }

    fn streamed_input(&self) -> Option<usize> {
        (matches!(self.matmul, Matmul::Gemv(_)) || self.next_weights.bytes > 0 && self.sort.is_none())
            .then_some(0)
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let mut layer = Layer::of(self.op, at.inputs)?;
        if let Some(expansion) = self.expansion {
            expansion.launch(stream, &mut layer, at.scratch)?;
        }
        let (whole, ExpertIds { token_stride, slots, inputs, .. }) = (self.bind(&layer, at), self.expert_ids);
        passes(self.tokens, self.pass_tokens).try_for_each(|tokens| {
            let mut params = whole.rows(tokens.start * slots as usize, tokens.len() * slots as usize);
            if let Some((sort, ids)) = self.sort.zip(layer.expert_ids) {
                let ids = ExpertIds { ids: ids + tokens.start as u64 * token_stride, ..self.expert_ids };
                params.sorted = sort.launch(stream, ids, params.m, at.scratch)?;
            }
            if let Some(quantizer) = &self.quantizer {
                params.quants = at.scratch + self.params.quants;
                params.row_scales = at.scratch + self.params.row_scales;
                let values = after(layer.activations, 4 * tokens.start * inputs as usize * params.k as usize);
                let rows = tokens.len() * inputs as usize;
                let mut prologue = quantizer.params([values, params.quants, params.row_scales], rows);
                (prologue.row.epsilon, prologue.row.norm_weights) = layer.norm.unwrap_or_default();
                let prologue =
                    ConvrotQuantizeParams { positions: params.sorted.positions, slots, inputs, ..prologue };
                quantizer.launch(stream, &prologue, rows)?;
            }
            self.multiply(stream, &layer, params, at.neighbours)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_blas_call_is_within_the_limit_and_aligned() {
        for (k, n) in [(5120, 13824), (14336, 8), (4, crate::ops::MAX_WIDTH), (131_068, 4)] {
            let m = blas_rows(Shape { m: usize::MAX, n, k });
            for bytes in [m * k, 4 * m * n] {
                assert!((1..=MAX_OPERAND_BYTES).contains(&bytes) && bytes.is_multiple_of(16));
            }
        }
    }
}
