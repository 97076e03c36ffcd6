//! Attention whose two matmuls may run on eight-bit integers.

use super::*;

/// [`Attention`] with no option but its scale, and with the same inputs.
pub(super) struct AttentionInt8(pub Attention);

impl Definition for AttentionInt8 {
    fn properties(&self) -> Properties {
        // Rounding four operands to eight bits leaves about 1.7% of noise on normal data. The worst of many outputs is
        // five deviations off, and the largest of a row may be only 1.5 times a typical one.
        Properties::new("attention_int8").tolerance(6e-2)
    }

    fn output(&self, inputs: &[TensorDesc], stated: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        self.0.output(inputs, stated)
    }

    fn cost(&self, signature: &Signature) -> Cost {
        Cost { is_integer: true, ..self.0.cost(signature) }
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        self.0.reference(inputs, output)
    }
}
