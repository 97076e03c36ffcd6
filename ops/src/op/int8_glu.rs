//! Gate and up as INT8 matmuls of the same packed activations, fused with their GLU.

use super::matmul_int8::MatMulInt8;
use super::*;

const MATMUL: MatMulInt8 = MatMulInt8 { group: None, scales: Scales::USUAL };

/// `function(gate) * up`. Its inputs are those of the gate's [`Op::MatMulInt8`], and then those of up's without the
/// activations.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Int8Glu {
    /// Of the gate.
    pub function: Unary,
}

impl Int8Glu {
    /// The inputs of each matmul, as descriptions, addresses or data.
    pub fn inputs<T: Copy>(inputs: &[T]) -> Result<[Vec<T>; 2], Refusal> {
        if ![5, 7].contains(&inputs.len()) {
            return Err(Refusal::InputCount { expected: "5 or 7", found: inputs.len() });
        }
        let (gate, up) = inputs.split_at(inputs.len().div_ceil(2));
        Ok([gate.to_vec(), [&[up[0], gate[1]], &up[1..]].concat()])
    }
}

impl Definition for Int8Glu {
    fn properties(&self) -> Properties {
        Properties::new("matmul_int8_glu").tolerance(FEW_ROUNDINGS)
    }

    fn output(&self, inputs: &[TensorDesc], stated: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [gate, up] = Self::inputs(inputs)?;
        let output = MATMUL.output(&gate, stated)?;
        gate[1].operand("the activations").typed(&[DType::I8])?;
        up[0].operand("the second weights").shaped(gate[0].shape())?;
        MATMUL.output(&up, stated).map(|_| output)
    }

    fn cost(&self, signature: &Signature) -> Cost {
        Cost::matmul(signature, 2 * signature.output().values(), signature.inputs()[0].width())
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let both = Self::inputs(inputs)
            .expect("the signature is valid")
            .map(|inputs| MATMUL.reference_rows(&inputs, output.rows()));
        Reference::rows(output, 2 * inputs[0].desc.width(), move |row| {
            let [gate, up] = both.each_ref().map(|row_of| row_of(row));
            Function::Gated(self.function).apply_to_rows(&gate, &up)
        })
    }
}
