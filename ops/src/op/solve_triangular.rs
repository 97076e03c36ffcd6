//! Forward substitution, which BLAS calls TRSM.

use super::*;

// | `solve_triangular` | matrices, right-hand sides | |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("solve_triangular", |_| Ok(Op::SolveTriangular))];

pub(super) struct SolveTriangular;

impl Definition for SolveTriangular {
    fn properties(&self) -> Properties {
        // This holds for a well-conditioned matrix.
        Properties::new("solve_triangular").tolerance(F32_ACCUMULATION)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [a, b] = exactly(inputs)?;
        let [_, n, planes, volumes] = b.shape();
        a.operand("the matrices").typed(&[DType::F32])?.contiguous()?.shaped([n, n, planes, volumes])?;
        b.operand("the right-hand sides").typed(&[DType::F32])?.contiguous()?;
        b.compacted()
    }

    fn cost(&self, signature: &Signature) -> Cost {
        Cost::matmul(signature, signature.output().values(), signature.inputs()[0].width().div_ceil(2))
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        Reference::whole(move |outputs| {
            let mut solved: Vec<Vec<f64>> = Vec::new();
            for row in 0..output.rows() {
                solved.truncate(row % output.shape()[1]);
                let factors = inputs[0].row(row);
                let solve = |(column, value): (usize, f32)| {
                    let known = solved.iter().zip(&factors).map(|(x, &factor)| x[column] * f64::from(factor));
                    (f64::from(value) - known.sum::<f64>()) / f64::from(factors[solved.len()])
                };
                let x: Vec<f64> = inputs[1].row(row).into_iter().enumerate().map(solve).collect();
                outputs[0].set_row(row, &x.iter().map(|&value| value as f32).collect::<Vec<_>>());
                solved.push(x);
            }
        })
    }
}
