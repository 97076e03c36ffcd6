//! Matrix products, and the packing of their activations.

use gyre_ops::{DType, Group, Op, Refusal};

use super::Node;
use crate::ggml::abi::{
    GGML_HINT_SRC0_IS_HADAMARD, GGML_PREC_BF16, GGML_PREC_F16, GGML_PREC_F32, GGML_PREC_Q4, GGML_PREC_Q8,
};

pub fn quantize_convrot(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the activations")?;
    Ok(Op::QuantizeConvRot { group: group(node.integer(0))? })
}

pub fn mul_mat(node: &mut Node) -> Result<Op, Refusal> {
    let weights = node.input(0, "the weights")?;
    let activations = node.input(1, "the activations")?;
    // A precision is the least that the host will take. Our sums are exact or F32, of 8-bit activations.
    node.allow(0, "the precision of the sums", &[GGML_PREC_F32, GGML_PREC_BF16, GGML_PREC_F16])?;
    node.allow(1, "the hint", &[GGML_HINT_SRC0_IS_HADAMARD])?;
    node.allow(3, "the precision of the activations", &[GGML_PREC_Q8, GGML_PREC_Q4])?;
    if weights.dtype()? != DType::I8 {
        return Ok(Op::MatMul);
    }

    node.input(2, "the weight scale")?;
    node.optional_input(3);
    let size = node.integer(2);
    // Only their type tells that activations are packed: the scheduler's copy of them has no op.
    let rotates = size != 0 && activations.dtype()? != DType::I8;
    Ok(Op::MatMulInt8 { group: rotates.then(|| group(size)).transpose()? })
}

fn group(size: i32) -> Result<Group, Refusal> {
    Group::new(size.cast_unsigned() as usize)
}
