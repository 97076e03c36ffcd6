//! IQ3_S and IQ3_XXS, which have four values in an entry.

use gyre_ops::formats::{BlockIq3S, BlockIq3Xxs, IQ3_S_CODEBOOK, IQ3_XXS_CODEBOOK};

use super::gemv::*;
use super::*;

static IQ3_XXS_PACKED: [i32; 256] = packed(&IQ3_XXS_CODEBOOK, 4);

static IQ3_XXS_EXPANDED: Expanded<4, 256> = expanded(&IQ3_XXS_CODEBOOK, 0);

/// Both of IQ3_S's entries whose indices end in a byte: the first in the low nibbles, and the second in the high ones.
static IQ3_S_PAIRS: [i32; 256] = {
    let (singles, mut table, mut index) = (packed(&IQ3_S_CODEBOOK, 4), [0; 256], 0);
    while index < table.len() {
        table[index] = singles[index] | singles[index + 256] << 4;
        index += 1;
    }
    table
};

/// The first eight bytes of each segment, as 16 bits each.
#[inline(always)]
fn widen_bytes<S: Simd>(simd: S, bytes: S::Vector) -> S::Vector {
    simd.and(simd.shuffle_bytes(bytes, constant!(simd, |byte| byte / 2)), simd.splat(0x00ff_00ff))
}

impl BlockFormat for BlockIq3S {
    type Kind = Symmetric<5>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let high_bits = own_bytes::<1, _, _>(simd, &sub_block, offset_of!(Self, high_bits));
        let mut digits = [simd.zero(); 2];
        if S::HAS_TABLE_LOOKUP {
            let low = own_bytes::<8, _, _>(simd, &sub_block, offset_of!(Self, indices));
            let own_bit = constant!(simd, |byte| 1 << (byte / 2));
            let high =
                simd.and(simd.equal_bytes(simd.and(high_bits, own_bit), own_bit), simd.splat(0x0100_0100));
            digits = simd.look_up_nibbles(&IQ3_S_CODEBOOK.entries, simd.or(widen_bytes(simd, low), high));
        } else {
            // The loads need only the stored bytes. An index that came from a vector would make each wait for it.
            for (half, digits) in digits.iter_mut().enumerate() {
                let pairs = simd.gather(|lane| {
                    let SubBlockRef { block, index } = sub_block(lane / 4);
                    IQ3_S_PAIRS[usize::from(block.indices[8 * index + 4 * half + lane % 4])]
                });
                // The byte is repeated, so shifting by six more puts the lane's bit at bit 2.
                let shifts =
                    simd.shift_right(high_bits, simd.gather(|lane| (6 + 4 * half + lane % 4) as i32));
                *digits = simd
                    .and(simd.shift_right(pairs, simd.and(shifts, simd.splat(4))), simd.splat(0x0707_0707));
            }
        }
        let signs = own_bytes::<4, _, _>(simd, &sub_block, offset_of!(Self, signs));
        let quants = const { signed_quants(IQ3_S_CODEBOOK.levels, 16) };
        quants_of(simd, quants, digits, expand_signs(simd, signs))
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let lanes = Lanes { simd, sub_block };
        let factors = lanes.shift(lanes.words(size_of::<Self>() - 16)[3], |index| 4 * index);
        Scales::without_offsets(simd, odd_multiple(simd, simd.f16_to_f32(lanes.words(0)[0]), factors, 0, 15))
    }
}

impl BlockFormat for BlockIq3Xxs {
    type Kind = Symmetric<7>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let mut digits = [simd.zero(); 2];
        if S::HAS_TABLE_LOOKUP {
            let indices = own_bytes::<8, _, _>(simd, &sub_block, offset_of!(Self, indices));
            digits = simd.look_up_nibbles(&IQ3_XXS_CODEBOOK.entries, widen_bytes(simd, indices));
        } else {
            for (half, digits) in digits.iter_mut().enumerate() {
                *digits = simd.gather(|lane| {
                    let SubBlockRef { block, index } = sub_block(lane / 4);
                    IQ3_XXS_PACKED[usize::from(block.indices[8 * index + 4 * half + lane % 4])]
                });
            }
        }
        let signs = own_bytes::<4, _, _>(simd, &sub_block, offset_of!(Self, signs_and_factors));
        let signs = unpacked(simd, signs_before_factor(simd, signs));
        quants_of(simd, const { signed_quants(IQ3_XXS_CODEBOOK.levels, 64) }, digits, signs)
    }

    #[inline(always)]
    fn gemv<S: Int8Dot>(
        simd: S,
        rows: [&[Self]; GEMV_COLUMNS],
        x_blocks: &[ActivationBlock],
        prefetcher: &mut GemvPrefetcher,
    ) -> Option<[f32; GEMV_COLUMNS]> {
        if const { S::HAS_TABLE_LOOKUP } { None } else { gemv(simd, rows, x_blocks, prefetcher) }
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let words = Lanes { simd, sub_block: &sub_block }.word_at::<4>(offset_of!(Self, signs_and_factors));
        Scales::without_offsets(simd, odd_multiple(simd, first_f16(simd, &sub_block, 0.25), words, 28, 15))
    }
}

impl Gemv256 for BlockIq3Xxs {
    const FRACTION: f32 = 0.25;

    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, half: usize, eights: &mut Eights) {
        let bytes = elements!(simd, u8, |at| at / 8 * 4 + FIRST_SIGN_BYTES[at / 2 % 4] + at % 2);
        let pairs = pick(simd, self, offset_of!(Self, signs_and_factors) + 16 * half, bytes);
        simd.store(spread_fields(simd, pairs), &mut eights.signs[16 * half..]);
    }

    #[inline(always)]
    unsafe fn entries<S: Int8Dot>(&self, simd: S, _: &Eights, first: usize) -> S::Vector {
        simd.gather(|lane| {
            let index = reload(&self.indices[2 * first + lane / 4 * 8 + lane % 4]);
            cast(IQ3_XXS_EXPANDED.0[usize::from(index)])
        })
    }

    #[inline(always)]
    fn scale(&self) -> f16 {
        self.scale
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S) -> [S::Vector; 2] {
        [bits(simd, in_step_order(simd, [simd.load(&self.signs_and_factors)], |sub_block| sub_block), 28, 15);
            2]
    }
}
