//! The INT8 matmul fused with its epilogue.

use super::matmul_int8::MatMulInt8;
use super::*;

/// Turns each result `y` of [`Op::MatMulInt8`] into `(y * factor + shift) * gate + residual`, rounded after each
/// step as separate ops would round it. The operands that it has follow the matmul's, in that order.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Int8Epilogue {
    /// The matmul's rotation.
    pub group: Option<Group>,
    /// The matmul's.
    #[serde(default)]
    pub scales: Scales,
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
    /// Those of the matmul.
    pub matmul: &'a [T],
    pub shift: Option<&'a T>,
    pub gate: Option<&'a T>,
    pub residual: Option<&'a T>,
}

impl Int8Epilogue {
    /// The epilogue that changes nothing.
    pub fn none(group: Option<Group>) -> Self {
        Self { group, scales: Scales::USUAL, factor: None, shift: false, gate: false, residual: false }
    }

    /// The same for `op`, if that is a dense INT8 matmul.
    pub fn after(op: Op) -> Option<Self> {
        let (Op::MatMulInt8 { group } | Op::MatMulInt8With { group, .. }) = op else { return None };
        Some(Self { scales: Scales::of(op), ..Self::none(group) })
    }

    /// Names descriptions, addresses or anything else that there is one of for each input.
    pub fn inputs<'a, T>(&self, mut inputs: &'a [T]) -> Inputs<'a, T> {
        let [residual, gate, shift] =
            [self.residual, self.gate, self.shift].map(|has| has.then(|| inputs.split_off_last()).flatten());
        Inputs { matmul: inputs, shift, gate, residual }
    }

    /// The matmul of `signature`, without the epilogue.
    pub fn matmul(&self, signature: &Signature) -> Result<Signature, Refusal> {
        let inputs = self.inputs(signature.inputs()).matmul.to_vec();
        Signature::new(self.scales.op(self.group), inputs, *signature.output())
    }
}

impl Definition for Int8Epilogue {
    fn properties(&self) -> Properties {
        let is_int8 = self.scales.format == four_bit::WeightFormat::Int8;
        Properties::new(if is_int8 { "matmul_int8_epilogue" } else { "matmul_int4_epilogue" })
    }

    fn output(&self, inputs: &[TensorDesc], stated: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let Inputs { matmul, shift, gate, residual } = self.inputs(inputs);
        let output = self.scales.op(self.group).output(matmul, stated)?;
        let (n, values) = (output.width(), output.values());
        for (desc, name, count) in
            [(shift, "the shift", n), (gate, "the gate", n), (residual, "the residual", values)]
        {
            desc.map(|desc| desc.operand(name).f32_vector(count)).transpose()?;
        }
        Ok(output)
    }

    fn cost(&self, signature: &Signature) -> Cost {
        MatMulInt8 { group: self.group, scales: self.scales }.cost(signature)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let Inputs { matmul: operands, shift, gate, residual } = self.inputs(inputs);
        let matmul =
            MatMulInt8 { group: self.group, scales: self.scales }.reference_rows(operands, output.rows());
        Reference::rows(output, inputs[1].desc.width(), move |row| {
            let epilogue = |(column, y): (usize, f32)| {
                let y = self.factor.map_or(y, |factor| Function::Scale { factor, offset: 0.0 }.apply(y, y));
                let y = shift.map_or(y, |shift| y + shift.at::<f32>(column));
                let y = gate.map_or(y, |gate| y * gate.at::<f32>(column));
                residual.map_or(y, |residual| y + residual.at::<f32>(row * output.width() + column))
            };
            matmul(row).into_iter().enumerate().map(epilogue).collect()
        })
    }
}
