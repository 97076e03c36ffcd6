//! The operands of the products with float and GGUF weights, by batches or by experts.

use bytemuck::{Pod, cast_slice};
use gyre_graph::Error;
use gyre_ops::matmul::{batch_matrix, expert_input, index_below};
use gyre_ops::{DType, Refusal, Signature, TensorDesc, formats};
use half::{bf16, f16};

use super::block::{BlockProduct, BlockType, Gguf};
use super::float::{Float, FloatProduct, PairedBf16};
use super::{cost, run};
use crate::ops::kernel::{Call, Kernel};
use crate::simd::{IsaLevel, Simd, with_simd};

type Run = fn(Call) -> Result<(), Error>;

/// Plans a matmul with float or GGUF weights, batched or by expert.
pub(in crate::ops) fn plan(level: IsaLevel, signature: &Signature) -> Result<Kernel, Refusal> {
    let dtype = signature.inputs()[0].dtype();
    macro_rules! kernel_for_dtype {
        ($($(#[$doc:meta])* $variant:ident($id:literal, $name:literal, $block:ident, $bytes:literal),)*) => {
            match dtype {
                DType::F32 => run_float::<f32> as Run,
                DType::F16 => run_float::<f16>,
                DType::BF16 if with_simd!(level, |simd| simd.dots_bf16()) => run_float::<PairedBf16>,
                DType::BF16 => run_float::<bf16>,
                $(DType::$variant => run_quantized::<formats::$block>,)*
                found => return Err(Refusal::Type { operand: "the weights", found }),
            }
        };
    }
    Ok(Kernel::new(cost(signature), gyre_ops::block_formats!(kernel_for_dtype)).named(dtype.name()))
}

fn run_float<W: Float>(call: Call) -> Result<(), Error> {
    fn run_on<S: Simd, W: Float>(simd: S, call: Call) -> Result<(), Error> {
        // Being a constant, this keeps the BF16 kernels from being compiled for the levels that cannot run them.
        if const { W::IN_WORD > 1 && !S::MAY_DOT_BF16 } {
            unreachable!("the planner checked for the instruction");
        } else {
            run(&FloatProduct::<S, W>::new(simd, Batched::new(&call)), call)
        }
    }
    with_simd!(call.level, |simd| run_on::<_, W>(simd.floats(), call))
}

fn run_quantized<B: BlockType>(call: Call) -> Result<(), Error> {
    let source = Gguf::<B>::new(Batched::new(&call));
    with_simd!(call.level, |simd| run(&BlockProduct { simd, source }, call))
}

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
    fn new(call: &Call<'a, '_>) -> Self {
        let (descs, inputs) = (call.signature.inputs(), call.operands.inputs);
        Batched {
            weights: (&descs[0], inputs[0]),
            activations: (&descs[1], inputs[1]),
            expert_ids: descs.get(2).map(|ids| (ids, inputs[2])),
            inputs: descs[0].width(),
            outputs: descs[0].shape()[1],
            stride: descs[0].strides()[1],
        }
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
