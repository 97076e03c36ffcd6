//! Matmul with float or block weights, dense and for a mixture of experts.

pub use super::get_rows::table_row;
use super::*;

fn check_weights(weights: &TensorDesc) -> Result<(), Refusal> {
    let types = if weights.dtype().is_block() { DType::BLOCKS } else { DType::FLOAT_WEIGHTS };
    weights.operand("the weights").typed(types)?.contiguous_rows()?.wide().map(drop)
}

/// The index at position `at` of an I32 tensor with contiguous rows, if it is one of `0..count`.
pub fn index_below(count: usize, desc: &TensorDesc, bytes: &[u8], at: usize) -> Option<usize> {
    let offset = desc.row_offset(at / desc.width()) + at % desc.width() * size_of::<i32>();
    let index: i32 = bytemuck::pod_read_unaligned(&bytes[offset..][..size_of::<i32>()]);
    usize::try_from(index).ok().filter(|&index| index < count)
}

/// Which matrix of weights gives row `row` of [`Op::MatMul`].
pub fn batch_matrix(weights: &TensorDesc, activations: &TensorDesc, row: usize) -> usize {
    let [_, _, weight_planes, weight_volumes] = weights.shape();
    let [_, rows, planes, volumes] = activations.shape();
    let plane = row / rows % planes / (planes / weight_planes);
    let volume = row / (rows * planes) / (volumes / weight_volumes);
    volume * weight_planes + plane
}

/// Which row of activations gives row `row` of [`Op::MatMulId`].
pub fn expert_input(activations: &TensorDesc, ids: &TensorDesc, row: usize) -> usize {
    let inputs = activations.shape()[1];
    row / ids.width() * inputs + row % inputs
}

pub(super) fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Matrix `matrix` of `weights` times `x`. No matrix gives zeros.
pub(super) fn matvec(weights: Tensor<'_>, matrix: Option<usize>, x: &[f32]) -> Vec<f32> {
    let n = weights.desc.shape()[1];
    (0..n)
        .map(|column| matrix.map_or(0.0, |matrix| dot(&weights.row(matrix * n + column), x) as f32))
        .collect()
}

// | `matmul` | weights, activations | |
// | `matmul_id` | weights, activations, expert ids | |
pub(super) const CONSTRUCTORS: &[Constructor] =
    &[("matmul", |_| Ok(Op::MatMul)), ("matmul_id", |_| Ok(Op::MatMulId))];

pub(super) struct MatMul;

impl Definition for MatMul {
    fn properties(&self) -> Properties {
        Properties::new("matmul").tolerance(F32_ACCUMULATION)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [weights, activations] = exactly(inputs)?;
        let [k, n, weight_planes, weight_volumes] = weights.shape();
        let [_, m, planes, volumes] = activations.shape();
        check_weights(&weights)?;
        let types: &[_] = if weights.dtype().is_block() { &[DType::F32] } else { DType::FLOATS };
        let rule = activations.operand("the activations").typed(types)?.contiguous_rows()?;
        rule.shaped([k, m, planes, volumes])?;
        let is_even = planes.is_multiple_of(weight_planes) && volumes.is_multiple_of(weight_volumes);
        Refusal::check_layout(is_even, "the activations", "batched in a multiple of the weights' batches")?;
        TensorDesc::contiguous(DType::F32, &[n, m, planes, volumes])
    }

    fn cost(&self, signature: &Signature) -> Cost {
        Cost::matmul(signature, signature.output().values(), signature.inputs()[0].width())
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let (weights, x) = (inputs[0], inputs[1]);
        Reference::rows(output, x.desc.width(), move |row| {
            matvec(weights, Some(batch_matrix(weights.desc, x.desc, row)), &x.row(row))
        })
    }
}

/// The shape rule of a matmul by experts, whatever the type of their weights.
pub(super) fn expert_output(
    weights: TensorDesc,
    activations: TensorDesc,
    ids: TensorDesc,
) -> Result<TensorDesc, Refusal> {
    let [k, n, experts, _] = weights.shape();
    let [used, tokens, ..] = ids.shape();
    let token_rows = activations.shape()[1];
    weights.operand("the weights").shaped([k, n, experts, 1])?;
    ids.operand("the expert ids").typed(&[DType::I32])?.contiguous_rows()?.shaped([used, tokens, 1, 1])?;
    let rule = activations.operand("the activations").typed(&[DType::F32])?.contiguous_rows()?;
    rule.shaped([k, token_rows, tokens, 1])?;
    let is_even = used.is_multiple_of(token_rows);
    Refusal::check_layout(is_even, "the activations", "shared evenly among a token's experts")?;
    TensorDesc::contiguous(DType::F32, &[n, used, tokens])
}

pub(super) struct MatMulId;

impl Definition for MatMulId {
    fn properties(&self) -> Properties {
        Properties::new("matmul_id").tolerance(F32_ACCUMULATION)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [weights, activations, ids] = exactly(inputs)?;
        check_weights(&weights)?;
        expert_output(weights, activations, ids)
    }

    fn cost(&self, signature: &Signature) -> Cost {
        MatMul.cost(signature).without_idle_experts(&signature.inputs()[..1], signature.output().rows())
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let (weights, x, ids) = (inputs[0], inputs[1], inputs[2]);
        Reference::rows(output, x.desc.width(), move |row| {
            let expert = index_below(weights.desc.shape()[2], ids.desc, ids.bytes, row);
            matvec(weights, expert, &x.row(expert_input(x.desc, ids.desc, row)))
        })
    }
}
