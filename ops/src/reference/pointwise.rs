//! A [`Pointwise`], one row and one term at a time.

use super::{arithmetic, moves, quantized};
use crate::convrot::Packed;
use crate::pointwise::{Output, Pointwise, Term};
use crate::{DType, Signature};

/// Evaluates the formula of `signature` on the inputs that it reads. `results` has the output first.
///
/// # Panics
///
/// If the signature has no formula, an operand is missing, or a slice is shorter than its tensor's span.
pub fn run_pointwise(signature: &Signature, inputs: &[&[u8]], results: &mut [&mut [u8]]) {
    let formula = signature.pointwise().expect("the signature is a formula's");
    let (width, rows) = (formula.width(), formula.rows());
    for row in 0..rows {
        let terms = evaluate(formula, signature, inputs, row);
        for ((sink, desc), bytes) in formula.outputs.iter().zip(signature.results()).zip(&mut *results) {
            let values = &terms[sink.term()];
            match *sink {
                Output::Store { walk, .. } => {
                    let items = moves::encode(desc.dtype(), values);
                    for (column, item) in items.chunks(desc.dtype().block_bytes()).enumerate() {
                        bytes[walk.at(&formula.axes, row * width + column)..][..item.len()]
                            .copy_from_slice(item);
                    }
                }
                Output::Pack { group, .. } => {
                    let (codes, scale) = quantized(values.clone(), Some(group));
                    let scales = Packed { depth: width, rows }.scales_offset();
                    bytes[row * width..][..width].copy_from_slice(bytemuck::cast_slice(&codes));
                    bytes[rows * width..scales].fill(0);
                    bytes[scales + 4 * row..][..4].copy_from_slice(&scale.to_ne_bytes());
                }
            }
        }
    }
}

fn evaluate(formula: &Pointwise, signature: &Signature, inputs: &[&[u8]], row: usize) -> Vec<Vec<f32>> {
    let width = formula.width();
    let decode = |dtype: DType, bytes: &[u8]| {
        let mut value = [0.0];
        dtype.decode(&bytes[..dtype.block_bytes()], &mut value);
        value[0]
    };
    let mean =
        |values: &[f32], power| values.iter().map(|&x| f64::from(x).powi(power)).sum::<f64>() / width as f64;
    let mut terms: Vec<Vec<f32>> = Vec::new();
    for term in &formula.terms {
        let values = match *term {
            Term::Load { input, walk } => {
                let places = (row * width..(row + 1) * width).map(|point| walk.at(&formula.axes, point));
                places.map(|at| decode(signature.inputs()[input].dtype(), &inputs[input][at..])).collect()
            }
            Term::Map { function, x, y } => {
                terms[x].iter().zip(&terms[y]).map(|(&x, &y)| arithmetic::apply(function, x, y)).collect()
            }
            Term::Round { to, x } => terms[x].iter().map(|&x| decode(to, &moves::encode(to, &[x]))).collect(),
            Term::Mean { x } => vec![mean(&terms[x], 1) as f32; width],
            Term::InverseRms { x, epsilon } => {
                vec![(mean(&terms[x], 2) + f64::from(epsilon)).sqrt().recip() as f32; width]
            }
        };
        terms.push(values);
    }
    terms
}
