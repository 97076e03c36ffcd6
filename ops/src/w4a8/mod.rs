//! Grouped W4A8: 4-bit weights and INT8 activations that share groups along the inputs.

mod import;

pub use self::import::{Checkpoint, ImportError, Imported, ImportedTensor, PackedTensors, Packing};
use crate::{DType, Refusal, TensorDesc};

/// The zero point of weights that store none.
pub const DEFAULT_ZERO_POINT: u8 = 8;

/// The largest zero point. It is not 15, because GPTQ's first version stores one less than it means.
pub const MAX_ZERO_POINT: u8 = 16;

/// A linear or expert layer whose weights are `(code - zero point) * scale`.
///
/// Each group of activations is quantized as by [`crate::convrot::quantize`]. A group's integer product is
/// exact. It is multiplied by both scales and summed in F32, in an order that is fixed for a device and shape.
/// The flags say which of the optional [`Inputs`] there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct W4a8 {
    /// Inputs that share a scale: 32, 64 or 128.
    pub group: usize,
    /// Whether the weights have zero points.
    pub zero_points: bool,
    /// Whether there is a bias.
    pub bias: bool,
    /// Whether each row chooses among several weight matrices.
    pub experts: bool,
}

/// The inputs of [`W4a8`] by name, in their order. K is inputs, N outputs, G the group and E experts (1 in a
/// dense layer).
#[derive(Clone, Copy, Debug)]
pub struct Inputs<T> {
    /// U8 `[K / 2, N, E]`, in the order of [`crate::formats::nibble`].
    pub codes: T,
    /// F32 `[K, ...]`. With experts `[K, 1, tokens]`, or `[K, used, tokens]` for a row of each choice's own.
    pub activations: T,
    /// F16 or F32 `[K / G, N, E]`.
    pub scales: T,
    /// U8 `[K / G, N, E]`. A value above [`MAX_ZERO_POINT`] counts as that.
    pub zero_points: Option<T>,
    /// F32 `[N, E]`.
    pub bias: Option<T>,
    /// I32 `[used, tokens]`, which makes the result `[N, used, tokens]`. A number that names no expert, such as
    /// -1 for padding, gives a row of zeros.
    pub expert_ids: Option<T>,
}

impl<T> Inputs<T> {
    /// The inputs that are present, in the op's order.
    pub fn into_vec(self) -> Vec<T> {
        let optional = [self.zero_points, self.bias, self.expert_ids];
        [self.codes, self.activations, self.scales]
            .into_iter()
            .chain(optional.into_iter().flatten())
            .collect()
    }
}

impl W4a8 {
    /// The allowed group sizes.
    pub const GROUPS: [usize; 3] = [32, 64, 128];

    /// Names `inputs`. This succeeds for the inputs of any [`crate::Signature`] of the op.
    pub fn inputs<T: Copy>(&self, inputs: &[T]) -> Result<Inputs<T>, Refusal> {
        let flags = [self.zero_points, self.bias, self.experts];
        let optional = flags.iter().filter(|&&present| present).count();
        if inputs.len() != 3 + optional {
            return Err(Refusal::InputCount {
                expected: ["3", "4", "5", "6"][optional],
                found: inputs.len(),
            });
        }
        let mut rest = inputs[3..].iter().copied();
        let [zero_points, bias, expert_ids] = flags.map(|present| if present { rest.next() } else { None });
        Ok(Inputs {
            codes: inputs[0],
            activations: inputs[1],
            scales: inputs[2],
            zero_points,
            bias,
            expert_ids,
        })
    }

    pub(crate) fn output(&self, inputs: &[TensorDesc]) -> Result<TensorDesc, Refusal> {
        let Inputs { codes, activations, scales, zero_points, bias, expert_ids } = self.inputs(inputs)?;
        if !Self::GROUPS.contains(&self.group) {
            let found = self.group.to_string();
            return Err(Refusal::Parameter { name: "the W4A8 group", allowed: "32, 64 or 128", found });
        }
        let rule = activations.operand("the activations").typed(&[DType::F32])?.contiguous()?.wide()?;
        let [depth, rows, planes, volumes] = activations.shape();
        if !depth.is_multiple_of(self.group) {
            return Err(Refusal::Width { width: depth, group: self.group });
        }

        let columns = codes.shape()[1];
        let experts = if self.experts { codes.shape()[2].max(1) } else { 1 };
        let per_group = [depth / self.group, columns, experts, 1];
        codes
            .operand("the codes")
            .typed(&[DType::U8])?
            .shaped([depth / 2, columns, experts, 1])?
            .contiguous()?;
        scales.operand("the scales").typed(&[DType::F16, DType::F32])?.shaped(per_group)?.contiguous()?;
        if let Some(zero_points) = zero_points {
            zero_points.operand("the zero points").typed(&[DType::U8])?.shaped(per_group)?.contiguous()?;
        }
        if let Some(bias) = bias {
            bias.operand("the bias").typed(&[DType::F32])?.shaped([columns, experts, 1, 1])?.contiguous()?;
        }

        let Some(ids) = expert_ids else {
            return TensorDesc::contiguous(DType::F32, &[columns, rows, planes, volumes]);
        };
        let [used, tokens, ..] = ids.shape();
        ids.operand("the expert ids").typed(&[DType::I32])?.shaped([used, tokens, 1, 1])?.contiguous()?;
        rule.shaped([depth, if rows == 1 { 1 } else { used }, tokens, 1])?;
        TensorDesc::contiguous(DType::F32, &[columns, used, tokens])
    }
}
