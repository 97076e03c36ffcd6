//! The host's side of `tile/indexer.cuh`, and the grids of kernels with a grid-stride loop.

use gyre_ops::elementwise::{Axis, MAX_AXES};

use super::args::Carry;
use super::*;
use crate::runtime::stream::Geometry;

/// The largest grid. The kernel's loop covers the rest.
const MAX_BLOCKS: usize = 1 << 20;

/// A grid for a grid-stride loop over `items`, of which a CTA takes `block_items` per iteration.
pub(super) fn grid_stride(items: usize, block_items: usize, threads: u32) -> Geometry {
    blocks(items.div_ceil(block_items).min(MAX_BLOCKS), threads)
}

impl Divisor {
    /// The reciprocal is rounded up at 63 bits beyond the divisor's own, so quotients of 63-bit numbers are exact.
    pub fn new(divisor: usize) -> Self {
        let shift = divisor.next_power_of_two().ilog2();
        Self { multiplier: ((1_u128 << (63 + shift)) / divisor as u128) as u64 + 1, shift: shift.into() }
    }
}

impl Indexer {
    /// No axis is empty. The last one does not wrap.
    pub fn new(axes: &[Axis]) -> Self {
        let mut indexer =
            Self { stride: axes[0].stride as u64, carry_count: axes.len() as u64 - 1, ..Self::zeroed() };
        let carries: &mut [Carry; MAX_AXES - 1] = &mut indexer.carries;
        for (carry, pair) in carries.iter_mut().zip(axes.windows(2)) {
            let jump = pair[1].stride.wrapping_sub(pair[0].size.wrapping_mul(pair[0].stride));
            *carry = Carry { size: Divisor::new(pair[0].size), jump: jump as u64 };
        }
        indexer
    }

    /// Maps a row index to the row's byte offset.
    pub fn rows(desc: &TensorDesc) -> Self {
        if desc.is_contiguous() {
            return Self::new(&[Axis { size: desc.rows(), stride: desc.row_bytes() }]);
        }
        Self::new(&[1, 2, 3].map(|axis| Axis { size: desc.shape()[axis], stride: desc.strides()[axis] }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotients_are_exact_up_to_63_bits() {
        let largest = i64::MAX as u128;
        for divisor in [1, 2, 3, 7, 641, 4096, 151_936, (1 << 32) + 1, (1 << 62) + 1, largest] {
            let Divisor { multiplier, shift } = Divisor::new(divisor as usize);
            let last_multiple = largest / divisor * divisor;
            for number in [0, divisor - 1, divisor, 1 << 32, last_multiple - 1, last_multiple, largest] {
                assert_eq!((2 * number * u128::from(multiplier)) >> (64 + shift), number / divisor);
            }
        }
    }
}
