//! The exact INT8 matmul of ConvRot, for a mixture of experts.

use super::convrot::{MAX_DEPTH, quantized};
use super::*;

pub(super) struct MatMulIdInt8 {
    pub group: Group,
}

impl Definition for MatMulIdInt8 {
    fn properties(&self) -> Properties {
        Properties::new("matmul_id_int8")
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [weights, activations, ids, scales] = exactly(inputs)?;
        weights.operand("the weights").typed(&[DType::I8])?.contiguous()?.wide()?;
        Refusal::check_limit("the width of an INT8 row", weights.width(), MAX_DEPTH)?;
        Refusal::check_width(weights.width(), self.group.size())?;
        scales.operand("the weight scales").f32_vector(weights.rows())?;
        activations.operand("the activations").contiguous()?;
        matmul::expert_output(weights, activations, ids)
    }

    fn cost(&self, signature: &Signature) -> Cost {
        matmul::MatMulId.cost(signature)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let (weights, x, ids, scales) = (inputs[0], inputs[1], inputs[2], inputs[3]);
        Reference::rows(output, x.desc.width(), move |row| {
            let expert = matmul::index_below(weights.desc.shape()[2], ids.desc, ids.bytes, row);
            let (quants, scale) =
                quantized(x.row(matmul::expert_input(x.desc, ids.desc, row)), Some(self.group));
            matmul_int8::matvec(weights, Some(scales), expert, &quants, scale)
        })
    }
}
