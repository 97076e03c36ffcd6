//! A sum of outer products, which is a matmul of transposed operands.

use super::*;

// | `out_prod` | a, b | |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("out_prod", |_| Ok(Op::OutProd))];

pub(super) struct OutProd;

impl Definition for OutProd {
    fn properties(&self) -> Properties {
        Properties::new("out_prod").tolerance(F32_ACCUMULATION)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [a, b] = exactly(inputs)?;
        let ([n, k, ..], [m, _, planes, volumes]) = (a.shape(), b.shape());
        a.operand("the first factor")
            .typed(&[DType::F32])?
            .contiguous_rows()?
            .tiling([n, k, planes, volumes])?;
        b.operand("the second factor").typed(&[DType::F32])?.shaped([m, k, planes, volumes])?;
        Refusal::check_layout(k > 0, "the first factor", "at least one row tall")?;
        TensorDesc::contiguous(DType::F32, &[n, m, planes, volumes])
    }

    fn cost(&self, signature: &Signature) -> Cost {
        Cost::matmul(signature, signature.output().values(), signature.inputs()[0].shape()[1])
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let ([a, b], k, m) = ([inputs[0], inputs[1]], inputs[0].desc.shape()[1], output.shape()[1]);
        Reference::rows(output, 2 * k, move |row| {
            let (matrix, mut sums) = (matmul::batch_matrix(a.desc, &output, row), vec![0.0; output.width()]);
            for step in 0..k {
                let offset = b.desc.row_offset(row / m * k + step) + row % m * b.desc.strides()[0];
                let factor = f64::from(b.at::<f32>(offset / size_of::<f32>()));
                sums.iter_mut()
                    .zip(a.row(matrix * k + step))
                    .for_each(|(sum, value)| *sum += factor * f64::from(value));
            }
            sums.into_iter().map(|sum| sum as f32).collect()
        })
    }
}
