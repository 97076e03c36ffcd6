//! The I-quants' own GEMV for 256-bit vectors.
//!
//! Entries are loaded as bytes that are ready to multiply, signs go to the activations, and a row has one horizontal sum.
//! A step covers two of a block's eight sub-blocks, one in each segment. So a vector with a lane for each sub-block is in
//! *step order*: the first segment has the even ones, and the second the odd ones.

use std::hint::black_box;

use super::*;
use crate::simd::vectorized;

/// A 256-bit vector that has `$value` for each `$at` of its elements of type `$type`.
macro_rules! elements {
    ($simd:expr, $type:ty, |$at:ident| $value:expr) => {
        $simd.load(
            &const {
                let (mut elements, mut $at) = ([0; 32 / size_of::<$type>()], 0_usize);
                while $at < elements.len() {
                    elements[$at] = ($value) as $type;
                    $at += 1;
                }
                elements
            },
        )
    };
}
pub(super) use elements;

/// The eights of values in a block.
pub(super) const EIGHTS: usize = 32;

/// The entries of a codebook with `VALUES` in each, as their levels plus `bias`.
pub(super) const fn expanded<const VALUES: usize, const N: usize>(
    codebook: &Codebook<N>,
    bias: i8,
) -> Expanded<VALUES, N> {
    let (mut table, mut at) = ([[0; VALUES]; N], 0);
    while at < N * VALUES {
        let (entry, value) = (at / VALUES, at % VALUES);
        table[entry][value] = (codebook.levels[codebook.digit(entry, value) as usize] + bias) as u8;
        at += 1;
    }
    Expanded(table)
}

/// Aligned, so that no entry crosses a cache line.
#[repr(align(8))]
pub(super) struct Expanded<const VALUES: usize, const N: usize>(pub(super) [[u8; VALUES]; N]);

/// What vector code prepares for each eight values of a block. It goes through memory, where loads pick from it.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub(super) struct Eights {
    pub(super) indices: [u16; EIGHTS],
    /// As the format's [`Gemv256::operands`] reads them.
    pub(super) signs: [u16; EIGHTS],
}

/// How [`gemv`] reads a format. A weight's scale is the block's, times [`Gemv256::FRACTION`], times `2 * factor + 1`.
pub(super) trait Gemv256: BlockFormat {
    const FRACTION: f32 = 0.125;

    /// Fills in what the format needs for the eights of one `half` of the block.
    fn prepare<S: Simd>(&self, simd: S, half: usize, eights: &mut Eights);

    /// The entries, all below 64, of the eights from `first` on and of those from `first + 4` on, two in each segment.
    ///
    /// # Safety
    ///
    /// `eights` must have been prepared by this format.
    unsafe fn entries<S: Int8Dot>(&self, simd: S, eights: &Eights, first: usize) -> S::Vector;

    /// The weights and activations to multiply. The default takes `signs` from [`spread_signs`].
    #[inline(always)]
    fn operands<S: Int8Dot>(simd: S, entries: S::Vector, signs: S::Vector, x: S::Vector) -> [S::Vector; 2] {
        let own_bit_on_top = simd.mul_u16(signs, elements!(simd, u16, |at| 64 >> (at % 4 * 2)))[0];
        [entries, simd.mul_sign(x, own_bit_on_top)]
    }

    fn scale(&self) -> f16;

    /// In step order. If a sub-block has two factors, each fills both halves of its lane.
    fn factors<S: Simd>(&self, simd: S) -> [S::Vector; 2];

    /// In step order, the F32 ratio of the weights' zero point to that of the format's kind. None if they have none.
    #[inline(always)]
    fn zero_point_ratios<S: Simd>(&self, _simd: S) -> Option<S::Vector> {
        None
    }
}

/// The sub-block that a lane has in step order.
#[inline(always)]
pub(super) const fn sub_block_of(lane: usize) -> usize {
    lane % 4 * 2 + lane / 4
}

/// Puts lane `source(sub_block)` of `vectors` in step order.
#[inline(always)]
pub(super) fn in_step_order<S: Simd, const N: usize>(
    simd: S,
    mut vectors: [S::Vector; N],
    source: impl Fn(usize) -> usize,
) -> S::Vector {
    // Or the compiler would load each lane on its own.
    for vector in &mut vectors {
        simd.black_box(vector);
    }
    let lanes: &[i32] = cast_slice(&vectors);
    simd.gather(|lane| lanes[source(sub_block_of(lane))])
}

/// Shuffles the sixteen bytes of a block from `offset` on into both segments.
#[inline(always)]
pub(super) fn pick<S: Simd, B: Block>(simd: S, block: &B, offset: usize, indices: S::Vector) -> S::Vector {
    simd.shuffle_bytes(simd.gather_segments(|_| SubBlockRef { block, index: 0 }.segment(offset)), indices)
}

/// Those sixteen bytes as 16 bits each.
#[inline(always)]
pub(super) fn widened<S: Simd, B: Block>(simd: S, block: &B, offset: usize) -> S::Vector {
    simd.and(pick(simd, block, offset, elements!(simd, u8, |at| at / 2)), simd.splat(0x00ff_00ff))
}

/// Spreads each 16 bits' byte of signs, so that one shift brings an even sign to the top of the low byte and the next to
/// the top of the high one. The lowest bit of either is set, so that no such shift leaves zero.
#[inline(always)]
pub(super) fn spread_signs<S: Simd>(simd: S, signs: S::Vector) -> S::Vector {
    simd.or(simd.or(simd.shift_left(signs, 8), simd.shift_left(signs, 1)), simd.splat(0x0101_0101))
}

/// The same for the seven signs that end each 16 bits, and the eighth that makes their parity even.
#[inline(always)]
pub(super) fn spread_with_parity<S: Simd>(simd: S, words: S::Vector) -> S::Vector {
    let seven = simd.mul_u16(bits(simd, words, 9, 0x007f_007f), simd.splat(0x0102_0102))[0];
    let folded = simd.and(simd.xor(seven, simd.shift_right(seven, simd.splat(4))), simd.splat(0x0f00_0f00));
    simd.or(seven, simd.shuffle_bytes(constant!(simd, |byte| byte.count_ones() << 7 | 1), folded))
}

/// For each seven signs of a `SignsAndFactor`, the first of two bytes that hold them.
pub(super) const FIRST_SIGN_BYTES: [usize; 4] = [0, 0, 1, 2];

/// [`spread_with_parity`] for such pairs of bytes.
#[inline(always)]
pub(super) fn spread_fields<S: Simd>(simd: S, pairs: S::Vector) -> S::Vector {
    let to_top = elements!(simd, u16, |at| 1 << (9 + 8 * FIRST_SIGN_BYTES[at % 4] - at % 4 * 7));
    spread_with_parity(simd, simd.mul_u16(pairs, to_top)[0])
}

/// [`Gemv256::entries`] of eight values each.
#[inline(always)]
pub(super) fn load_entries<S: Int8Dot>(simd: S, first: usize, entry: impl Fn(usize) -> [u8; 8]) -> S::Vector {
    simd.gather_eights([entry(first), entry(first + 1), entry(first + 4), entry(first + 5)])
}

/// [`BlockFormat::gemv`]. It is compiled once for all the ISA levels that have AVX2.
#[inline(always)]
pub(super) fn gemv<S: Int8Dot, B: Gemv256>(
    simd: S,
    rows: [&[B]; GEMV_COLUMNS],
    x_blocks: &[ActivationBlock],
    prefetcher: &mut GemvPrefetcher,
) -> Option<[f32; GEMV_COLUMNS]> {
    if const { S::Base::HAS_DOT_PAIRS } { Some(enter(simd.base(), rows, x_blocks, prefetcher)) } else { None }
}

/// Not inlined, so that the ISA levels share it.
fn enter<S: Int8Dot, B: Gemv256>(
    simd: S,
    rows: [&[B]; GEMV_COLUMNS],
    x_blocks: &[ActivationBlock],
    prefetcher: &mut GemvPrefetcher,
) -> [f32; GEMV_COLUMNS] {
    vectorized!(simd, dot_rows(simd, rows, x_blocks, prefetcher))
}

#[inline(always)]
fn dot_rows<S: Int8Dot, B: Gemv256>(
    simd: S,
    rows: [&[B]; GEMV_COLUMNS],
    x_blocks: &[ActivationBlock],
    prefetcher: &mut GemvPrefetcher,
) -> [f32; GEMV_COLUMNS] {
    debug_assert!(S::SEGMENTS == 2 && S::HAS_DOT_PAIRS);
    let mut acc = [simd.zero(); GEMV_COLUMNS];
    let mut eights = [Eights { indices: [0; EIGHTS], signs: [0; EIGHTS] }; GEMV_COLUMNS];
    for (index, x_blocks) in x_blocks.as_chunks().0.iter().enumerate() {
        prefetcher.advance(size_of::<B>());
        let blocks: [&B; GEMV_COLUMNS] = array(|column| &rows[column][index]);
        for (block, eights) in blocks.iter().zip(&mut eights) {
            block.prepare(simd, 0, eights);
            block.prepare(simd, 1, eights);
        }
        black_box(&mut eights);
        let activations = Activations::new::<B::Kind>(simd, x_blocks);
        for ((acc, block), eights) in acc.iter_mut().zip(blocks).zip(&eights) {
            // SAFETY: the format has just prepared them.
            *acc = unsafe { activations.add(*acc, block, eights) };
        }
    }
    let totals = lane_totals(simd, acc);
    array(|column| totals[column] * B::FRACTION)
}

/// The activations of one block.
struct Activations<'a, S: Int8Dot> {
    simd: S,
    x_blocks: &'a [ActivationBlock; 2],
    /// In step order, as are the sums.
    scales: S::Vector,
    /// F32.
    sums: [S::Vector; 2],
}

impl<'a, S: Int8Dot> Activations<'a, S> {
    #[inline(always)]
    fn new<C: QuantKind>(simd: S, x_blocks: &'a [ActivationBlock; 2]) -> Self {
        let mut sums = [simd.zero(); 2];
        for (part, sums) in sums.iter_mut().enumerate() {
            let in_order = simd.gather_segments(|at| cast(x_blocks[at].sums[part]));
            *sums = C::sums_to_f32(simd, in_step_order(simd, [in_order], |sub_block| sub_block));
        }
        let scales = simd.gather_segments(|at| cast(x_blocks[at].scales));
        Activations { simd, x_blocks, scales: in_step_order(simd, [scales], |sub_block| sub_block), sums }
    }

    /// # Safety
    ///
    /// As [`Gemv256::entries`].
    #[inline(always)]
    unsafe fn add<B: Gemv256>(&self, acc: S::Vector, block: &B, eights: &Eights) -> S::Vector {
        let simd = self.simd;
        let (mut scales, mut factors) =
            (simd.mul_f32(self.scales, simd.gather_f16(|_| block.scale())), block.factors(simd));
        for factors in &mut factors {
            let one = simd.splat(if B::Kind::SCALES == 1 { 1 } else { 0x0001_0001 });
            *factors = simd.or(simd.add_i32(*factors, *factors), one);
        }
        let mut sums = self.sums[0];
        if B::Kind::SCALES == 1 {
            scales = simd.mul_f32(scales, simd.i32_to_f32(factors[0]));
        } else {
            sums = simd.mul_f32(sums, simd.i32_to_f32(bits(simd, factors[0], 16, 0xffff)));
            sums = simd.mul_add_f32(self.sums[1], simd.i32_to_f32(bits(simd, factors[1], 16, 0xffff)), sums);
        }
        let mut acc = match block.zero_point_ratios(simd) {
            Some(ratios) => simd.mul_add_f32(simd.mul_f32(sums, ratios), scales, acc),
            None => acc,
        };
        // SAFETY: the caller's terms. Unrolled by hand, so that each shuffle is a constant.
        unsafe {
            acc = simd.mul_add_f32(self.products(block, eights, factors, 0), of_step(simd, scales, 0), acc);
            acc = simd.mul_add_f32(self.products(block, eights, factors, 1), of_step(simd, scales, 1), acc);
            acc = simd.mul_add_f32(self.products(block, eights, factors, 2), of_step(simd, scales, 2), acc);
            simd.mul_add_f32(self.products(block, eights, factors, 3), of_step(simd, scales, 3), acc)
        }
    }

    /// A step's dot products as F32. If a sub-block has two `factors`, they are applied.
    ///
    /// # Safety
    ///
    /// As [`Gemv256::entries`].
    #[inline(always)]
    unsafe fn products<B: Gemv256>(
        &self,
        block: &B,
        eights: &Eights,
        factors: [S::Vector; 2],
        step: usize,
    ) -> S::Vector {
        let (simd, mut dots) = (self.simd, self.simd.zero());
        let signs = simd.gather_segments(|_| cast(eights.signs.as_chunks::<8>().0[step]));
        let own_signs = [
            elements!(simd, u8, |at| at / 16 * 8 + at / 8 % 2 * 2 + at % 2),
            elements!(simd, u8, |at| at / 16 * 8 + at / 8 % 2 * 2 + at % 2 + 4),
        ];
        for half in 0..2 {
            // SAFETY: the caller's terms.
            let entries = unsafe { block.entries(simd, eights, 8 * step + 2 * half) };
            let x = simd.load(&self.x_blocks[step / 2].words[half][step % 2 * 2..]);
            let [weights, x] = B::operands(simd, entries, simd.shuffle_bytes(signs, own_signs[half]), x);
            dots = match B::Kind::SCALES {
                1 => simd.dot_unsigned(dots, weights, x),
                _ => simd.add_i32(
                    dots,
                    simd.dot_i16(simd.dot_pairs(weights, x), of_step(simd, factors[half], step)),
                ),
            };
        }
        simd.i32_to_f32(if B::Kind::SCALES == 1 { simd.widen_unsigned(dots) } else { dots })
    }
}

/// Fills each segment with its sub-block's lane of a vector in step order.
#[inline(always)]
fn of_step<S: Simd>(simd: S, lanes: S::Vector, step: usize) -> S::Vector {
    simd.shuffle_bytes(lanes, simd.splat(0x0302_0100 + 0x0404_0404 * step as i32))
}
