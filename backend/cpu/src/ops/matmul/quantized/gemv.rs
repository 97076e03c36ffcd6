//! The quantized GEMV, which reads each weight in place.

use super::*;
use crate::formats::column_sums;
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
        column_sums::<S>(acc)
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

    /// Each segment of `acc` takes one of the sub-blocks from `at` on, with a lane for each column.
    #[inline(always)]
    fn add_sub_blocks(
        &self,
        acc: S::Vector,
        x_block: &ActivationBlock,
        at: usize,
        position: &impl Fn(usize, usize) -> SubBlockIndex<F::Row>,
    ) -> S::Vector {
        let (simd, operands) = (self.simd, &self.operands);
        // Unrolled by hand, or a format that is long to unpack would keep the accumulators in memory.
        let columns = [
            F::Kind::dot_sub_blocks(
                simd,
                operands.quants(simd, |segment| position(0, at + segment)),
                x_block,
                at,
            ),
            F::Kind::dot_sub_blocks(
                simd,
                operands.quants(simd, |segment| position(1, at + segment)),
                x_block,
                at,
            ),
            F::Kind::dot_sub_blocks(
                simd,
                operands.quants(simd, |segment| position(2, at + segment)),
                x_block,
                at,
            ),
            F::Kind::dot_sub_blocks(
                simd,
                operands.quants(simd, |segment| position(3, at + segment)),
                x_block,
                at,
            ),
        ];
        let scales = operands.scales(simd, |lane| position(lane % GEMV_COLUMNS, at + lane / GEMV_COLUMNS));
        F::Kind::add_scaled(simd, acc, columns, &scales, x_block, at)
    }
}
