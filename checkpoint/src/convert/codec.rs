//! Rows of weights, from what a file holds to quants and scales.

use std::ops::Range;

use gyre_ops::{Group, convrot};
use rayon::prelude::*;

use super::{Encoding, Format, four_bit};
use crate::layer::{Grouped, Integer, Packing};
use crate::{Error, Rotation, Tensor};

/// The scale of a row of zeros. Some readers divide by it.
pub const SMALLEST_SCALE: f32 = 1e-30;

/// Consecutive rows of a quantized layer, as they are stored.
#[derive(Default)]
pub struct Rows {
    pub quants: Vec<u8>,
    pub scales: Vec<f32>,
    /// In E4M3, and only for W4A8.
    pub group_scales: Vec<u8>,
}

/// What a quantizer gives besides a row's quants.
#[derive(Default)]
pub struct QuantizedRow {
    pub scale: f32,
    pub group_scales: Vec<u8>,
    /// Sums of squares, in units of the scale.
    pub error: f64,
    pub weights: f64,
}

/// Sums of squares, from which a relative error follows.
#[derive(Clone, Copy, Default)]
pub struct Loss {
    error: f64,
    weights: f64,
}

impl Loss {
    pub fn plus(self, other: Self) -> Self {
        Self { error: self.error + other.error, weights: self.weights + other.weights }
    }

    pub fn relative(self) -> f64 {
        if self.weights > 0.0 { (self.error / self.weights).sqrt() } else { 0.0 }
    }
}

/// Rotates and quantizes `rows` of `layer`, of `inputs` weights each. The rotation is orthogonal, so the loss is also
/// that of the weights as they were.
pub fn quantize(
    layer: &str,
    rows: Range<usize>,
    inputs: usize,
    read: &(dyn Fn(usize) -> Vec<f32> + Sync),
    to: &Encoding,
) -> Result<(Rows, Loss), Error> {
    let quantizer = match to.format {
        Format::Int8 => int8,
        Format::W4A8 => four_bit::w4a8,
        Format::W4A4 => four_bit::w4a4,
    };
    let quantize = |(quants, row): (&mut [u8], usize)| {
        let mut row = read(row);
        convrot::rotate(&mut row, to.group);
        // Magnitudes order as their bits do, with NaN last.
        let largest = f32::from_bits(row.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
        largest.is_finite().then(|| quantizer(&row, largest, quants))
    };
    let row_bytes = to.format.row_bytes(inputs);
    let mut quants = vec![0; rows.len() * row_bytes];
    let results: Vec<_> = quants.par_chunks_mut(row_bytes).zip(rows.clone()).map(quantize).collect();
    let (mut stored, mut loss) = (Rows { quants, ..Rows::default() }, Loss::default());
    for (row, result) in rows.zip(results) {
        let row =
            result.ok_or_else(|| Error::layer(layer, format!("row {row} is not finite once rotated")))?;
        stored.scales.push(row.scale);
        stored.group_scales.extend(row.group_scales);
        let square = f64::from(row.scale).powi(2);
        loss = loss.plus(Loss { error: row.error * square, weights: row.weights * square });
    }
    Ok((stored, loss))
}

/// `largest` is the row's largest magnitude.
fn int8(row: &[f32], largest: f32, quants: &mut [u8]) -> QuantizedRow {
    let scale = (largest / 127.0).max(SMALLEST_SCALE);
    let (mut error, mut weights) = (0.0, 0.0);
    for (quant, value) in quants.iter_mut().zip(row) {
        let exact = value / scale;
        *quant = round_to_quant(exact);
        error += f64::from(exact - f32::from(quant.cast_signed())).powi(2);
        weights += f64::from(exact).powi(2);
    }
    QuantizedRow { scale, group_scales: Vec::new(), error, weights }
}

/// From here on F32 holds whole numbers only, and its low bits are the number less this. Adding it rounds to nearest
/// with ties to even, for which `round_ties_even` is a library call on baseline x86-64.
const WHOLE: f32 = 12_582_912.0;

/// The nearest whole number within `-limit..=limit`.
pub fn round_within(value: f32, limit: f32) -> f32 {
    (value.clamp(-limit, limit) + WHOLE) - WHOLE
}

/// The byte of the nearest whole number within -127..=127.
fn round_to_quant(value: f32) -> u8 {
    (value.clamp(-127.0, 127.0) + WHOLE).to_bits() as u8
}

/// The bytes of `rows` of a quantized layer, and a scale for each.
fn quants_and_scales(weight: &Tensor, integer: &Integer<'_>, rows: &Range<usize>) -> Result<Rows, Error> {
    let row_bytes = weight.shape[1];
    let scales = match integer.scales.tensor.count() {
        1 => integer.scales.read(0..1)?.repeat(rows.len()),
        _ => integer.scales.read(rows.clone())?,
    };
    Ok(Rows { quants: weight.read(rows.start * row_bytes..rows.end * row_bytes)?, scales, ..Rows::default() })
}

/// `rows` of a four-bit layer that has its portable packing, unchanged.
pub fn stored(weight: &Tensor, integer: &Integer<'_>, rows: Range<usize>) -> Result<Rows, Error> {
    let mut stored = quants_and_scales(weight, integer, &rows)?;
    if let Packing::Grouped(Grouped { group, group_scales, .. }) = integer.packing {
        let groups = integer.shape[1] / group;
        stored.group_scales = group_scales.checked(rows.start * groups..rows.end * groups)?;
    }
    Ok(stored)
}

/// The INT8 quants and scales that `rows` of a quantized layer stand for, exactly.
pub fn unpack(weight: &Tensor, integer: &Integer<'_>, rows: Range<usize>) -> Result<Rows, Error> {
    let Rows { quants: bytes, scales, .. } = quants_and_scales(weight, integer, &rows)?;
    let quants = match integer.packing {
        Packing::Bytes => bytes,
        Packing::Nibbles => {
            let widen = |high: u8| (high.cast_signed() >> 4).cast_unsigned();
            bytes.iter().flat_map(|&byte| [byte << 4, byte].map(widen)).collect()
        }
        Packing::Grouped(Grouped { bits, group, group_scales, codebook, .. }) => {
            let inputs = integer.shape[1];
            let groups = inputs / group;
            let group_scales = group_scales.read(rows.start * groups..rows.end * groups)?;
            let levels = match codebook {
                Some(codebook) => codebook.read(0..1 << bits)?,
                None => (0..1 << bits).map(|quant| (quant - (1 << (bits - 1))) as f32).collect(),
            };
            let mut quants = vec![0; rows.len() * inputs];
            let sources = bytes.par_chunks(weight.shape[1]).zip(group_scales.par_chunks(groups));
            quants.par_chunks_mut(inputs).zip(sources).for_each(|(quants, (bytes, group_scales))| {
                for (at, quant) in quants.iter_mut().enumerate() {
                    *quant =
                        round_to_quant(levels[level(bytes, bits, inputs, at)] * group_scales[at / group]);
                }
            });
            quants
        }
    };
    Ok(Rows { quants, scales, ..Rows::default() })
}

/// A row is a plane of each quant's low four bits (two, for 3-bit quants), and then a plane of the rest.
fn level(row: &[u8], bits: usize, inputs: usize, at: usize) -> usize {
    let field =
        |plane: &[u8], width: usize| usize::from(plane[at * width / 8] >> (at * width % 8)) % (1 << width);
    let low = if bits == 3 { 2 } else { 4 };
    let high = if bits == low { 0 } else { field(&row[inputs * low / 8..], bits - low) };
    field(row, low) | high << low
}

impl Rows {
    /// The weights that INT8 rows stand for, rotated back.
    pub fn expand(&self, rotation: Rotation) -> Vec<f32> {
        let inputs = self.quants.len() / self.scales.len();
        let mut values: Vec<_> = self.quants.iter().map(|quant| f32::from(quant.cast_signed())).collect();
        values.par_chunks_mut(inputs).zip(&self.scales).for_each(|(row, scale)| {
            // Rotating whole numbers is exact, so each weight is rounded once.
            if let Rotation::Group(group) = rotation {
                rotate_by_any(row, group);
            }
            row.iter_mut().for_each(|value| *value *= scale);
        });
        values
    }
}

/// Files may have larger groups than any device runs. Each further digit of base four is one more pass.
fn rotate_by_any(row: &mut [f32], size: usize) {
    let [four, .., largest] = Group::ALL;
    convrot::rotate(row, Group::new(size).unwrap_or(largest));
    let mut stride = largest.size();
    while stride < size {
        for block in row.chunks_exact_mut(4 * stride) {
            for first in 0..stride {
                let mut values = [0, 1, 2, 3].map(|digit| block[first + digit * stride]);
                convrot::rotate(&mut values, four);
                block[first..]
                    .iter_mut()
                    .step_by(stride)
                    .zip(values)
                    .for_each(|(place, value)| *place = value);
            }
        }
        stride *= 4;
    }
}
