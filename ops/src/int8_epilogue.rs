//! The INT8 linear layer with the arithmetic that follows it.

use crate::{DType, Group, Op, Refusal, Signature, TensorDesc};

/// Turns each result `y` of [`Op::MatMulInt8`] into `(y * factor + shift) * gate + residual`, rounded after each
/// step as separate ops would round it. The operands that it has follow the product's, in that order.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Int8Epilogue {
    /// The product's.
    pub group: Option<Group>,
    /// Multiplies every result. As a scale op does, it turns -0 into 0.
    pub factor: Option<f32>,
    /// Whether there are N F32 values to add.
    pub shift: bool,
    /// Whether there are N F32 values to multiply by.
    pub gate: bool,
    /// Whether there is a contiguous F32 tensor as large as the result to add.
    pub residual: bool,
}

/// The operands of an [`Int8Epilogue`] by name.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the epilogue documents them")]
pub struct Inputs<'a, T> {
    /// Those of [`Op::MatMulInt8`].
    pub product: &'a [T],
    pub shift: Option<&'a T>,
    pub gate: Option<&'a T>,
    pub residual: Option<&'a T>,
}

impl Int8Epilogue {
    /// The one that changes nothing.
    pub fn none(group: Option<Group>) -> Self {
        Self { group, factor: None, shift: false, gate: false, residual: false }
    }

    /// Names descriptions, addresses or anything else that there is one of for each input.
    pub fn inputs<'a, T>(&self, mut inputs: &'a [T]) -> Inputs<'a, T> {
        let [residual, gate, shift] =
            [self.residual, self.gate, self.shift].map(|has| has.then(|| inputs.split_off_last()).flatten());
        Inputs { product: inputs, shift, gate, residual }
    }

    /// The product of `signature` alone.
    pub fn product(&self, signature: &Signature) -> Result<Signature, Refusal> {
        let inputs = self.inputs(signature.inputs()).product.to_vec();
        Signature::new(Op::MatMulInt8 { group: self.group }, inputs, *signature.output())
    }

    pub(crate) fn output(
        &self,
        inputs: &[TensorDesc],
        unpacked: Option<[usize; 4]>,
    ) -> Result<TensorDesc, Refusal> {
        let Inputs { product, shift, gate, residual } = self.inputs(inputs);
        let output = Op::MatMulInt8 { group: self.group }.output(product, unpacked)?;
        let (columns, values) = (output.width(), output.values());
        for (desc, name, count) in
            [(shift, "the shift", columns), (gate, "the gate", columns), (residual, "the residual", values)]
        {
            desc.map(|desc| desc.operand(name).typed(&[DType::F32])?.counting(count)?.contiguous())
                .transpose()?;
        }
        Ok(output)
    }
}
