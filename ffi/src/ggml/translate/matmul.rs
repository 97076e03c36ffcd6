//! Matmuls, the packing of their activations, and `GET_ROWS`.

use super::*;
use crate::ggml::abi::{GGML_HINT_SRC0_IS_HADAMARD, GGML_PREC_Q4, GGML_PREC_Q8};

pub const OPS: Ops = &[
    ("GET_ROWS", get_rows),
    ("MUL_MAT", mul_mat),
    ("MUL_MAT_ID", mul_mat_id),
    ("QUANTIZE_I8_CONVROT", quantize_convrot),
];

fn quantize_convrot(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the activations")?;
    Ok(Op::QuantizeConvRot { group: group(node.integer(0))? })
}

fn mul_mat(node: &mut Node) -> Result<Op, Refusal> {
    let weights = node.input(0, "the weights")?;
    let activations = node.input(1, "the activations")?;
    allow_precisions(node, weights.dtype()?)?;
    node.allow(1, "the hint", &[GGML_HINT_SRC0_IS_HADAMARD])?;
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

fn mul_mat_id(node: &mut Node) -> Result<Op, Refusal> {
    let weights = node.input(0, "the weights")?;
    node.input(1, "the activations")?;
    node.input(2, "the expert ids")?;
    allow_precisions(node, weights.dtype()?)?;
    Ok(Op::MatMulId)
}

fn get_rows(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the table", "the row indices"])?;
    Ok(Op::GetRows)
}

/// A precision is the lowest that the host accepts. Our accumulators are exact or F32, and our activations have the
/// type of float weights, which for FP8 is F16 or BF16, or else 8 bits.
fn allow_precisions(node: &mut Node, weights: DType) -> Result<(), Refusal> {
    const DESCENDING: [i32; 5] = [GGML_PREC_F32, GGML_PREC_BF16, GGML_PREC_F16, GGML_PREC_Q8, GGML_PREC_Q4];
    node.allow(0, "the precision of the accumulators", &[GGML_PREC_F32, GGML_PREC_BF16, GGML_PREC_F16])?;
    let ours = match weights {
        DType::F32 => 0,
        DType::BF16 => 1,
        DType::F16 | DType::F8_E4M3 | DType::F8_E5M2 => 2,
        _ => 3,
    };
    node.allow(3, "the precision of the activations", &DESCENDING[ours..])
}

pub fn group(size: i32) -> Result<Group, Refusal> {
    Group::new(size.cast_unsigned() as usize)
}
