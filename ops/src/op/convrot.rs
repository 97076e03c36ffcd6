//! INT8 ConvRot: a rotation that spreads outliers, one scale a row, and an exact integer matmul.
//!
//! Every device must give the very bits that the functions here give, except for rows that hold a NaN or an
//! infinity. The order of the floating-point operations is therefore part of the definition.

#[doc(hidden)]
pub use super::matmul_int8::{MatMulInputs, Scales};
use super::*;

/// The largest K for which an INT8 dot product is sure to fit 32 bits.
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
        Self::ALL
            .into_iter()
            .chain([Self::ONE])
            .find(|group| group.size() == size)
            .ok_or_else(|| Refusal::parameter("the rotation group", "1, 4, 16, 64 or 256", size))
    }

    /// The largest group that rotates and divides `width`. Every smaller group then divides it too.
    pub fn largest_dividing(width: usize) -> Option<Self> {
        Self::ALL.into_iter().rfind(|group| width.is_multiple_of(group.size()))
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

/// The layout of packed activations: rows of quants, zeroed rows up to a multiple of four, and then one F32
/// scale for each real row. Bytes after the scales are never written. The scales may be unaligned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packed {
    /// K, the quants in a row.
    pub depth: usize,
    /// M, the rows without padding.
    pub rows: usize,
}

impl Packed {
    /// Rows of quants, the zeroed ones included.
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

    /// Rotates and quantizes `values` into row `row` of `output`, and zeroes the padding rows.
    pub(super) fn write_row(self, output: &mut [u8], row: usize, values: Vec<f32>, group: Group) {
        let (quants, scale) = quantized(values, Some(group));
        output[row * self.depth..][..self.depth].copy_from_slice(bytemuck::cast_slice(&quants));
        output[self.rows * self.depth..self.scales_offset()].fill(0);
        output[self.scales_offset() + 4 * row..][..4].copy_from_slice(&scale.to_ne_bytes());
    }
}

/// Rotates each group of `row`, whose length the group divides. The rotation is its own inverse.
pub fn rotate(row: &mut [f32], group: Group) {
    for value in row.iter_mut() {
        *value *= group.normalizer();
    }
    for stride in [1, 4, 16, 64].into_iter().filter(|&stride| stride < group.size()) {
        for block in row.chunks_exact_mut(4 * stride) {
            for first in 0..stride {
                let [a, b, c, d] = [0, 1, 2, 3].map(|index| block[first + index * stride]);
                block[first] = ((a + b) + c) - d;
                block[first + stride] = ((a + b) - c) + d;
                block[first + 2 * stride] = ((a - b) + c) + d;
                block[first + 3 * stride] = ((b - a) + c) + d;
            }
        }
    }
}

/// Quantizes `values` to `quants` in -127..=127, and returns their one scale.
///
/// Where the scale is so small that its reciprocal is not finite, every quant is zero.
pub fn quantize(values: &[f32], quants: &mut [i8]) -> f32 {
    let scale = values.iter().fold(0.0_f32, |largest, value| largest.max(value.abs())) / 127.0;
    let reciprocal = Some(1.0 / scale).filter(|reciprocal| reciprocal.is_finite()).unwrap_or(0.0);
    for (quant, value) in quants.iter_mut().zip(values) {
        *quant = (value * reciprocal).round_ties_even().clamp(-127.0, 127.0) as i8;
    }
    scale
}

/// Turns an integer accumulator into an output. No step may be fused with the next.
pub fn dequantize(sum: i32, row_scale: f32, weight_scale: f32, bias: Option<f32>) -> f32 {
    let scaled = (sum as f32 * row_scale) * weight_scale;
    bias.map_or(scaled, |bias| scaled + bias)
}

/// The quants and the scale of `values`, after the rotation if there is one.
pub(super) fn quantized(mut values: Vec<f32>, group: Option<Group>) -> (Vec<i8>, f32) {
    if let Some(group) = group {
        rotate(&mut values, group);
    }
    let mut quants = vec![0; values.len()];
    let scale = quantize(&values, &mut quants);
    (quants, scale)
}

// | `quantize_convrot` | x | **`group`**; 1 packs without rotating |
pub(super) const CONSTRUCTORS: &[Constructor] =
    &[("quantize_convrot", |p| Ok(Op::QuantizeConvRot { group: p.required("group")? }))];

pub(super) struct Quantize {
    pub group: Group,
}

impl Definition for Quantize {
    fn properties(&self) -> Properties {
        Properties::new("quantize_convrot")
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [x] = exactly(inputs)?;
        x.operand("the activations").typed(&[DType::F32])?.contiguous()?.wide()?;
        Refusal::check_width(x.width(), self.group.size())?;
        Packed { depth: x.width(), rows: x.rows() }.desc()
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], _: TensorDesc) -> Reference<'a> {
        let (x, packed) = (inputs[0], Packed { depth: inputs[0].desc.width(), rows: inputs[0].desc.rows() });
        Reference::whole(move |outputs| {
            (0..packed.rows).for_each(|row| packed.write_row(outputs[0].bytes, row, x.row(row), self.group))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        let mut quants = [9; 4];
        assert_eq!(quantize(&[127.0, 0.5, 1.5, -2.5], &mut quants), 1.0);
        assert_eq!(quants, [127, 0, 2, -2]);
        assert!(quantize(&[1e-38; 4], &mut quants) > 0.0);
        assert_eq!(quants, [0; 4]);
    }
}
