//! The fused linear layer, as its parts one after another.

use super::{Tensor, arithmetic, matrix_times_row};
use crate::linear::{Epilogue, Inputs};
use crate::{Function, Linear, Op, Reduction, matmul};

/// Row `row` of one matrix's product, with its bias.
pub(super) fn matmul_row(layer: Linear, inputs: &[Tensor<'_>], matrix: usize, row: usize) -> Vec<f32> {
    let Inputs { weights, activations, norm_weights, biases, expert_ids, .. } =
        layer.inputs(inputs).expect("the signature is valid");
    let [_, columns, experts, _] = weights[matrix].desc.shape();
    let (expert, source) = expert_ids.map_or((Some(0), row), |ids| {
        let expert = matmul::index_below(experts, ids.desc, ids.bytes, row);
        (expert, matmul::expert_input(activations.desc, ids.desc, row))
    });
    let x = match layer.norm.zip(norm_weights) {
        Some((epsilon, factors)) => {
            let normed = arithmetic::row(Op::Reduce(Reduction::RmsNorm { epsilon }), &[*activations], source);
            map(Function::Mul, normed, &factors.row(0))
        }
        None => activations.row(source),
    };
    let y = expert.map_or_else(|| vec![0.0; columns], |expert| matrix_times_row(weights[matrix], expert, &x));
    match biases.get(matrix) {
        Some(bias) => map(Function::Add, y, &bias.row(0)),
        None => y,
    }
}

pub(super) fn row(layer: Linear, inputs: &[Tensor<'_>], row: usize) -> Vec<f32> {
    let Inputs { activations, residual, .. } = layer.inputs(inputs).expect("the signature is valid");
    let product = |matrix, row| matmul_row(layer, inputs, matrix, row);
    match (layer.epilogue, residual) {
        (Epilogue::Stacked(_), _) => (0..layer.matrices())
            .flat_map(|matrix| (0..activations.desc.rows()).flat_map(move |row| product(matrix, row)))
            .collect(),
        (Epilogue::Gated(function), _) => map(Function::Gated(function), product(0, row), &product(1, row)),
        (_, Some(residual)) => map(Function::Add, product(0, row), &residual.row(row)),
        (_, None) => product(0, row),
    }
}

fn map(function: Function, x: Vec<f32>, y: &[f32]) -> Vec<f32> {
    x.into_iter().zip(y).map(|(x, &y)| arithmetic::apply(function, x, y)).collect()
}
