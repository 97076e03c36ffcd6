//! The INT8 ConvRot layer: quantize the activations if they are F32, then multiply by the card's route.

pub mod gemm;
pub mod quantize;
mod tiling;

use gyre_ops::convrot::{MatMulInputs, Packed, Scales};
use gyre_ops::{Group, Int8Epilogue};

use self::gemm::{Gemm, Shape};
use self::quantize::{Quantizer, check_packed};
use super::problem::address;
use super::*;
use crate::arch::route::Int8Route;
use crate::blas::{MAX_OPERAND_BYTES, VendorGemm};
use crate::ops::args::Int8Params;

/// The M of one BLAS call: as large as keeps each operand within its limit, and the next call's aligned.
fn blas_rows(Shape { n, k, .. }: Shape) -> usize {
    MAX_OPERAND_BYTES / k.max(4 * n) / 4 * 4
}

pub(crate) fn catalog(target: &Target) -> Vec<Kernel> {
    tiling::shipped(target).map(|tiling| tiling.configured()).chain([gemm::EPILOGUE]).collect()
}

/// A planned layer.
pub struct Linear {
    shape: Shape,
    scales: Scales,
    epilogue: Int8Epilogue,
    pass_rows: usize,
    /// For F32 activations, with where in scratch their quants and their scales go.
    prologue: Option<(Quantizer, [u64; 2])>,
    /// Whether the vendor's BLAS is asked first.
    tries_blas: bool,
    gemm: Gemm,
    partials: u64,
    scratch: Scratch,
}

impl Linear {
    pub(crate) fn plan(
        props: &DeviceProps,
        signature: &Signature,
        group: Option<Group>,
    ) -> Result<Self, Refusal> {
        Self::with_gemm(props, signature, group, |shape, is_aligned| tiling::choose(props, shape, is_aligned))
    }

    /// The kernels read residuals and store results in aligned pairs.
    pub(crate) fn with_epilogue(
        props: &DeviceProps,
        signature: &Signature,
        epilogue: Int8Epilogue,
    ) -> Result<Self, Refusal> {
        let (output, residual) = (signature.output(), epilogue.inputs(signature.inputs()).residual);
        if !output.width().is_multiple_of(2)
            || residual.into_iter().chain([output]).any(|it| it.alignment() < 8)
        {
            return Err(Refusal::Layout {
                operand: "the rows of an epilogue",
                required: "aligned to 8 bytes",
            });
        }
        Ok(Self { epilogue, ..Self::plan(props, &epilogue.matmul(signature)?, epilogue.group)? })
    }

    /// `choose` gets the shape of a pass, and whether every row of both operands is 16-byte aligned.
    pub fn with_gemm(
        props: &DeviceProps,
        signature: &Signature,
        group: Option<Group>,
        choose: impl FnOnce(Shape, bool) -> Gemm,
    ) -> Result<Self, Refusal> {
        let scales = Scales::of(signature.op());
        let MatMulInputs { weights, activations, .. } = scales.inputs(signature.inputs())?;
        let shape @ Shape { m, n, k } =
            Shape { m: signature.output().rows(), n: weights.rows(), k: weights.width() };
        check_width("the number of outputs", n)?;
        let is_packed = activations.dtype() == DType::I8;
        if is_packed {
            check_packed(&activations)?;
        }
        let is_aligned = k.is_multiple_of(16)
            && is_fully_aligned(&weights)
            && (!is_packed || is_fully_aligned(&activations));

        let pass_rows = pass_rows(m, if is_packed { 0 } else { k + 4 });
        let gemm = choose(Shape { m: pass_rows, ..shape }, is_aligned);
        let mut scratch = Scratch::default();
        let prologue = (!is_packed).then(|| {
            (
                Quantizer::choose(props, &activations, group),
                [k, 4].map(|bytes| scratch.reserve(pass_rows * bytes)),
            )
        });
        let partials = scratch.reserve(gemm.partial_bytes(pass_rows, n));
        let tries_blas = props.int8_route == Int8Route::Blas && !gemm.is_gemv() && k * n <= MAX_OPERAND_BYTES;
        let epilogue = Int8Epilogue::none(group);
        Ok(Self { shape, scales, epilogue, pass_rows, prologue, tries_blas, gemm, partials, scratch })
    }

    fn multiply(&self, stream: &mut dyn Dispatch, params: Int8Params) -> Result<(), Error> {
        if !self.tries_blas {
            return self.gemm.launch(stream, params);
        }
        // The BLAS leaves its accumulators where the results go, so it needs no scratch.
        passes(params.m as usize, blas_rows(self.shape)).try_for_each(|rows| {
            let part = params.rows(rows.start, rows.len());
            let shape = VendorGemm::Int8.shape(rows.len(), self.shape.k, self.shape.n);
            if stream
                .try_blas(dispatch::Gemm { shape, operands: [part.weights, part.quants, part.results] })?
            {
                gemm::launch_epilogue(stream, Int8Params { partials: part.results, ..part }, 1)
            } else {
                self.gemm.launch(stream, part)
            }
        })
    }
}

impl Launcher for Linear {
    fn route(&self) -> String {
        let prologue = self.prologue.iter().map(|(quantizer, _)| quantizer.kernel.name());
        let gemm = if self.tries_blas { format!("blas, else {}", self.gemm) } else { self.gemm.to_string() };
        prologue.chain([gemm]).collect::<Vec<_>>().join(" + ")
    }

    fn kernels(&self) -> Vec<Kernel> {
        let prologue = self.prologue.iter().map(|(quantizer, _)| quantizer.kernel.clone());
        prologue.chain(if self.tries_blas { vec![gemm::EPILOGUE] } else { self.gemm.kernels() }).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let (fused, Shape { m, n, k }) = (self.epilogue.inputs(at.inputs), self.shape);
        let MatMulInputs { weights, activations, row_scales, weight_scales, bias } =
            self.scales.inputs(fused.matmul)?;
        let (factor, zero) = self.epilogue.factor.map_or((1.0, -0.0), |factor| (factor, 0.0));
        let whole = Int8Params {
            weights,
            quants: activations,
            row_scales: row_scales
                .unwrap_or(after(activations, Packed { depth: k, rows: m }.scales_offset())),
            weight_scales: weight_scales.unwrap_or(0),
            bias: bias.unwrap_or(0),
            results: at.outputs[0],
            partials: at.scratch + self.partials,
            shift: address(fused.shift),
            gate: address(fused.gate),
            residual: address(fused.residual),
            factor,
            zero,
            has_epilogue: (self.epilogue != Int8Epilogue::none(self.epilogue.group)).into(),
            n: count(n),
            k: count(k),
            ..Zeroable::zeroed()
        };
        passes(m, self.pass_rows).try_for_each(|rows| {
            let mut params = whole.rows(rows.start, rows.len());
            if let Some((quantizer, offsets)) = &self.prologue {
                [params.quants, params.row_scales] = offsets.map(|offset| at.scratch + offset);
                let values = after(activations, 4 * rows.start * k);
                quantizer.launch(
                    stream,
                    [values, params.quants, params.row_scales],
                    rows.len(),
                    rows.len(),
                )?;
            }
            self.multiply(stream, params)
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
