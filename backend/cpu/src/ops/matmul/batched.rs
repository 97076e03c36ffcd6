//! The operands of the products with float and GGUF weights, by batches or by experts.

use bytemuck::{Pod, cast_slice};
use gyre_graph::Error;
use gyre_ops::matmul::{batch_matrix, expert_input, index_below};
use gyre_ops::{DType, Refusal, TensorDesc};
use half::{bf16, f16};

use super::block::{BlockProduct, Gguf};
use super::float::{FloatProduct, PairedBf16};
use super::{Product, Staging};
use crate::simd::Simd;
use crate::threads::parallel::Workers;

type Operand<'a> = (&'a TensorDesc, &'a [u8]);

/// The inputs of [`gyre_ops::Op::MatMul`] or of [`gyre_ops::Op::MatMulId`].
#[derive(Clone, Copy)]
pub(crate) struct Batched<'a> {
    weights: Operand<'a>,
    activations: Operand<'a>,
    expert_ids: Option<Operand<'a>>,
    inputs: usize,
    outputs: usize,
    /// Between the weights of neighbouring outputs.
    stride: usize,
}

impl<'a> Batched<'a> {
    pub(crate) fn new(descs: &'a [TensorDesc], inputs: &[&'a [u8]]) -> Self {
        Batched {
            weights: (&descs[0], inputs[0]),
            activations: (&descs[1], inputs[1]),
            expert_ids: descs.get(2).map(|ids| (ids, inputs[2])),
            inputs: descs[0].width(),
            outputs: descs[0].shape()[1],
            stride: descs[0].strides()[1],
        }
    }

    /// Computes the product, with the kernels for the weights' type.
    pub(crate) fn run<S: Simd>(
        self,
        simd: S,
        workers: &mut Workers,
        staging: &mut Staging,
        output: &mut [f32],
    ) -> Result<(), Error> {
        macro_rules! blocks {
            ($block:ident) => {
                &BlockProduct { simd, source: Gguf::<gyre_ops::formats::$block>::new(self) }
            };
        }
        let product: &dyn Product = match self.weights.0.dtype() {
            DType::F32 => &FloatProduct::<_, f32>::new(simd.floats(), self),
            DType::F16 => &FloatProduct::<_, f16>::new(simd.floats(), self),
            DType::BF16 if const { S::MAY_DOT_BF16 } && simd.dots_bf16() => {
                &FloatProduct::<S, PairedBf16>::new(simd, self)
            }
            DType::BF16 => &FloatProduct::<_, bf16>::new(simd.floats(), self),
            DType::Q8_0 => blocks!(BlockQ8_0),
            DType::Q4_0 => blocks!(BlockQ4_0),
            DType::Q4_1 => blocks!(BlockQ4_1),
            DType::Q5_0 => blocks!(BlockQ5_0),
            DType::Q5_1 => blocks!(BlockQ5_1),
            DType::Q2_K => blocks!(BlockQ2K),
            DType::Q3_K => blocks!(BlockQ3K),
            DType::Q4_K => blocks!(BlockQ4K),
            DType::Q5_K => blocks!(BlockQ5K),
            DType::Q6_K => blocks!(BlockQ6K),
            DType::IQ4_NL => blocks!(BlockIq4Nl),
            DType::IQ4_XS => blocks!(BlockIq4Xs),
            DType::MXFP4 => blocks!(BlockMxfp4),
            found => return Err(Refusal::Type { operand: "the weights", found }.into()),
        };
        super::run(product, workers, staging, output)
    }

    #[inline(always)]
    pub(super) fn inputs(&self) -> usize {
        self.inputs
    }

    #[inline(always)]
    pub(super) fn outputs(&self) -> usize {
        self.outputs
    }

    /// As [`Product::matrix`]. A matrix goes by its offset, so that finding a row takes no division.
    pub(super) fn matrix(&self, row: usize) -> Option<usize> {
        let weights = self.weights.0;
        let index = match self.expert_ids {
            Some((desc, ids)) => index_below(weights.shape()[2], desc, ids, row)?,
            None => batch_matrix(weights, self.activations.0, row),
        };
        Some(weights.row_offset(index * self.outputs()))
    }

    pub(super) fn activation_type(&self) -> DType {
        self.activations.0.dtype()
    }

    /// The activations of an output row.
    pub(super) fn activations(&self, row: usize) -> &'a [u8] {
        let (desc, bytes) = self.activations;
        let row = self.expert_ids.map_or(row, |(ids, _)| expert_input(desc, ids, row));
        &bytes[desc.row_offset(row)..][..desc.row_bytes()]
    }

    /// One output's weights, which are `count` values or blocks.
    #[inline(always)]
    pub(super) fn weights<T: Pod>(&self, matrix: usize, column: usize, count: usize) -> &'a [T] {
        cast_slice(&self.weights.1[matrix + column * self.stride..][..count * size_of::<T>()])
    }
}
