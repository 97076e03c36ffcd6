//! The two 256-bit ISA levels, which differ only in their dot products.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{features, intrinsics};
use crate::simd::{Int8Dot, Segment, Simd, array, methods};

features!(plain: "avx2", "fma", "f16c");
features!(vnni: "avx2", "fma", "f16c", "avxvnni");

/// Proof of AVX2, FMA and F16C, and with `VNNI` of AVX-VNNI.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub(in crate::simd) fn detect() -> Option<Self> {
        (if VNNI { vnni::detect() } else { plain::detect() }).then_some(Self(()))
    }
}

/// Hides where a value came from. Accumulators pass through here, or the compiler reassociates their additions into a
/// tree that does not fit the registers.
#[inline]
#[target_feature(enable = "avx")]
fn opaque(mut vector: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}

/// A broadcast from memory is only a load, and a blend runs on any port. The compiler would shuffle, which on Intel's
/// older cores has one.
#[inline]
#[target_feature(enable = "avx2")]
fn blend_eights([a, b, c, d]: [[u8; 8]; 4]) -> __m256i {
    let broadcast = |eight| opaque(_mm256_set1_epi64x(cast(eight)));
    let low = _mm256_blend_epi32::<0b0000_1100>(broadcast(a), broadcast(b));
    let high = _mm256_blend_epi32::<0b1100_0000>(broadcast(c), broadcast(d));
    _mm256_blend_epi32::<0b1111_0000>(low, high)
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Vector = __m256i;
    type Floats = Avx2<false>;

    const REGISTERS: usize = 16;

    fn floats(self) -> Avx2<false> {
        Avx2(())
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the matching `detect` passed.
        unsafe { if VNNI { vnni::Kernel::enter(kernel) } else { plain::Kernel::enter(kernel) } }
    }

    intrinsics! {
        splat(bits: i32) = _mm256_set1_epi32(bits);
        splat_segments(words: &[i32]) = {
            let (a, b) = (words[0], words[1]);
            _mm256_setr_epi32(a, a, a, a, b, b, b, b)
        };
        transpose(rows: [__m256i; 4]) -> [__m256i; 4] = {
            let [a, b, c, d] = rows;
            let low = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
            let high = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
            [
                _mm256_unpacklo_epi64(low.0, low.1),
                _mm256_unpackhi_epi64(low.0, low.1),
                _mm256_unpacklo_epi64(high.0, high.1),
                _mm256_unpackhi_epi64(high.0, high.1),
            ]
        };
        pack_i8(vectors: [__m256i; 4]) = {
            let [a, b, c, d] = vectors;
            _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d))
        };
        shift_left(a, count: i32) = _mm256_sllv_epi32(a, _mm256_set1_epi32(count));
        interleave(rows: [__m256i; 2]) -> [__m256i; 2] =
            [_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[0], rows[1])];
        xor(a, b) = _mm256_xor_si256(a, b);
        and(a, b) = _mm256_and_si256(a, b);
        or(a, b) = _mm256_or_si256(a, b);
        shift_right(a, counts) = _mm256_srlv_epi32(a, counts);
        shuffle_bytes(table, indices) = _mm256_shuffle_epi8(table, indices);
        equal_bytes(a, b) = _mm256_cmpeq_epi8(a, b);
        f16_to_f32(a) = {
            let low_halves = _mm256_shuffle_epi8(a, _mm256_set1_epi64x(0x0d0c_0908_0504_0100));
            cast(_mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64::<0b1000>(low_halves))))
        };
        max_i32(a, b) = _mm256_max_epi32(a, b);
        add_i32(a, b) = _mm256_add_epi32(a, b);
        mul_i32(a, b) = _mm256_mullo_epi32(a, b);
        add_pairs(a, b) = _mm256_add_epi32(
            cast(_mm256_shuffle_ps::<0b1000_1000>(cast(a), cast(b))),
            cast(_mm256_shuffle_ps::<0b1101_1101>(cast(a), cast(b))),
        );
        add_small_pairs(a, b) = _mm256_madd_epi16(_mm256_packs_epi32(a, b), _mm256_set1_epi16(1));
        min_i32(a, b) = _mm256_min_epi32(a, b);
        dot_i16(a, b) = _mm256_madd_epi16(a, b);
        mul_u16(a, b) -> [__m256i; 2] = [_mm256_mullo_epi16(a, b), _mm256_mulhi_epu16(a, b)];
        i32_to_f32(a) = cast(_mm256_cvtepi32_ps(a));
        add_f32(a, b) = cast(_mm256_add_ps(cast(a), cast(b)));
        sub_f32(a, b) = cast(_mm256_sub_ps(cast(a), cast(b)));
        mul_f32(a, b) = cast(_mm256_mul_ps(cast(a), cast(b)));
        div_f32(a, b) = cast(_mm256_div_ps(cast(a), cast(b)));
        mul_add_f32(a, b, c) = cast(_mm256_fmadd_ps(cast(a), cast(b), cast(c)));
    }

    #[inline(always)]
    fn gather(self, lane: impl Fn(usize) -> i32) -> __m256i {
        cast(array::<_, 8>(lane))
    }

    #[inline(always)]
    fn gather_f16(self, lane: impl Fn(usize) -> f16) -> __m256i {
        let f16s = [lane(0), lane(1), lane(2), lane(3), lane(4), lane(5), lane(6), lane(7)];
        // SAFETY: `self` proves F16C.
        cast(unsafe { _mm256_cvtph_ps(cast(f16s)) })
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16]) -> __m256i {
        // SAFETY: `self` proves F16C, and the slice holds all that is read.
        cast(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(values[..Self::LANES].as_ptr().cast())) })
    }

    #[inline(always)]
    fn gather_segments(self, segment: impl Fn(usize) -> Segment) -> __m256i {
        let (low, high) = (cast(segment(0)), cast(segment(1)));
        // SAFETY: `self` proves AVX2.
        unsafe { _mm256_set_m128i(high, low) }
    }

    #[inline(always)]
    fn black_box(self, vector: &mut __m256i) {
        // SAFETY: `self` proves AVX.
        *vector = unsafe { opaque(*vector) };
    }
}

impl Int8Dot for Avx2<false> {
    type Base = Self;

    const HAS_DOT_INSTRUCTION: bool = false;
    const I16_ACCUMULATORS: bool = true;
    const HAS_DOT_PAIRS: bool = true;

    fn base(self) -> Avx2<false> {
        Avx2(())
    }

    intrinsics! {
        // With the weight's sign moved to the activation, a pair is at most 2 x 128 x 127: no saturation.
        dot_signed(acc, weights, x) = {
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights));
            opaque(_mm256_add_epi32(acc, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
        };
        // Eight pairs are at most 8 x 2 x 15 x 127, which fits 16 bits.
        dot_unsigned(acc, weights, x) = opaque(_mm256_add_epi16(acc, _mm256_maddubs_epi16(weights, x)));
        widen_unsigned(acc) = _mm256_madd_epi16(acc, _mm256_set1_epi16(1));
        dot_pairs(weights, x) = opaque(_mm256_maddubs_epi16(weights, x));
        mul_sign(bytes, signs) = _mm256_sign_epi8(bytes, signs);
        gather_eights(eights: [[u8; 8]; 4]) = blend_eights(eights);
        exact_parts(bytes) -> [__m256i; 2] =
            [_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(bytes)), _mm256_srai_epi16::<8>(bytes)];
    }
}

impl Int8Dot for Avx2<true> {
    type Base = Avx2<false>;

    const WEIGHT_BIAS: i32 = 128;
    const HAS_DOT_PAIRS: bool = true;

    fn base(self) -> Avx2<false> {
        Avx2(())
    }

    intrinsics! {
        dot_signed(acc, weights, x) = _mm256_dpbusd_avx_epi32(acc, weights, x);
        dot_pairs(weights, x) = opaque(_mm256_maddubs_epi16(weights, x));
    }
}
