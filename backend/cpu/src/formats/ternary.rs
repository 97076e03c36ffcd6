//! The formats of one and two bits with a single scale in each block. A weight is its quant less one.

use gyre_ops::formats::{BlockQ1_0, BlockQ2_0, BlockTq1_0, BlockTq2_0};

use super::quants::Ternary;
use super::unpack::{Lanes, by_segment, constant, expand_bits, fields, lanes_of, own_bytes};
use super::*;

impl BlockFormat for BlockQ1_0 {
    type Kind = Ternary;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let own = own_bytes::<4, _, _>(simd, &sub_block, offset_of!(Self, quants));
        let two = simd.splat(0x0202_0202);
        [simd.and(expand_bits(simd, own, 0), two), simd.and(expand_bits(simd, own, 1), two)]
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        Scales::without_offsets(simd, simd.f16_to_f32(Lanes { simd, sub_block }.words(0)[0]))
    }
}

impl BlockFormat for BlockQ2_0 {
    type Kind = Ternary;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let bytes = simd.gather_segments(|at| sub_block(at).block.quants);
        let mut quants = [simd.zero(); 2];
        for (half, quants) in quants.iter_mut().enumerate() {
            let word = by_segment(simd, |at| 0x0302_0100 + (2 * sub_block(at).index + half) * 0x0404_0404);
            // Lane `i` gets field `i` of each of four bytes, which is the transpose of their order.
            let planes = simd.shift_right(simd.shuffle_bytes(bytes, word), lanes_of(simd, [0, 2, 4, 6]));
            let transpose = constant!(simd, |byte| byte % 4 * 4 + byte / 4);
            *quants = simd.shuffle_bytes(simd.and(planes, simd.splat(0x0303_0303)), transpose);
        }
        quants
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        Scales::without_offsets(simd, simd.f16_to_f32(Lanes { simd, sub_block }.words(0)[0]))
    }
}

impl BlockFormat for BlockTq2_0 {
    type Kind = Ternary;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        fields::<2, 32, _, _>(simd, &sub_block, offset_of!(Self, quants))
    }

    #[inline(always)]
    fn gemv<S: Int8Dot>(
        simd: S,
        rows: [&[Self]; GEMV_COLUMNS],
        x_blocks: &[ActivationBlock],
        prefetcher: &mut GemvPrefetcher,
    ) -> Option<[f32; GEMV_COLUMNS]> {
        if const { S::HAS_DOT_PAIRS } {
            Some(tq2_0_gemv::gemv(simd, rows, x_blocks, prefetcher))
        } else {
            None
        }
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        Scales::without_offsets(simd, Lanes { simd, sub_block }.last_f16())
    }
}

/// For each sixteen values of TQ1_0, the power of three that brings their digits to the top of their bytes.
static POWERS: [[u16; 8]; 16] = {
    let (mut powers, mut at) = ([[0; 8]; 16], 0);
    while at < 16 * 8 {
        let place = match at / 8 {
            sixteen @ ..10 => sixteen / 2,
            sixteen @ 10..15 => sixteen - 10,
            _ => at % 8 / 2,
        };
        powers[at / 8][at % 8] = 3_u16.pow(place as u32);
        at += 1;
    }
    powers
};

impl BlockFormat for BlockTq1_0 {
    type Kind = Ternary;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let mut quants = [simd.zero(); 2];
        for (half, quants) in quants.iter_mut().enumerate() {
            let bytes = simd.gather_segments(
                #[inline(always)]
                |at| match 2 * sub_block(at).index + half {
                    ..10 => sub_block(at).segment(16 * half),
                    10..15 => sub_block(at).segment(32),
                    _ => cast([u32::from_ne_bytes(sub_block(at).block.quants.as_chunks().0[12]); 4]),
                },
            );
            let powers = simd.gather_segments(|at| cast(POWERS[2 * sub_block(at).index + half]));
            // At the top of 16 bits, a product wraps as the byte's would. Its digit is what tripling it carries out.
            let (tops, three) = (simd.splat(0xff00_ff00_u32.cast_signed()), simd.splat(0x0003_0003));
            let even = simd.mul_u16(simd.and(simd.shift_left(bytes, 8), tops), powers)[0];
            let odd = simd.mul_u16(simd.and(bytes, tops), powers)[0];
            *quants = simd.or(simd.mul_u16(even, three)[1], simd.shift_left(simd.mul_u16(odd, three)[1], 8));
        }
        quants
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        Scales::without_offsets(simd, Lanes { simd, sub_block }.last_f16())
    }
}
