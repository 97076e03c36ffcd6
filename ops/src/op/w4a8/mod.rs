//! Grouped W4A8: 4-bit weights and INT8 activations that share groups along the inputs.

mod import;

pub use self::import::{Checkpoint, ImportError, Imported, ImportedTensor, PackedTensors, Packing};
use super::convrot::quantized;
use super::*;
use crate::formats::nibble;

/// The zero point of weights that store none.
pub const DEFAULT_ZERO_POINT: u8 = 8;

/// The largest zero point. It is not 15, because GPTQ's first version stores one less than it means.
pub const MAX_ZERO_POINT: u8 = 16;

/// A linear or expert layer whose weights are `(quant - zero point) * scale`.
///
/// Each group of activations is quantized as by [`crate::convrot::quantize`]. A group's integer dot product is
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
    /// The quants: U8 `[K / 2, N, E]`, in the order of [`crate::formats::nibble`].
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
        let ([codes, activations, scales], [zero_points, bias, expert_ids]) =
            with_optional(inputs, [self.zero_points, self.bias, self.experts])?;
        Ok(Inputs { codes, activations, scales, zero_points, bias, expert_ids })
    }

    fn reference_row(&self, inputs: &[Tensor<'_>], row: usize) -> Vec<f32> {
        let Inputs { codes, activations, scales, zero_points, bias, expert_ids } =
            self.inputs(inputs).expect("the signature is valid");
        let [_, n, experts, _] = codes.desc.shape();
        let (expert, source_row) = match expert_ids {
            None => (Some(0), row),
            Some(ids) => (
                usize::try_from(ids.at::<i32>(row)).ok().filter(|&expert| expert < experts),
                if activations.desc.shape()[1] == 1 { row / ids.desc.width() } else { row },
            ),
        };
        let groups: Vec<(Vec<i8>, f32)> = activations
            .row(source_row)
            .chunks(self.group)
            .map(|values| quantized(values.to_vec(), None))
            .collect();

        let value = |column| {
            let Some(expert) = expert else { return 0.0 };
            let weight_row = expert * n + column;
            let (weights, weight_scales) = (codes.row_bytes(weight_row), scales.row(weight_row));
            let mut total = bias.map_or(0.0, |bias| f64::from(bias.at::<f32>(weight_row)));
            for (group, (values, scale)) in groups.iter().enumerate() {
                let stored = zero_points.map(|zeros| zeros.row_bytes(weight_row)[group].min(MAX_ZERO_POINT));
                let zero = i32::from(stored.unwrap_or(DEFAULT_ZERO_POINT));
                let weight = |index: usize| i32::from(nibble(weights, group * self.group + index)) - zero;
                let sum: i32 =
                    values.iter().enumerate().map(|(index, &q)| weight(index) * i32::from(q)).sum();
                total += f64::from(sum) * f64::from(*scale) * f64::from(weight_scales[group]);
            }
            total as f32
        };
        (0..n).map(value).collect()
    }
}

// | [`w4a8`](w4a8.md) | quantized weights, activations, scales, [zero points], [bias], [expert ids] | **`group`**, `zero_points`, `bias`, `experts` |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("w4a8", |p| {
    Ok(Op::W4a8(W4a8 {
        group: p.required("group")?,
        zero_points: p.flag("zero_points")?,
        bias: p.flag("bias")?,
        experts: p.flag("experts")?,
    }))
})];

impl Definition for W4a8 {
    fn properties(&self) -> Properties {
        Properties::new("w4a8").tolerance(F32_ACCUMULATION)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let Inputs { codes, activations, scales, zero_points, bias, expert_ids } = self.inputs(inputs)?;
        let is_known = Self::GROUPS.contains(&self.group);
        Refusal::check_parameter(is_known, "the W4A8 group", "32, 64 or 128", self.group)?;
        let rule = activations.operand("the activations").typed(&[DType::F32])?.contiguous()?.wide()?;
        let [k, rows, planes, volumes] = activations.shape();
        Refusal::check_width(k, self.group)?;

        let n = codes.shape()[1];
        let experts = if self.experts { codes.shape()[2].max(1) } else { 1 };
        let per_group = [k / self.group, n, experts, 1];
        codes.operand("the codes").typed(&[DType::U8])?.shaped([k / 2, n, experts, 1])?.contiguous()?;
        scales.operand("the scales").typed(&[DType::F16, DType::F32])?.shaped(per_group)?.contiguous()?;
        if let Some(zero_points) = zero_points {
            zero_points.operand("the zero points").typed(&[DType::U8])?.shaped(per_group)?.contiguous()?;
        }
        if let Some(bias) = bias {
            bias.operand("the bias").typed(&[DType::F32])?.shaped([n, experts, 1, 1])?.contiguous()?;
        }

        let Some(ids) = expert_ids else {
            return TensorDesc::contiguous(DType::F32, &[n, rows, planes, volumes]);
        };
        let [used, tokens, ..] = ids.shape();
        ids.operand("the expert ids").typed(&[DType::I32])?.shaped([used, tokens, 1, 1])?.contiguous()?;
        rule.shaped([k, if rows == 1 { 1 } else { used }, tokens, 1])?;
        TensorDesc::contiguous(DType::F32, &[n, used, tokens])
    }

    fn cost(&self, signature: &Signature) -> Cost {
        let (inputs, output) = (signature.inputs(), signature.output());
        let dense = Cost::matmul(signature, output.values(), inputs[1].width());
        if self.experts { dense.without_idle_experts(&[inputs[0], inputs[2]], output.rows()) } else { dense }
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        Reference::rows(output, inputs[1].desc.width(), move |row| self.reference_row(inputs, row))
    }
}
