//! The INT8 linear layer: quantize where the input is F32, then multiply by the card's route.

mod choice;
pub mod product;
pub mod quantize;
pub mod tiling;

use gyre_graph::Error;
use gyre_ops::convrot::{MatMulInputs, Packed, Scales};
use gyre_ops::{DType, Group, Int8Epilogue, Refusal, Signature};

use self::product::{Finish, Operands, Product, Shape};
use crate::arch::DeviceProps;
use crate::arch::Target;
use crate::arch::route::Int8Route;
use crate::blas::Int8Gemm;
use crate::blas::LARGEST_OPERAND_BYTES;
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::matmul::int8::quantize::{Quantizer, check_packed};
use crate::ops::{Addresses, Launcher, Scratch, after, check_width, is_fully_aligned, pass_rows, passes};

/// The rows of one BLAS call: as many as keep each operand within its limit, and the next call's aligned.
fn blas_rows(Shape { depth, columns, .. }: Shape) -> usize {
    LARGEST_OPERAND_BYTES / depth.max(4 * columns) / 4 * 4
}

pub(crate) fn catalog(target: &Target) -> Vec<Kernel> {
    choice::shipped(target).map(|tiling| tiling.kernel()).chain([product::finish_kernel()]).collect()
}

/// Quantizes F32 input into scratch, at these offsets.
struct Quantizing {
    quantizer: Quantizer,
    quants: u64,
    row_scales: u64,
}

/// A planned layer.
pub struct Linear {
    shape: Shape,
    scales: Scales,
    epilogue: Int8Epilogue,
    pass_rows: usize,
    quantizing: Option<Quantizing>,
    /// Whether the vendor's BLAS is asked first.
    tries_blas: bool,
    product: Product,
    partial_sums: u64,
    scratch: Scratch,
}

impl Linear {
    pub(crate) fn plan(
        props: &DeviceProps,
        signature: &Signature,
        group: Option<Group>,
    ) -> Result<Self, Refusal> {
        let choose = |shape, is_aligned| choice::choose(props, shape, is_aligned);
        Self::with_product(props, signature, group, choose)
    }

    /// The kernels read residuals and store results in aligned pairs.
    pub(crate) fn finished(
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
        Ok(Self { epilogue, ..Self::plan(props, &epilogue.product(signature)?, epilogue.group)? })
    }

    /// `choose` gets the shape of a pass, and whether every row of both operands is 16-byte aligned.
    pub fn with_product(
        props: &DeviceProps,
        signature: &Signature,
        group: Option<Group>,
        choose: impl FnOnce(Shape, bool) -> Product,
    ) -> Result<Self, Refusal> {
        let scales = Scales::of(signature.op());
        let MatMulInputs { weights, activations, .. } = scales.inputs(signature.inputs())?;
        let shape =
            Shape { rows: signature.output().rows(), depth: weights.width(), columns: weights.rows() };
        check_width("the number of outputs", shape.columns)?;
        let is_packed = activations.dtype() == DType::I8;
        if is_packed {
            check_packed(&activations)?;
        }
        let is_aligned = shape.depth.is_multiple_of(16)
            && is_fully_aligned(&weights)
            && (!is_packed || is_fully_aligned(&activations));

        let pass_rows = pass_rows(shape.rows, if is_packed { 0 } else { shape.depth + 4 });
        let product = choose(Shape { rows: pass_rows, ..shape }, is_aligned);
        let mut scratch = Scratch::default();
        let quantizing = (!is_packed).then(|| Quantizing {
            quantizer: Quantizer::choose(props, &activations, group),
            quants: scratch.reserve(pass_rows * shape.depth),
            row_scales: scratch.reserve(4 * pass_rows),
        });
        let partial_sums = scratch.reserve(product.partial_bytes(pass_rows, shape.columns));
        let tries_blas = props.int8_route == Int8Route::Blas
            && !product.is_matvec()
            && shape.depth * shape.columns <= LARGEST_OPERAND_BYTES;
        Ok(Self {
            shape,
            scales,
            epilogue: Int8Epilogue::none(group),
            pass_rows,
            quantizing,
            tries_blas,
            product,
            partial_sums,
            scratch,
        })
    }

    fn multiply(&self, stream: &mut dyn Dispatch, rows: usize, operands: Operands) -> Result<(), Error> {
        let Shape { depth, columns, .. } = self.shape;
        if !self.tries_blas {
            return self.product.launch(stream, Shape { rows, ..self.shape }, operands);
        }
        // The BLAS leaves its sums where the results go, so it needs no scratch.
        passes(rows, blas_rows(self.shape)).try_for_each(|pass| {
            let shape = Shape { rows: pass.len(), ..self.shape };
            let at = operands.skipping_rows(pass.start, shape);
            let gemm = Int8Gemm {
                weights: at.weights,
                activations: at.quants,
                sums: at.results,
                rows: shape.rows,
                depth,
                columns,
            };
            if stream.try_blas(gemm.into())? {
                product::finish(stream, shape, Operands { sums: at.results, ..at }, 1)
            } else {
                self.product.launch(stream, shape, at)
            }
        })
    }
}

impl Launcher for Linear {
    fn route(&self) -> String {
        let quantizer = self.quantizing.iter().map(|quantizing| quantizing.quantizer.kernel.name());
        let product =
            if self.tries_blas { format!("blas, else {}", self.product) } else { self.product.to_string() };
        quantizer.chain([product]).collect::<Vec<_>>().join(" + ")
    }

    fn kernels(&self) -> Vec<Kernel> {
        let quantizer = self.quantizing.iter().map(|quantizing| quantizing.quantizer.kernel.clone());
        quantizer
            .chain(if self.tries_blas { vec![product::finish_kernel()] } else { self.product.kernels() })
            .collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let MatMulInputs { weights, activations, row_scales, weight_scales, bias } =
            self.scales.inputs(self.epilogue.inputs(at.inputs).product)?;
        let Shape { rows, depth, .. } = self.shape;
        let packed = Operands {
            weights,
            quants: activations,
            row_scales: row_scales.unwrap_or(after(activations, Packed { depth, rows }.scales_offset())),
            weight_scales: weight_scales.unwrap_or(0),
            bias: bias.unwrap_or(0),
            results: at.outputs[0],
            sums: at.scratch + self.partial_sums,
            epilogue: Finish::new(&self.epilogue, at.inputs),
        };
        passes(rows, self.pass_rows).try_for_each(|pass| {
            let mut operands = packed.skipping_rows(pass.start, self.shape);
            if let Some(Quantizing { quantizer, quants, row_scales }) = &self.quantizing {
                operands =
                    Operands { quants: at.scratch + quants, row_scales: at.scratch + row_scales, ..operands };
                let values = after(activations, 4 * pass.start * depth);
                quantizer.launch(
                    stream,
                    [values, operands.quants, operands.row_scales],
                    pass.len(),
                    pass.len(),
                )?;
            }
            self.multiply(stream, pass.len(), operands)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_blas_call_is_within_the_limit_and_aligned() {
        for (depth, columns) in [(5120, 13824), (14336, 8), (4, crate::ops::MAX_WIDTH), (131_068, 4)] {
            let rows = blas_rows(Shape { rows: usize::MAX, depth, columns });
            for bytes in [rows * depth, 4 * rows * columns] {
                assert!((1..=LARGEST_OPERAND_BYTES).contains(&bytes) && bytes.is_multiple_of(16));
            }
        }
    }
}
