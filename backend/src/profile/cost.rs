//! The least that a device must do for a signature.

use gyre_ops::{DType, Op, Signature, TensorDesc};

/// What a step costs, whatever kernel runs it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    /// Each byte that is read or written, once.
    pub bytes: f64,
    /// Two for each multiply-add of a product, an attention or a convolution. Masked keys count too.
    pub operations: f64,
    /// Whether those may be of 8-bit integers.
    pub is_integer: bool,
}

/// A broadcast spans fewer bytes than it has values, and a view with gaps spans more.
fn bytes(desc: &TensorDesc) -> f64 {
    desc.span().min(desc.row_bytes().saturating_mul(desc.rows())) as f64
}

/// The share of `experts` that `choices` even choices are expected to touch.
fn touched(experts: usize, choices: usize) -> f64 {
    1.0 - (1.0 - 1.0 / experts.max(1) as f64).powf(choices as f64)
}

impl Cost {
    /// The cost of `signature`.
    pub fn of(signature: &Signature) -> Self {
        let (inputs, output) = (signature.inputs(), signature.output());
        let all = inputs.iter().chain([output]).map(bytes).sum();
        let moving = |bytes| Self { bytes, operations: 0.0, is_integer: false };
        // `results` dot products of `depth`, with `weights` of which experts may leave some unread.
        let product = |results: usize, depth: usize, weights: &[TensorDesc], has_experts: bool| {
            let unread = |it: &TensorDesc| bytes(it) * (1.0 - touched(it.shape()[2], output.rows()));
            Self {
                bytes: all - if has_experts { weights.iter().map(unread).sum() } else { 0.0 },
                operations: 2.0 * results as f64 * depth as f64,
                is_integer: !DType::FLOATS.contains(&weights[0].dtype()),
            }
        };
        let depth = inputs.first().map_or(0, TensorDesc::width);
        match signature.op() {
            Op::MatMul | Op::MatMulInt8 { .. } | Op::MatMulInt8With { .. } | Op::Int8Epilogue(_) => {
                product(output.values(), depth, &inputs[..1], false)
            }
            Op::MatMulId => product(output.values(), depth, &inputs[..1], true),
            Op::W4a8(layer) => product(output.values(), 2 * depth, &[inputs[0], inputs[2]], layer.experts),
            Op::Linear(layer) => {
                let weights = &inputs[..layer.matrices()];
                let rows = if layer.experts { output.rows() } else { inputs[weights.len()].rows() };
                product(
                    rows * weights.iter().map(|it| it.shape()[1]).sum::<usize>(),
                    depth,
                    weights,
                    layer.experts,
                )
            }
            Op::Attention(op) => {
                let table = op.inputs(inputs).ok().and_then(|inputs| inputs.page_table.zip(op.page_size));
                let keys = table.map_or(inputs[1].shape()[1], |(table, page)| table.width() * page.get());
                let operations = 2.0 * output.rows() as f64 * keys as f64 * (depth + output.width()) as f64;
                Self { operations, ..moving(all) }
            }
            Op::Convolution(_) => {
                product(output.values(), inputs[0].shape()[..3].iter().product(), &inputs[..1], false)
            }
            // Each key and value goes to one row of its cache, as a half.
            Op::RopeCache(_) => {
                let caches: f64 = inputs[inputs.len() - 2..].iter().map(bytes).sum();
                moving(all - caches + (bytes(&inputs[1]) + bytes(&inputs[2])) / 2.0)
            }
            // An operand may be a whole tensor of which the formula reads a part.
            Op::Pointwise => {
                let points = signature.pointwise().map_or(0, |formula| formula.width() * formula.rows());
                let read = |desc: &TensorDesc| bytes(desc).min((points * desc.dtype().block_bytes()) as f64);
                moving(inputs.iter().map(read).sum::<f64>() + bytes(output))
            }
            Op::GetRows => moving(bytes(output) + (inputs[0].row_bytes() * output.rows()) as f64),
            Op::SetRows | Op::SetDistinctRows => {
                moving(bytes(&inputs[0]) + (output.row_bytes() * inputs[0].rows()) as f64)
            }
            _ => moving(all),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cost(op: Op, inputs: &[(DType, &[usize])]) -> Cost {
        let inputs: Vec<_> =
            inputs.iter().map(|&(dtype, shape)| TensorDesc::contiguous(dtype, shape).unwrap()).collect();
        let output = op.output(&inputs, None).unwrap();
        Cost::of(&Signature::new(op, inputs, output).unwrap())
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
