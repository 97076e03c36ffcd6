//! Every op that is an INT8 layer, in one form.

use gyre_ops::convrot::MatMulInputs;
use gyre_ops::four_bit::{Codebook, WeightFormat};
use gyre_ops::linear::Epilogue;
use gyre_ops::{Group, Int8Epilogue, Int8Glu};

use super::*;

/// `T` is a description, an address or anything else that there is one of for each input.
pub(in crate::ops::matmul) struct Layer<T> {
    pub group: Option<Group>,
    pub epilogue: Epilogue,
    /// One for each matrix. There may be no scales, and no biases.
    pub weights: Vec<T>,
    pub scales: Vec<T>,
    pub biases: Vec<T>,
    pub has_four_bits: bool,
    pub codebook: Option<Codebook<T>>,
    pub activations: T,
    /// For activations that are plain I8 rows.
    pub row_scales: Option<T>,
    /// The epsilon and the weights.
    pub norm: Option<(f32, T)>,
    pub expert_ids: Option<T>,
    /// The rest are those of an [`Int8Epilogue`].
    pub factor: Option<f32>,
    pub shift: Option<T>,
    pub gate: Option<T>,
    pub residual: Option<T>,
}

impl Layer<TensorDesc> {
    /// Four-bit weights are described as they are once expanded.
    pub fn to_plan(signature: &Signature) -> Result<Self, Refusal> {
        let mut layer = Self::of(signature.op(), signature.inputs())?;
        if layer.has_four_bits {
            let weights = &mut layer.weights[0];
            Refusal::check_layout(weights.alignment() >= 8, "four-bit weights", "aligned to 8 bytes")?;
            *weights = TensorDesc::contiguous(DType::I8, &[layer.activations.width(), weights.rows()])?;
        }
        Ok(layer)
    }
}

impl<T: Copy> Layer<T> {
    pub fn of(op: Op, inputs: &[T]) -> Result<Self, Refusal> {
        if let Some(epilogue) = Int8Epilogue::after(op) {
            return Self::of_one_matrix(epilogue, inputs);
        }
        match op {
            Op::Int8Epilogue(epilogue) => Self::of_one_matrix(epilogue, inputs),
            Op::Int8Glu(Int8Glu { function }) => {
                let of_matmul = |inputs: Vec<T>| Self::of(Op::MatMulInt8 { group: None }, &inputs);
                let [gate, up] = Int8Glu::inputs(inputs)?.map(of_matmul);
                let (mut layer, up) = (Self { epilogue: Epilogue::Gated(function), ..gate? }, up?);
                layer.weights.extend(up.weights);
                layer.scales.extend(up.scales);
                layer.biases.extend(up.biases);
                Ok(layer)
            }
            Op::Linear(layer) => Self::of_linear(layer, inputs),
            op => {
                let layer = gyre_ops::Linear::of_matmul(op).ok_or(Refusal::Op { name: op.name().into() })?;
                Self::of_linear(layer, inputs)
            }
        }
    }

    fn of_one_matrix(epilogue: Int8Epilogue, inputs: &[T]) -> Result<Self, Refusal> {
        let fused = epilogue.inputs(inputs);
        let MatMulInputs { weights, activations, row_scales, weight_scales, codebook, bias } =
            epilogue.scales.inputs(fused.matmul)?;
        Ok(Self {
            group: epilogue.group,
            epilogue: if epilogue.residual { Epilogue::Residual } else { Epilogue::Single },
            weights: vec![weights],
            scales: weight_scales.into_iter().collect(),
            biases: bias.into_iter().collect(),
            has_four_bits: epilogue.scales.format != WeightFormat::Int8,
            codebook,
            activations,
            row_scales,
            norm: None,
            expert_ids: None,
            factor: epilogue.factor,
            shift: fused.shift.copied(),
            gate: fused.gate.copied(),
            residual: fused.residual.copied(),
        })
    }

    fn of_linear(layer: gyre_ops::Linear, inputs: &[T]) -> Result<Self, Refusal> {
        let inputs = layer.inputs(inputs)?;
        Ok(Self {
            group: layer.convrot,
            epilogue: layer.epilogue,
            weights: inputs.weights.to_vec(),
            scales: inputs.scales.to_vec(),
            biases: inputs.biases.to_vec(),
            has_four_bits: false,
            codebook: None,
            activations: *inputs.activations,
            row_scales: None,
            norm: layer.norm.zip(inputs.norm_weights.copied()),
            expert_ids: inputs.expert_ids.copied(),
            factor: None,
            shift: None,
            gate: None,
            residual: inputs.residual.copied(),
        })
    }

    pub fn has_glu(&self) -> bool {
        matches!(self.epilogue, Epilogue::Gated(_))
    }

    /// Whether it has any part of an [`Int8Epilogue`] before the residual.
    pub fn rescales(&self) -> bool {
        self.factor.is_some() || self.shift.or(self.gate).is_some()
    }

    /// The size of the rotation and its normalizer, as kernels take them.
    pub fn rotation(&self) -> (u32, f32) {
        quantize::rotation(self.group)
    }
}
