//! The weights that floating-point quants and their scales stand for.

use std::ops::Range;

use half::bf16;
use rayon::prelude::*;

use super::*;
use crate::values::{self, widen};

/// The magnitudes of FP4 E2M1. The sign is the bit above them.
const FP4: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// Consecutive rows as they are stored.
pub struct Chunk<'a> {
    scaled: &'a Scaled<'a>,
    pub rows: Range<usize>,
    quants: Vec<u8>,
    /// For each factor, the place of the first value that was read, and the values.
    scales: Vec<(usize, Vec<f32>)>,
}

impl Scaled<'_> {
    fn row_bytes(&self) -> usize {
        self.matrix()[1] * self.quants.bitsize() / 8
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Chunk<'_>, Error> {
        let quants = self.weight.read(rows.start * self.row_bytes()..rows.end * self.row_bytes())?;
        let read = |scales: &Scales<'_>| {
            let places = scales.places(&rows, self.matrix()[1]);
            Ok((places.start, scales.values.read(places)?))
        };
        let scales = self.factors.iter().map(read).collect::<Result<_, _>>()?;
        Ok(Chunk { scaled: self, rows, quants, scales })
    }
}

impl Scales<'_> {
    /// The rows and columns of values that are stored together, in a weight of this many columns.
    fn band(&self, columns: usize) -> [usize; 2] {
        let [height, width] = if self.is_swizzled { SWIZZLE } else { [1, 1] };
        [height, columns.div_ceil(self.block[1]).next_multiple_of(width)]
    }

    /// Where the values for `rows` lie.
    fn places(&self, rows: &Range<usize>, columns: usize) -> Range<usize> {
        let [height, width] = self.band(columns);
        let band_rows = self.block[0] * height;
        rows.start / band_rows * height * width..rows.end.div_ceil(band_rows) * height * width
    }

    /// Where the value of a block lies. A swizzled tile stores rows 0, 32, 64, 96, 1, 33 and so on.
    fn place(&self, [down, across]: [usize; 2], width: usize) -> usize {
        const RUN: usize = 32;
        let [tile_rows, tile_columns] = SWIZZLE;
        if !self.is_swizzled {
            return down * width + across;
        }
        let tile = down / tile_rows * (width / tile_columns) + across / tile_columns;
        let row = down % RUN * (tile_rows / RUN) + down % tile_rows / RUN;
        (tile * tile_rows + row) * tile_columns + across % tile_columns
    }
}

impl Chunk<'_> {
    /// The weights of one of its rows.
    pub fn row(&self, row: usize) -> Vec<f32> {
        let length = self.scaled.row_bytes();
        let bytes = &self.quants[(row - self.rows.start) * length..][..length];
        let fp4 = |quant: u8| FP4[usize::from(quant & 7)] * if quant & 8 == 0 { 1.0 } else { -1.0 };
        let mut weights = match self.scaled.quants {
            Dtype::F4 => bytes.iter().flat_map(|&byte| [byte >> 4, byte].map(fp4)).collect(),
            dtype => widen(dtype, bytes),
        };
        for (scales, (first, values)) in self.scaled.factors.iter().zip(&self.scales) {
            let [_, width] = scales.band(weights.len());
            for (across, block) in weights.chunks_mut(scales.block[1]).enumerate() {
                let scale = values[scales.place([row / scales.block[0], across], width) - first];
                block.iter_mut().for_each(|weight| *weight *= scale);
            }
        }
        weights
    }

    /// Its weights as bytes of [`Scaled::plain_type`], if they are sound.
    pub fn plain(&self) -> Result<Vec<u8>, Error> {
        let (dtype, [_, columns]) = (self.scaled.plain_type(), self.scaled.matrix());
        let row_bytes = columns * dtype.bitsize() / 8;
        let mut bytes = vec![0; self.rows.len() * row_bytes];
        bytes.par_chunks_mut(row_bytes).zip(self.rows.clone()).try_for_each(|(bytes, row)| {
            let weights = self.row(row);
            if dtype == Dtype::F32 {
                bytes.copy_from_slice(bytemuck::cast_slice(&weights));
            } else {
                let pairs = bytes.as_chunks_mut().0.iter_mut().zip(weights);
                pairs.for_each(|(pair, weight)| *pair = bf16::from_f32(weight).to_le_bytes());
            }
            values::check(self.scaled.weight, &widen(dtype, bytes))
        })?;
        Ok(bytes)
    }
}
