//! The quantized GEMV, which reads each weight in place.

use bytemuck::bytes_of;

use super::*;
use crate::formats::prefetch::GemvPrefetcher;
use crate::formats::quants::QuantKind;
use crate::ops::matmul::driver::Tile;

impl<S: Int8Dot, F: QuantizedOperands> QuantizedMatmul<S, F> {
    pub(super) fn gemv_by_row(&self, tile: &mut Tile) {
        vectorized!(self.simd, {
            let bias = self.operands.bias(tile.matrix());
            for columns in tile.column_groups() {
                let weights = array(
                    #[inline(always)]
                    |column| self.operands.row(tile.matrix(), columns[column]),
                );
                for row in 0..tile.height() {
                    let prefetcher = GemvPrefetcher::new(self.operands.bytes(weights[0]), row, tile.height());
                    let acc =
                        self.dot_rows(weights, activation_blocks(tile, row, self.sub_blocks()), prefetcher);
                    let acc = bias.map_or(acc, |bias| array(|at| acc[at] + bias[columns[at]]));
                    tile.store(row, columns, acc);
                }
            }
        });
    }

    #[inline(always)]
    fn dot_rows(
        &self,
        weights: [F::Row; GEMV_COLUMNS],
        x_blocks: &[ActivationBlock],
        mut prefetcher: GemvPrefetcher,
    ) -> [f32; GEMV_COLUMNS] {
        let simd = self.simd;
        if let Some(acc) = F::gemv(simd, weights, x_blocks, &mut prefetcher) {
            return acc;
        }
        let (whole, last) = (self.sub_blocks() / SUB_BLOCKS, self.sub_blocks() - 1);
        let mut acc = simd.zero();
        let stride = if F::SUPER_BLOCKS { 2 } else { 1 };
        for (index, x_blocks) in x_blocks[..whole].chunks_exact(stride).enumerate() {
            let first = index * stride * SUB_BLOCKS;
            prefetcher.advance(stride * F::BYTES_PER_ACTIVATION_BLOCK);
            // SAFETY: all sub-blocks of these activation blocks are in the row.
            let position = |column: usize, at| unsafe { SubBlockIndex::new(weights[column], first + at) };
            acc = self.add_block(acc, &x_blocks[0], position);
            // Unrolled by hand, so that a sub-block's index in its super-block is a constant.
            if F::SUPER_BLOCKS {
                acc = self.add_block(acc, &x_blocks[1], |column, at| position(column, SUB_BLOCKS + at));
            }
        }
        if const { !F::SUPER_BLOCKS }
            && let Some(x_block) = x_blocks.get(whole)
        {
            prefetcher.advance(F::BYTES_PER_ACTIVATION_BLOCK);
            // The activations that pad this block are zero, so any weights serve for them.
            let index = |at| last.min(whole * SUB_BLOCKS + at);
            // SAFETY: no index is past the last sub-block, and there is one, as there is an activation block.
            acc = self.add_block(acc, x_block, |column, at| unsafe {
                SubBlockIndex::new(weights[column], index(at))
            });
        }
        let segments: &[[f32; GEMV_COLUMNS]] = cast_slice(bytes_of(&acc));
        array(|column| segments.iter().map(|segment| segment[column]).sum())
    }

    /// `position` takes a column and a sub-block of `x_block`.
    #[inline(always)]
    fn add_block(
        &self,
        mut acc: S::Vector,
        x_block: &ActivationBlock,
        position: impl Fn(usize, usize) -> SubBlockIndex<F::Row>,
    ) -> S::Vector {
        if const { F::SUPER_BLOCKS && S::SEGMENTS == 2 } {
            return self.add_sub_blocks(
                self.add_sub_blocks(acc, x_block, 0, &position),
                x_block,
                2,
                &position,
            );
        }
        for step in 0..SUB_BLOCKS / S::SEGMENTS {
            acc = self.add_sub_blocks(acc, x_block, step * S::SEGMENTS, &position);
        }
        acc
    }

    /// The widened dot products of one column's sub-blocks, for each of their scales.
    #[inline(always)]
    fn dot_column(
        &self,
        x_quants: [S::Vector; 2],
        position: impl Fn(usize) -> SubBlockIndex<F::Row>,
    ) -> [S::Vector; 2] {
        let (simd, mut dots) = (self.simd, [self.simd.zero(); 2]);
        let quants = F::Kind::prepare(simd, self.operands.quants(simd, position));
        for half in 0..2 {
            let dots = &mut dots[half % F::Kind::SCALES];
            *dots = F::Kind::dot(simd, *dots, quants[half], x_quants[half]);
        }
        [F::Kind::widen(simd, dots[0]), F::Kind::widen(simd, dots[1])]
    }

    /// Each segment of `acc` takes one of the sub-blocks from `at` on, with a lane for each column.
    #[inline(always)]
    fn add_sub_blocks(
        &self,
        mut acc: S::Vector,
        x_block: &ActivationBlock,
        at: usize,
        position: &impl Fn(usize, usize) -> SubBlockIndex<F::Row>,
    ) -> S::Vector {
        let simd = self.simd;
        let x_quants = [simd.load(&x_block.words[0][at..]), simd.load(&x_block.words[1][at..])];
        // Unrolled by hand, or a format that is long to unpack would keep the accumulators in memory.
        let columns = [
            self.dot_column(x_quants, |segment| position(0, at + segment)),
            self.dot_column(x_quants, |segment| position(1, at + segment)),
            self.dot_column(x_quants, |segment| position(2, at + segment)),
            self.dot_column(x_quants, |segment| position(3, at + segment)),
        ];
        let dots: [[S::Vector; GEMV_COLUMNS]; 2] = array(|part| array(|column| columns[column][part]));
        let scales =
            self.operands.scales(simd, |lane| position(lane % GEMV_COLUMNS, at + lane / GEMV_COLUMNS));
        let x_scales = simd.splat_segments(cast_slice(&x_block.scales[at..]));
        for (part, &dots) in dots[..F::Kind::SCALES].iter().enumerate() {
            let (x_sums, offsets) = (simd.splat_segments(&x_block.sums[part][at..]), scales.offsets[part]);
            let term = F::Kind::zero_point_term(simd, x_sums, offsets);
            let dots = simd.i32_to_f32(simd.add_i32(F::Kind::reduce(simd, dots), term));
            acc = simd.mul_add_f32(dots, simd.mul_f32(scales.scales[part], x_scales), acc);
            acc = F::Kind::add_offsets(simd, acc, x_sums, offsets);
        }
        acc
    }
}
