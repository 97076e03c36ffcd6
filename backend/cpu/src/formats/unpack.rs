//! The bit unpacking that the block formats share.

use super::activations::SUB_BLOCKS;
use super::*;

/// A vector whose segments each have `$value` for each `$byte` of 16. The compiler would leave a loop to run time.
macro_rules! constant {
    ($simd:expr, |$byte:ident| $value:expr) => {
        $simd.gather_segments(|_| {
            const {
                let (mut segment, mut $byte) = ([0; 16], 0_usize);
                while $byte < 16 {
                    segment[$byte] = ($value) as u8;
                    $byte += 1;
                }
                segment
            }
        })
    };
}
pub(super) use constant;

/// Every segment has these lanes.
#[inline(always)]
pub(super) fn lanes_of<S: Simd>(simd: S, lanes: [i32; 4]) -> S::Vector {
    simd.gather_segments(|_| cast(lanes))
}

/// Byte `j` of each segment is all ones if bit `16 * half + j` of that segment of `bits` is set, and else zero.
#[inline(always)]
pub(super) fn expand_bits<S: Simd>(simd: S, bits: S::Vector, half: u8) -> S::Vector {
    let own_bit = simd.gather_segments(|_| [1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128]);
    let own_byte = simd.gather_segments(|_| cast([[2 * half; 8], [2 * half + 1; 8]]));
    simd.equal_bytes(simd.and(simd.shuffle_bytes(bits, own_byte), own_bit), own_bit)
}

/// The quants of each segment's sub-block, from fields of `BITS` bits in groups of `GROUP` bytes from `offset` on. The
/// first `GROUP` fields are in the lowest bits of a group's bytes, the next `GROUP` in the bits above, and so on.
#[inline(always)]
pub(super) fn fields<'a, const BITS: usize, const GROUP: usize, S: Simd, B: Block>(
    simd: S,
    sub_block: &impl Fn(usize) -> SubBlockRef<'a, B>,
    offset: usize,
) -> [S::Vector; 2] {
    let layer = |index: usize| index * SUB_BLOCK_LEN / GROUP;
    let start = |index: usize| offset + layer(index) / (8 / BITS) * GROUP + index * SUB_BLOCK_LEN % GROUP;
    let shifts = by_segment(simd, |at| layer(sub_block(at).index) * BITS % 8);
    let mask = simd.splat(((1 << BITS) - 1) * 0x0101_0101);
    let first = simd.gather_segments(|at| sub_block(at).segment(start(sub_block(at).index)));
    let second = simd.gather_segments(|at| sub_block(at).segment(start(sub_block(at).index) + 16));
    [simd.and(simd.shift_right(first, shifts), mask), simd.and(simd.shift_right(second, shifts), mask)]
}

/// Each segment repeats its sub-block's own `N` bytes, of an array at `offset`. Neighbouring sub-blocks share a load.
#[inline(always)]
pub(super) fn own_bytes<'a, const N: usize, S: Simd, B: Block>(
    simd: S,
    sub_block: &impl Fn(usize) -> SubBlockRef<'a, B>,
    offset: usize,
) -> S::Vector {
    let bytes = simd.gather_segments(|at| sub_block(at).segment(offset + N * sub_block(at).index / 16 * 16));
    let starts = by_segment(simd, |at| N * sub_block(at).index % 16 * 0x0101_0101);
    simd.shuffle_bytes(bytes, simd.or(starts, constant!(simd, |byte| byte % N)))
}

/// Puts `high` above the `bits` bits of `low`.
#[inline(always)]
pub(super) fn concat_bits<S: Simd>(
    simd: S,
    low: [S::Vector; 2],
    bits: i32,
    high: [S::Vector; 2],
) -> [S::Vector; 2] {
    [simd.or(low[0], simd.shift_left(high[0], bits)), simd.or(low[1], simd.shift_left(high[1], bits))]
}

/// Every lane of segment `i` is `value(i)`.
#[inline(always)]
pub(super) fn by_segment<S: Simd>(simd: S, value: impl Fn(usize) -> usize) -> S::Vector {
    simd.splat_segments(&array::<_, 4>(|at| value(at % S::SEGMENTS) as i32))
}

/// Unpacks the scales of super-blocks of 256, for the sub-block of each lane.
pub(super) struct Lanes<S, P> {
    pub(super) simd: S,
    pub(super) sub_block: P,
}

impl<'a, S: Simd, B: Block, P: Fn(usize) -> SubBlockRef<'a, B>> Lanes<S, P> {
    /// The four words from `offset` on of each lane's block.
    #[inline(always)]
    pub(super) fn words(&self, offset: usize) -> [S::Vector; 4] {
        let mut rows = [self.simd.zero(); 4];
        for (lane, row) in rows.iter_mut().enumerate() {
            *row = self.simd.gather_segments(|at| (self.sub_block)(4 * at + lane).segment(offset));
        }
        self.simd.transpose(rows)
    }

    /// The last word of each sub-block's own `N` bytes, 4 or 8, of an array at `offset`.
    #[inline(always)]
    pub(super) fn word_at<const N: usize>(&self, offset: usize) -> S::Vector {
        let (simd, mut rows) = (self.simd, [self.simd.zero(); 4]);
        for (lane, row) in rows.iter_mut().enumerate() {
            *row = own_bytes::<N, _, _>(simd, &|at| (self.sub_block)(4 * at + lane), offset);
        }
        simd.transpose(rows)[N / 4 - 1]
    }

    /// The F16 scale that ends a block.
    #[inline(always)]
    pub(super) fn last_f16(&self) -> S::Vector {
        self.simd.f16_pairs(self.words(size_of::<B>() - 16)[3])[1]
    }

    /// Whether the sub-blocks are in the second half of their blocks.
    #[inline(always)]
    pub(super) fn are_upper(&self) -> bool {
        (self.sub_block)(0).index >= SUB_BLOCKS
    }

    /// Shifts each lane right by `count` of its sub-block's index.
    #[inline(always)]
    pub(super) fn shift(&self, words: S::Vector, count: impl Fn(usize) -> usize) -> S::Vector {
        self.simd.shift_right(words, by_segment(self.simd, |at| count((self.sub_block)(4 * at).index)))
    }

    /// Each sub-block's two bytes, in the low bits, out of eight bytes for half a block.
    #[inline(always)]
    pub(super) fn pair(&self, [low, high]: [S::Vector; 2]) -> S::Vector {
        // One of the two counts is 32 or more, which leaves nothing of that word.
        let low = self.shift(low, |index| index % SUB_BLOCKS * 16);
        self.simd.or(low, self.shift(high, |index| (index % SUB_BLOCKS * 16) ^ 32))
    }

    /// Each sub-block's two bytes, out of the sixteen at `offset`.
    #[inline(always)]
    pub(super) fn pair_at(&self, offset: usize) -> S::Vector {
        let [a, b, c, d] = self.words(offset);
        self.pair(if self.are_upper() { [c, d] } else { [a, b] })
    }
}

/// `words >> first & mask`.
#[inline(always)]
pub(super) fn bits<S: Simd>(simd: S, words: S::Vector, first: i32, mask: i32) -> S::Vector {
    simd.and(simd.shift_right(words, simd.splat(first)), simd.splat(mask))
}

/// `scale * (factor - zero)`, of integer factors.
#[inline(always)]
pub(super) fn scaled_by<S: Simd>(simd: S, scale: S::Vector, factor: S::Vector, zero: i32) -> S::Vector {
    simd.mul_f32(scale, simd.i32_to_f32(simd.add_i32(factor, simd.splat(-zero))))
}
