//! INT8 ConvRot: a rotation that spreads outliers, one scale a row, and an exact integer product.
//!
//! Every device must give the very bits that the functions here give, except for rows that hold a NaN or an
//! infinity. The order of the floating-point operations is therefore part of the definition.

use crate::{DType, Op, Refusal, TensorDesc};

/// The widest row whose sum of byte products is sure to fit 32 bits.
pub const MAX_DEPTH: usize = 131_071;

/// How many consecutive values are rotated together: 4, 16, 64 or 256, or 1 for no rotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Group(#[serde(deserialize_with = "checked_size")] u16);

fn checked_size<'de, D: serde::Deserializer<'de>>(from: D) -> Result<u16, D::Error> {
    Group::new(serde::Deserialize::deserialize(from)?).map(|group| group.0).map_err(serde::de::Error::custom)
}

impl Group {
    /// The group that leaves every value as it is.
    pub const ONE: Self = Self(1);
    /// Every size that rotates, smallest first.
    pub const ALL: [Self; 4] = [Self(4), Self(16), Self(64), Self(256)];

    /// Checks `size`.
    pub fn new(size: usize) -> Result<Self, Refusal> {
        Self::ALL.into_iter().chain([Self::ONE]).find(|group| group.size() == size).ok_or_else(|| {
            Refusal::Parameter {
                name: "the rotation group",
                allowed: "1, 4, 16, 64 or 256",
                found: size.to_string(),
            }
        })
    }

    /// Values in the group.
    pub fn size(self) -> usize {
        self.0.into()
    }

    /// One over the square root of the size, which makes the rotation orthogonal. It is a power of two.
    pub fn normalizer(self) -> f32 {
        1.0 / f32::from(self.0.isqrt())
    }
}

/// Where packed activations keep what: rows of codes, zeroed rows up to a multiple of four, and then one F32
/// scale for each real row. Bytes after the scales are never written. The scales may be unaligned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packed {
    /// Codes in a row.
    pub depth: usize,
    /// Real rows.
    pub rows: usize,
}

impl Packed {
    /// Rows of codes, the zeroed ones included.
    pub fn padded_rows(self) -> usize {
        self.rows.next_multiple_of(4)
    }

    /// Where the scales start, in bytes.
    pub fn scales_offset(self) -> usize {
        self.padded_rows() * self.depth
    }

    /// The I8 tensor that holds it all.
    pub fn desc(self) -> Result<TensorDesc, Refusal> {
        let overflow = Refusal::Overflow { shape: [self.depth, self.rows, 1, 1] };
        let scale_rows = self.rows.checked_mul(4).ok_or(overflow)?.div_ceil(self.depth.max(1));
        TensorDesc::contiguous(DType::I8, &[self.depth, self.padded_rows().saturating_add(scale_rows)])
    }
}

/// Which scales an INT8 layer takes as inputs. They follow its activations, in this order.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Scales {
    /// One for each row of activations, which are then plain I8 rows.
    pub rows: bool,
    /// One for each output. Without them, the weights count as they are.
    pub weights: bool,
}

impl Scales {
    /// Those of [`crate::Op::MatMulInt8`].
    pub const USUAL: Self = Self { rows: false, weights: true };

    /// Those of an INT8 layer of any kind.
    pub fn of(op: Op) -> Self {
        if let Op::MatMulInt8With { scales, .. } = op { scales } else { Self::USUAL }
    }

    /// The INT8 layer that has them.
    pub fn op(self, group: Option<Group>) -> Op {
        if self == Self::USUAL {
            Op::MatMulInt8 { group }
        } else {
            Op::MatMulInt8With { group, scales: self }
        }
    }

    /// Names descriptions, addresses or data. This succeeds for the inputs of any [`crate::Signature`] of the op.
    pub fn inputs<T: Copy>(self, inputs: &[T]) -> Result<MatMulInputs<T>, Refusal> {
        let count = usize::from(self.rows) + usize::from(self.weights);
        if !(count + 2..=count + 3).contains(&inputs.len()) {
            return Err(Refusal::InputCount {
                expected: ["2 or 3", "3 or 4", "4 or 5"][count],
                found: inputs.len(),
            });
        }
        let mut rest = inputs[2..].iter().copied();
        let [row_scales, weight_scales, bias] =
            [self.rows, self.weights, true].map(|has| has.then(|| rest.next())?);
        Ok(MatMulInputs { weights: inputs[0], activations: inputs[1], row_scales, weight_scales, bias })
    }
}

/// The inputs of an INT8 layer by name.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the ops document them")]
pub struct MatMulInputs<T> {
    pub weights: T,
    pub activations: T,
    pub row_scales: Option<T>,
    pub weight_scales: Option<T>,
    pub bias: Option<T>,
}

pub(crate) fn check_group(width: usize, group: Group) -> Result<(), Refusal> {
    if width.is_multiple_of(group.size()) {
        Ok(())
    } else {
        Err(Refusal::Width { width, group: group.size() })
    }
}

pub(crate) fn quantize_output(group: Group, [x]: &[TensorDesc; 1]) -> Result<TensorDesc, Refusal> {
    x.operand("the activations").typed(&[DType::F32])?.contiguous()?.wide()?;
    check_group(x.width(), group)?;
    Packed { depth: x.width(), rows: x.rows() }.desc()
}

pub(crate) fn matmul_output(
    group: Option<Group>,
    scales: Scales,
    inputs: &[TensorDesc],
    unpacked: Option<[usize; 4]>,
) -> Result<TensorDesc, Refusal> {
    let MatMulInputs { weights, activations, row_scales, weight_scales, bias } = scales.inputs(inputs)?;
    let [depth, columns, ..] = weights.shape();
    weights
        .operand("the weights")
        .typed(&[DType::I8])?
        .shaped([depth, columns, 1, 1])?
        .contiguous()?
        .wide()?;
    Refusal::check_limit("the width of an INT8 row", depth, MAX_DEPTH)?;
    for (desc, name, count) in [
        (row_scales, "the row scales", activations.rows()),
        (weight_scales, "the weight scales", columns),
        (bias, "the bias", columns),
    ] {
        if let Some(desc) = desc {
            desc.operand(name).typed(&[DType::F32])?.counting(count)?.contiguous()?;
        }
    }

    let types: &[_] = if scales.rows { &[DType::I8] } else { &[DType::F32, DType::I8] };
    let rule = activations.operand("the activations").typed(types)?.contiguous()?;
    let is_packed = activations.dtype() == DType::I8 && !scales.rows;
    let hidden_rows =
        Refusal::Layout { operand: "packed activations", required: "given with their row count" };
    let [_, rows, planes, volumes] =
        if is_packed { unpacked.ok_or(hidden_rows)? } else { activations.shape() };
    let output = TensorDesc::contiguous(DType::F32, &[columns, rows, planes, volumes])?;
    if is_packed {
        rule.shaped(Packed { depth, rows: output.rows() }.desc()?.shape())?;
    } else {
        rule.shaped([depth, rows, planes, volumes])?;
        group.map_or(Ok(()), |group| check_group(depth, group))?;
    }
    Ok(output)
}

/// Rotates each group of `row`, whose length the group divides. The rotation is its own inverse.
pub fn rotate(row: &mut [f32], group: Group) {
    for value in row.iter_mut() {
        *value *= group.normalizer();
    }
    for stride in [1, 4, 16, 64].into_iter().filter(|&stride| stride < group.size()) {
        for block in row.chunks_exact_mut(4 * stride) {
            for first in 0..stride {
                let [a, b, c, d] = [0, 1, 2, 3].map(|place| block[first + place * stride]);
                block[first] = ((a + b) + c) - d;
                block[first + stride] = ((a + b) - c) + d;
                block[first + 2 * stride] = ((a - b) + c) + d;
                block[first + 3 * stride] = ((b - a) + c) + d;
            }
        }
    }
}

/// Quantizes `values` to `codes` in -127..=127, and returns their one scale.
///
/// Where the scale is so small that its reciprocal is not finite, every code is zero.
pub fn quantize(values: &[f32], codes: &mut [i8]) -> f32 {
    let scale = values.iter().fold(0.0_f32, |largest, value| largest.max(value.abs())) / 127.0;
    let reciprocal = Some(1.0 / scale).filter(|reciprocal| reciprocal.is_finite()).unwrap_or(0.0);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value * reciprocal).round_ties_even().clamp(-127.0, 127.0) as i8;
    }
    scale
}

/// Turns an integer sum into an output. No step may be fused with the next.
pub fn dequantize(sum: i32, row_scale: f32, weight_scale: f32, bias: Option<f32>) -> f32 {
    let scaled = (sum as f32 * row_scale) * weight_scale;
    bias.map_or(scaled, |bias| scaled + bias)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Signature;

    #[test]
    fn the_rotation_is_the_regular_hadamard_matrix() {
        for group in Group::ALL.into_iter().chain([Group::ONE]) {
            for i in 0..group.size() {
                let mut row = vec![0.0; group.size()];
                row[i] = 1.0;
                rotate(&mut row, group);
                for (j, &value) in row.iter().enumerate() {
                    let digits = 0..group.size().ilog2() / 2;
                    let flips =
                        digits.filter(|digit| (i >> (2 * digit) & 3) + (j >> (2 * digit) & 3) == 3).count();
                    assert_eq!(value, if flips % 2 == 0 { group.normalizer() } else { -group.normalizer() });
                }
            }
        }
    }

    #[test]
    fn ties_round_to_even_and_tiny_rows_to_zero() {
        let mut codes = [9; 4];
        assert_eq!(quantize(&[127.0, 0.5, 1.5, -2.5], &mut codes), 1.0);
        assert_eq!(codes, [127, 0, 2, -2]);
        assert!(quantize(&[1e-38; 4], &mut codes) > 0.0);
        assert_eq!(codes, [0; 4]);
    }

    #[test]
    fn the_matmul_refuses_operands_that_do_not_fit() {
        let desc = |dtype, shape: &[usize]| TensorDesc::contiguous(dtype, shape).unwrap();
        let check = |group: usize, depth: usize, activations: TensorDesc, scales: usize| {
            let inputs = vec![desc(DType::I8, &[depth, 5]), activations, desc(DType::F32, &[1, scales])];
            let op = Op::MatMulInt8 { group: Group::new(group).ok() };
            Signature::new(op, inputs, desc(DType::F32, &[5, 3])).map(drop).map_err(|why| why.to_string())
        };
        assert_eq!(check(16, 48, desc(DType::F32, &[48, 3]), 5), Ok(()));
        assert_eq!(check(256, 48, desc(DType::I8, &[48, 5]), 5), Ok(()));
        for (refused, cause) in [
            (check(64, 48, desc(DType::F32, &[48, 3]), 5), "no multiple of the group size 64"),
            (
                check(16, 48, desc(DType::I8, &[48, 4]), 5),
                "the activations must have the shape [48, 5, 1, 1]",
            ),
            (check(16, 48, desc(DType::F16, &[48, 3]), 5), "cannot have the type f16"),
            (check(16, 48, desc(DType::F32, &[48, 4]), 5), "the result must have the shape"),
            (check(16, 48, desc(DType::F32, &[48, 3]), 1), "the weight scales"),
            (check(16, 1 << 17, desc(DType::F32, &[1 << 17, 3]), 5), "the limit is 131071"),
        ] {
            assert!(refused.as_ref().is_err_and(|why| why.contains(cause)), "{refused:?} lacks {cause}");
        }
    }
}
