//! Rows of weights, from what a file holds to INT8 quants and scales.

use std::ops::Range;

use gyre_ops::{Group, convrot};
use rayon::prelude::*;

use crate::layer::scaled::Chunk;
use crate::layer::{Grouped, Integer, Packing};
use crate::{Error, Rotation, Tensor};

/// The scale of a row of zeros. Some readers divide by it.
const SMALLEST_SCALE: f32 = 1e-30;

/// Consecutive rows of an INT8 layer.
pub struct Rows {
    pub quants: Vec<i8>,
    pub scales: Vec<f32>,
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

/// Rotates and quantizes some rows, of `inputs` weights each, of `layer`.
pub fn quantize(layer: &str, chunk: &Chunk<'_>, inputs: usize, group: Group) -> Result<(Rows, Loss), Error> {
    let mut quants = vec![0; chunk.rows.len() * inputs];
    let quantize = |(quants, row): (&mut [i8], usize)| {
        let mut row = chunk.row(row);
        convrot::rotate(&mut row, group);
        quantize_row(&row, quants)
    };
    let results: Vec<_> = quants.par_chunks_mut(inputs).zip(chunk.rows.clone()).map(quantize).collect();
    let (mut scales, mut loss) = (Vec::new(), Loss::default());
    for (row, result) in chunk.rows.clone().zip(results) {
        let problem = || format!("row {row} is not finite once rotated");
        let (scale, row_loss) = result.ok_or_else(|| Error::layer(layer, problem()))?;
        scales.push(scale);
        loss = loss.plus(row_loss);
    }
    Ok((Rows { quants, scales }, loss))
}

/// The scale and the loss, unless a value is not finite. The rotation is orthogonal, so the loss is also that
/// of the weights as they were.
fn quantize_row(row: &[f32], quants: &mut [i8]) -> Option<(f32, Loss)> {
    // Magnitudes order as their bits do, with NaN last.
    let largest = f32::from_bits(row.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
    let scale = (largest / 127.0).max(SMALLEST_SCALE);
    let mut loss = Loss::default();
    for (quant, value) in quants.iter_mut().zip(row) {
        let exact = value / scale;
        *quant = round_to_quant(exact);
        loss.error += f64::from(exact - f32::from(*quant)).powi(2);
        loss.weights += f64::from(exact).powi(2);
    }
    let square = f64::from(scale).powi(2);
    largest
        .is_finite()
        .then_some((scale, Loss { error: loss.error * square, weights: loss.weights * square }))
}

/// To nearest, ties to even, within -127..=127. `round_ties_even` is a library call on baseline x86-64.
fn round_to_quant(value: f32) -> i8 {
    /// From here on F32 holds whole numbers only, and its low bits are the number less this.
    const WHOLE: f32 = 12_582_912.0;
    (value.clamp(-127.0, 127.0) + WHOLE).to_bits() as i8
}

/// The quants and scales that `rows` of a quantized layer stand for, exactly.
pub fn unpack(weight: &Tensor, integer: &Integer<'_>, rows: Range<usize>) -> Result<Rows, Error> {
    let row_bytes = weight.shape[1];
    let bytes = weight.read(rows.start * row_bytes..rows.end * row_bytes)?;
    let scales = match integer.scales.tensor.count() {
        1 => integer.scales.read(0..1)?.repeat(rows.len()),
        _ => integer.scales.read(rows.clone())?,
    };
    let quants = match integer.packing {
        Packing::Bytes => bytemuck::cast_vec(bytes),
        Packing::Nibbles => {
            bytes.iter().flat_map(|&byte| [byte << 4, byte].map(|high| high.cast_signed() >> 4)).collect()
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
            let sources = bytes.par_chunks(row_bytes).zip(group_scales.par_chunks(groups));
            quants.par_chunks_mut(inputs).zip(sources).for_each(|(quants, (bytes, group_scales))| {
                for (at, quant) in quants.iter_mut().enumerate() {
                    *quant =
                        round_to_quant(levels[level(bytes, bits, inputs, at)] * group_scales[at / group]);
                }
            });
            quants
        }
    };
    Ok(Rows { quants, scales })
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
    /// The weights that these stand for, rotated back.
    pub fn expand(&self, rotation: Rotation) -> Vec<f32> {
        let inputs = self.quants.len() / self.scales.len();
        let mut values: Vec<_> = self.quants.iter().map(|&quant| f32::from(quant)).collect();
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
