//! The least work that a device must do for a signature, which places it on the roofline.

use super::Signature;
use crate::formats::DType;
use crate::tensor::TensorDesc;

/// What a step costs, whatever kernel runs it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    /// Each byte that is read or written, once.
    pub bytes: f64,
    /// Two for each multiply-add of a matmul, an attention or a convolution. Masked keys count too.
    pub operations: f64,
    /// Whether the operations may run on 8-bit integers.
    pub is_integer: bool,
}

impl Cost {
    /// The cost of `signature`.
    pub fn of(signature: &Signature) -> Self {
        signature.definition(|op| op.cost(signature))
    }

    /// A broadcast spans fewer bytes than it has values, and a view with gaps spans more.
    pub(super) fn bytes(desc: &TensorDesc) -> f64 {
        desc.span().min(desc.row_bytes().saturating_mul(desc.rows())) as f64
    }

    pub(super) fn operand_bytes(signature: &Signature) -> f64 {
        signature.inputs().iter().chain(signature.outputs()).map(Self::bytes).sum()
    }

    pub(super) fn memory_bound(bytes: f64) -> Self {
        Self { bytes, operations: 0.0, is_integer: false }
    }

    /// `dots` dot products of length `k` with the weights in the first input.
    pub(super) fn matmul(signature: &Signature, dots: usize, k: usize) -> Self {
        let is_integer = !DType::FLOAT_WEIGHTS.contains(&signature.inputs()[0].dtype());
        Self { bytes: Self::operand_bytes(signature), operations: 2.0 * dots as f64 * k as f64, is_integer }
    }

    /// Leaves out the experts in `weights` that uniform routing of `rows` rows is expected not to read.
    pub(super) fn without_idle_experts(self, weights: &[TensorDesc], rows: usize) -> Self {
        let idle =
            |it: &TensorDesc| Self::bytes(it) * (1.0 - 1.0 / it.shape()[2].max(1) as f64).powf(rows as f64);
        Self { bytes: self.bytes - weights.iter().map(idle).sum::<f64>(), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Op;

    fn cost(op: Op, inputs: &[(DType, &[usize])]) -> Cost {
        let inputs: Vec<_> =
            inputs.iter().map(|&(dtype, shape)| TensorDesc::contiguous(dtype, shape).unwrap()).collect();
        Cost::of(&Signature::with_outputs(op, inputs, &[]).unwrap())
    }

    #[test]
    fn only_what_an_op_touches_counts() {
        let (row, weights) = ((DType::F32, &[64][..]), (DType::Q8_0, &[64, 10][..]));
        let dense = Cost { bytes: 680.0 + 256.0 + 40.0, operations: 1280.0, is_integer: true };
        assert_eq!(cost(Op::MatMul, &[weights, row]), dense);
        let one_of_four = cost(Op::MatMulId, &[(DType::Q8_0, &[64, 10, 4]), row, (DType::I32, &[1])]);
        assert_eq!(one_of_four, Cost { bytes: dense.bytes + 4.0, ..dense });
        assert_eq!(cost(Op::GetRows, &[weights, (DType::I32, &[2])]).bytes, 2.0 * (68.0 + 256.0));
    }
}
