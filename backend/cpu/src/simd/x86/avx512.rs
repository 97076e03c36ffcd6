//! The 512-bit ISA level.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{Avx2, features, intrinsics};
use crate::simd::{Int8Dot, Segment, Simd, array, methods};

features!(vnni: "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni");

/// Proof of AVX-512 with VNNI.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(Avx2<false>);

impl Avx512 {
    pub(in crate::simd) fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| vnni::detect()).map(Self)
    }
}

impl Simd for Avx512 {
    type Vector = __m512i;
    type Floats = Self;

    const REGISTERS: usize = 32;
    const MAY_HAVE_BF16_DOT: bool = true;
    const HAS_TABLE_LOOKUP: bool = true;

    fn floats(self) -> Self {
        self
    }

    fn has_bf16_dot(self) -> bool {
        is_x86_feature_detected!("avx512bf16")
    }

    #[inline(always)]
    unsafe fn dot_bf16(self, acc: __m512i, a: __m512i, b: __m512i) -> __m512i {
        /// In assembly, so that it can be inlined into a kernel that is compiled without the feature.
        #[inline]
        #[target_feature(enable = "avx512f")]
        unsafe fn dot(mut acc: __m512i, a: __m512i, b: __m512i) -> __m512i {
            // SAFETY: the caller knows that the instruction is there, and it touches only these registers.
            unsafe {
                asm!(
                    "vdpbf16ps {}, {}, {}",
                    inout(zmm_reg) acc, in(zmm_reg) a, in(zmm_reg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            acc
        }
        // SAFETY: `self` proves AVX-512, and the caller the rest.
        unsafe { dot(acc, a, b) }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that `detect` passed.
        unsafe { vnni::Kernel::enter(kernel) }
    }

    intrinsics! {
    splat(bits: i32) = _mm512_set1_epi32(bits);
    splat_segments(words: &[i32]) = _mm512_permutexvar_epi32(
        cast([[0; 4], [1; 4], [2; 4], [3i32; 4]]),
        _mm512_castsi128_si512(cast([words[0], words[1], words[2], words[3]])),
    );
    transpose(rows: [__m512i; 4]) -> [__m512i; 4] = {
        let [a, b, c, d] = rows;
        let low = (_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d));
        let high = (_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d));
        [
            _mm512_unpacklo_epi64(low.0, low.1),
            _mm512_unpackhi_epi64(low.0, low.1),
            _mm512_unpacklo_epi64(high.0, high.1),
            _mm512_unpackhi_epi64(high.0, high.1),
        ]
    };
    pack_i8(vectors: [__m512i; 4]) = {
        let [a, b, c, d] = vectors;
        _mm512_packs_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d))
    };
    shift_left(a, count: i32) = _mm512_sllv_epi32(a, _mm512_set1_epi32(count));
    interleave(rows: [__m512i; 2]) -> [__m512i; 2] =
        [_mm512_unpacklo_epi32(rows[0], rows[1]), _mm512_unpackhi_epi32(rows[0], rows[1])];
    xor(a, b) = _mm512_xor_si512(a, b);
    and(a, b) = _mm512_and_si512(a, b);
    or(a, b) = _mm512_or_si512(a, b);
    shift_right(a, counts) = _mm512_srlv_epi32(a, counts);
    shuffle_bytes(table, indices) = _mm512_shuffle_epi8(table, indices);
    equal_bytes(a, b) = _mm512_movm_epi8(_mm512_cmpeq_epi8_mask(a, b));
    f16_to_f32(a) = cast(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(a)));
    max_i32(a, b) = _mm512_max_epi32(a, b);
    add_i32(a, b) = _mm512_add_epi32(a, b);
    mul_i32(a, b) = _mm512_mullo_epi32(a, b);
    add_pairs(a, b) = _mm512_add_epi32(
        cast(_mm512_shuffle_ps::<0b1000_1000>(cast(a), cast(b))),
        cast(_mm512_shuffle_ps::<0b1101_1101>(cast(a), cast(b))),
    );
    add_small_pairs(a, b) = _mm512_madd_epi16(_mm512_packs_epi32(a, b), _mm512_set1_epi16(1));
    min_i32(a, b) = _mm512_min_epi32(a, b);
    dot_i16(a, b) = _mm512_madd_epi16(a, b);
    mul_u16(a, b) -> [__m512i; 2] = [_mm512_mullo_epi16(a, b), _mm512_mulhi_epu16(a, b)];
    i32_to_f32(a) = cast(_mm512_cvtepi32_ps(a));
    add_f32(a, b) = cast(_mm512_add_ps(cast(a), cast(b)));
    sub_f32(a, b) = cast(_mm512_sub_ps(cast(a), cast(b)));
    mul_f32(a, b) = cast(_mm512_mul_ps(cast(a), cast(b)));
    div_f32(a, b) = cast(_mm512_div_ps(cast(a), cast(b)));
    mul_add_f32(a, b, c) = cast(_mm512_fmadd_ps(cast(a), cast(b), cast(c)));
    }

    /// A permute looks in 64 entries, and the higher bits of an index choose among the results. That is faster than
    /// a gather instruction, which AMD's processors and some of Intel's run slowly.
    #[inline(always)]
    fn look_up_nibbles<const N: usize>(self, table: &[u16; N], indices: __m512i) -> [__m512i; 2] {
        const { assert!(N.is_power_of_two() && 64 <= N && N <= 2048) };
        let mut found = [self.zero(); 32];
        // SAFETY: `self` proves AVX-512.
        unsafe {
            for (found, entries) in found.iter_mut().zip(table.as_chunks::<64>().0) {
                *found = _mm512_permutex2var_epi16(self.load(entries), indices, self.load(&entries[32..]));
            }
            for bit in 6..N.ilog2() {
                let is_set = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(1 << bit));
                for at in 0..N >> (bit + 1) {
                    found[at] = _mm512_mask_blend_epi16(is_set, found[2 * at], found[2 * at + 1]);
                }
            }
            let [low, high] = self.nibbles(found[0]);
            [_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)]
        }
    }

    #[inline(always)]
    fn gather(self, lane: impl Fn(usize) -> i32) -> __m512i {
        cast(array::<_, 16>(lane))
    }

    #[inline(always)]
    fn gather_f16(self, lane: impl Fn(usize) -> f16) -> __m512i {
        let f16s = [
            [lane(0), lane(1), lane(2), lane(3), lane(4), lane(5), lane(6), lane(7)],
            [lane(8), lane(9), lane(10), lane(11), lane(12), lane(13), lane(14), lane(15)],
        ];
        // SAFETY: `self` proves AVX-512.
        cast(unsafe { _mm512_cvtph_ps(cast(f16s)) })
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16]) -> __m512i {
        // SAFETY: `self` proves AVX-512, and the slice holds all that is read.
        cast(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(values[..Self::LANES].as_ptr().cast())) })
    }

    #[inline(always)]
    fn gather_segments(self, segment: impl Fn(usize) -> Segment) -> __m512i {
        let [a, b, c, d] = [cast(segment(0)), cast(segment(1)), cast(segment(2)), cast(segment(3))];
        // SAFETY: `self` proves AVX-512.
        unsafe {
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(_mm256_set_m128i(b, a)), _mm256_set_m128i(d, c))
        }
    }

    #[inline(always)]
    fn black_box(self, vector: &mut __m512i) {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn in_register(vector: &mut __m512i) {
            // SAFETY: there is no instruction.
            unsafe { asm!("/* {} */", inout(zmm_reg) * vector, options(nomem, nostack, preserves_flags)) }
        }
        // SAFETY: `self` proves AVX-512.
        unsafe { in_register(vector) }
    }
}

impl Int8Dot for Avx512 {
    type Base = Avx2<false>;

    const WEIGHT_BIAS: i32 = 128;

    fn base(self) -> Avx2<false> {
        self.0
    }

    intrinsics! {
        dot_signed(acc, weights, x) = _mm512_dpbusd_epi32(acc, weights, x);
    }
}
