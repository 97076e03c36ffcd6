//! Expands the four-bit weights of an INT8 layer, a vector at a time.

use bytemuck::{cast, cast_slice};
use gyre_ops::four_bit::{Codebook, GROUP, INT4_LEVELS, Levels, levels};

use crate::simd::{MAX_LANES, Segment, Simd, array};

/// A matrix of them. A group expands to one segment of a vector.
pub(crate) struct FourBitWeights<'a> {
    nibbles: &'a [u8],
    /// Empty without a codebook.
    relative_scales: &'a [u8],
    /// For each value of a relative scale.
    levels: Box<[Levels; 256]>,
}

impl<'a> FourBitWeights<'a> {
    pub(crate) fn new(nibbles: &'a [u8], codebook: Option<Codebook<&'a [u8]>>) -> Self {
        let of_scale = |scale| codebook.map_or(INT4_LEVELS, |it| levels(cast_slice(it.entries), scale as u8));
        let relative_scales = codebook.map_or(&[][..], |it| it.relative_scales);
        Self { nibbles, relative_scales, levels: Box::new(array(of_scale)) }
    }

    /// The INT8 weights from `first` on, which starts a group and counts over all rows. Those past the end are
    /// arbitrary.
    #[inline(always)]
    pub(crate) fn load<S: Simd>(&self, simd: S, first: usize) -> S::Vector {
        let pairs: [[u8; 2]; MAX_LANES] = cast(padded::<{ 2 * MAX_LANES }>(&self.nibbles[first / 2..]));
        let mut nibbles = simd.gather(|lane| u16::from_le_bytes(pairs[lane]).into());
        for (shift, mask) in [(8, 0x00ff_00ff), (4, 0x0f0f_0f0f)] {
            nibbles = simd.and(simd.or(nibbles, simd.shift_left(nibbles, shift)), simd.splat(mask));
        }
        let scales: [u8; MAX_LANES / 4] = self.relative_scales.get(first / GROUP..).map_or([0; _], padded);
        let tables = simd.gather_segments(|at| cast::<_, Segment>(self.levels[usize::from(scales[at])]));
        simd.shuffle_bytes(tables, nibbles)
    }
}

/// The first `N` of `bytes`, with zeros if they run out.
#[inline(always)]
fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.first_chunk().copied().unwrap_or_else(|| array(|at| bytes.get(at).copied().unwrap_or(0)))
}
