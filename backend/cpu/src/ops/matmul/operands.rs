//! The operands of a matmul with float or GGUF weights, batched or by expert.

use bytemuck::Pod;
use gyre_ops::matmul::{batch_matrix, expert_input, index_below};

use super::*;

type Operand<'a> = (&'a TensorDesc, &'a [u8]);

/// The inputs of [`gyre_ops::Op::MatMul`] or of [`gyre_ops::Op::MatMulId`].
#[derive(Clone, Copy)]
pub(super) struct MatmulOperands<'a> {
    weights: Operand<'a>,
    activations: Operand<'a>,
    expert_ids: Option<Operand<'a>>,
    k: usize,
    n: usize,
    /// Bytes between rows of weights.
    stride: usize,
}

impl<'a> MatmulOperands<'a> {
    pub(super) fn new(call: &Call<'a, '_>) -> Self {
        let (descs, inputs) = (call.signature.inputs(), call.operands.inputs);
        MatmulOperands {
            weights: (&descs[0], inputs[0]),
            activations: (&descs[1], inputs[1]),
            expert_ids: descs.get(2).map(|ids| (ids, inputs[2])),
            k: descs[0].width(),
            n: descs[0].shape()[1],
            stride: descs[0].strides()[1],
        }
    }

    #[inline(always)]
    pub(super) fn k(&self) -> usize {
        self.k
    }

    #[inline(always)]
    pub(super) fn n(&self) -> usize {
        self.n
    }

    /// As [`super::driver::Matmul::matrix`]. A matrix is identified by its byte offset, so finding a row takes no
    /// division.
    pub(super) fn matrix(&self, row: usize) -> Option<usize> {
        let weights = self.weights.0;
        let index = match self.expert_ids {
            Some((desc, ids)) => index_below(weights.shape()[2], desc, ids, row)?,
            None => batch_matrix(weights, self.activations.0, row),
        };
        Some(weights.row_offset(index * self.n()))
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

    /// The weights of one output column, which are `count` values or blocks.
    #[inline(always)]
    pub(super) fn weights<T: Pod>(&self, matrix: usize, column: usize, count: usize) -> &'a [T] {
        cast_slice(&self.weights.1[matrix + column * self.stride..][..count * size_of::<T>()])
    }
}
