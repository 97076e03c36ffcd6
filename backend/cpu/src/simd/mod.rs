//! The vector operations that the kernels are written in, and one type per tier that provides them.
//!
//! Only detection builds a tier's value, so holding one proves that its instructions exist. A kernel is
//! generic over [`Simd`] and `#[inline(always)]`, and is reached through [`Simd::enter`]: that compiles it
//! with the tier's features. A closure inside a kernel does not inherit them, so it holds scalar code only.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod level;
pub(crate) mod math;
mod portable;

use bytemuck::{Pod, Zeroable};

pub use level::Isa;
pub(crate) use level::{IsaLevel, vectorized, with_simd};

pub(crate) const CACHE_LINE: usize = 64;

/// The most 32-bit lanes that any tier has.
pub(crate) const MAX_LANES: usize = 16;

/// Sixteen bytes, or four lanes: the part of a vector that cheap shuffles stay inside.
pub(crate) type Segment = [u8; 16];

/// [`std::array::from_fn`] for kernels. That one and `map` may stay calls, which hides slice lengths from the
/// kernel and leaves bounds checks in its inner loop.
#[inline(always)]
pub(crate) fn array<T: Copy, const N: usize>(item: impl Fn(usize) -> T) -> [T; N] {
    let mut items = [item(0); N];
    for (index, slot) in items.iter_mut().enumerate().skip(1) {
        *slot = item(index);
    }
    items
}

/// Asks for the cache line at `address`, which need not be valid, in the second-level cache.
#[inline(always)]
pub(crate) fn prefetch_far(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// A tier's instructions. Integer arithmetic wraps, and no float operation is fused unless it says so.
pub(crate) trait Simd: Copy + Send + Sync {
    /// A register. Each operation says how it reads the bits.
    type Vector: Pod;

    /// The tier whose float kernels serve this one, so that they are compiled once.
    type Floats: Simd;

    /// Bytes in a vector.
    const BYTES: usize = size_of::<Self::Vector>();
    /// 32-bit lanes in a vector.
    const LANES: usize = Self::BYTES / 4;
    /// Segments in a vector.
    const SEGMENTS: usize = Self::BYTES / 16;
    /// How many vector registers there are.
    const REGISTERS: usize;
    /// Whether one instruction sums four products of an unsigned and a signed byte without saturating.
    const VNNI: bool;

    /// What [`Simd::bias_weights`] adds to each weight.
    const WEIGHT_BIAS: i32 = if Self::VNNI { 128 } else { 0 };
    /// How many vectors [`Simd::exact_parts`] makes of one.
    const EXACT_PARTS: usize = if Self::VNNI { 1 } else { 2 };

    /// Whether [`f32::mul_add`] is one instruction.
    const HAS_FMA: bool = Self::BYTES > 16;
    /// Whether some of the tier's processors have [`Simd::dot_bf16`].
    const MAY_DOT_BF16: bool = false;

    fn isa(self) -> Isa;

    fn floats(self) -> Self::Floats;

    /// Whether [`Simd::dot_bf16`] is there.
    fn dots_bf16(self) -> bool {
        false
    }

    /// Adds each lane's two products of BF16 values to its F32 sum.
    ///
    /// # Safety
    ///
    /// [`Simd::dots_bf16`] must be true.
    unsafe fn dot_bf16(self, _sums: Self::Vector, _a: Self::Vector, _b: Self::Vector) -> Self::Vector {
        unreachable!("the tier has no BF16 product")
    }

    /// Calls `kernel`, which must be `#[inline(always)]`, with this tier's features enabled.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// `bits` in every lane.
    fn splat(self, bits: i32) -> Self::Vector;
    /// Lane `i` is `lane(i)`.
    fn gather(self, lane: impl Fn(usize) -> i32) -> Self::Vector;
    /// Lane `i` is the F32 value of `lane(i)`.
    fn gather_f16(self, lane: impl Fn(usize) -> half::f16) -> Self::Vector;
    /// The F32 values of the first vector's worth of `values`.
    fn load_f16(self, values: &[half::f16]) -> Self::Vector;
    /// Segment `i` is `segment(i)`.
    fn gather_segments(self, segment: impl Fn(usize) -> Segment) -> Self::Vector;
    /// Every lane of segment `i` is `words[i]`.
    fn spread(self, words: &[i32]) -> Self::Vector;
    /// Transposes the four-by-four matrix of lanes in each segment.
    fn transpose(self, rows: [Self::Vector; 4]) -> [Self::Vector; 4];

    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Shifts each lane by `count`, which is below 32.
    fn shift_left(self, a: Self::Vector, count: i32) -> Self::Vector;
    /// Shifts each lane by its own count, filling with zeros. A count of 32 or more leaves nothing.
    fn shift_right(self, a: Self::Vector, counts: Self::Vector) -> Self::Vector;
    /// Each byte of `indices`, which is below 16, picks a byte of its own segment of `table`.
    fn shuffle_bytes(self, table: Self::Vector, indices: Self::Vector) -> Self::Vector;
    /// All ones in the bytes that are equal, and zero in the others.
    fn equal_bytes(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The low and the high nibble of each byte.
    fn nibbles(self, bytes: Self::Vector) -> [Self::Vector; 2];
    fn add_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Each segment has the sums of `a`'s two pairs of lanes in that segment, and then those of `b`'s.
    fn add_pairs(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The same with fewer instructions, for lanes whose values fit 16 bits.
    fn add_small_pairs(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Each segment has that segment's lanes of all four vectors as signed bytes, saturated.
    fn narrow(self, vectors: [Self::Vector; 4]) -> Self::Vector;
    fn min_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Per lane, the sum of the two products of signed 16-bit halves.
    fn dot_i16(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    fn i32_to_f32(self, a: Self::Vector) -> Self::Vector;
    /// The F32 value of the F16 in each lane's low half.
    fn f16_to_f32(self, a: Self::Vector) -> Self::Vector;
    fn add_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, fused where the tier can.
    fn mul_add_f32(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// Bytes as operands of [`Simd::dot_exact`]: unchanged with VNNI, else the even and the odd ones as
    /// signed 16-bit values. Only the first [`Simd::EXACT_PARTS`] results count.
    fn exact_parts(self, bytes: Self::Vector) -> [Self::Vector; 2];
    /// Adds each lane's products of biased weights and activations, right for every value of either.
    fn dot_exact(self, sums: Self::Vector, weights: Self::Vector, codes: Self::Vector) -> Self::Vector;
    /// Adds each lane's four products of biased weights and activations that are never -128.
    fn dot_bytes(self, sums: Self::Vector, weights: Self::Vector, codes: Self::Vector) -> Self::Vector;
    /// The same for weights in 0..16, into sums that start at zero and take at most eight calls. Each further
    /// bit of the weights halves that number.
    /// They may be 16 bits wide until [`Simd::widen_nibble_sums`].
    fn dot_nibbles(self, sums: Self::Vector, weights: Self::Vector, codes: Self::Vector) -> Self::Vector;

    /// Makes 32-bit sums of those from [`Simd::dot_nibbles`].
    #[inline(always)]
    fn widen_nibble_sums(self, sums: Self::Vector) -> Self::Vector {
        sums
    }

    /// Makes the compiler forget what `vector` holds, so that it cannot skip work that repeats.
    #[inline(always)]
    fn conceal(self, vector: &mut Self::Vector) {
        std::hint::black_box(vector);
    }

    /// Asks for the cache line at `address`, which need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// Signed bytes as the dot products want their weights: VNNI needs one unsigned operand.
    #[inline(always)]
    fn bias_weights(self, bytes: Self::Vector) -> Self::Vector {
        if Self::VNNI { self.xor(bytes, self.splat(i32::from_ne_bytes([0x80; 4]))) } else { bytes }
    }

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        Zeroable::zeroed()
    }

    #[inline(always)]
    fn splat_f32(self, value: f32) -> Self::Vector {
        self.splat(bytemuck::cast(value))
    }

    /// The F32 values of the two F16 in each lane, the low one first.
    #[inline(always)]
    fn f16_pairs(self, a: Self::Vector) -> [Self::Vector; 2] {
        [self.f16_to_f32(a), self.f16_to_f32(self.shift_right(a, self.splat(16)))]
    }

    /// The first vector of `values`, padded with zeros if they run out.
    #[inline(always)]
    fn load<T: Pod>(self, values: &[T]) -> Self::Vector {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        match bytes.get(..Self::BYTES) {
            Some(whole) => bytemuck::pod_read_unaligned(whole),
            None => {
                let mut padded = self.zero();
                bytemuck::bytes_of_mut(&mut padded)[..bytes.len()].copy_from_slice(bytes);
                padded
            }
        }
    }

    /// Writes as much of `vector` as fits at the start of `values`.
    #[inline(always)]
    fn store<T: Pod>(self, vector: Self::Vector, values: &mut [T]) {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(values);
        match bytes.get_mut(..Self::BYTES) {
            Some(whole) => whole.copy_from_slice(bytemuck::bytes_of(&vector)),
            None => {
                let (copy, count) = (vector, bytes.len());
                bytes.copy_from_slice(&bytemuck::bytes_of(&copy)[..count]);
            }
        }
    }

    /// Lane `i` of each segment is the sum of that segment's lanes in `vectors[i]`.
    #[inline(always)]
    fn sum_segments_i32(self, [a, b, c, d]: [Self::Vector; 4]) -> Self::Vector {
        self.add_pairs(self.add_pairs(a, b), self.add_pairs(c, d))
    }
}

/// Defines [`Simd`] methods whose body is register-only intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($($name:ident($($operand:ident),*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($operand: Self::Vector),*) -> Self::Vector {
            // SAFETY: `self` proves that the processor has the instructions.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;

/// Defines `detect` and `enter` from one list of features, so that they cannot disagree.
#[cfg(target_arch = "x86_64")]
macro_rules! features {
    ($module:ident: $($feature:tt),*) => {
        mod $module {
            pub(super) fn detect() -> bool {
                $(is_x86_feature_detected!($feature))&&*
            }

            /// A method of the kernel, because that is compiled with the kernel's module. A function would put
            /// all of a tier's kernels in one unit, which any change rebuilds whole.
            pub(super) trait Kernel<R> {
                /// # Safety
                ///
                /// `detect` must have passed.
                unsafe fn enter(self) -> R;
            }

            impl<R, F: FnOnce() -> R> Kernel<R> for F {
                #[inline(never)]
                $(#[target_feature(enable = $feature)])*
                unsafe fn enter(self) -> R {
                    // Only a local that needs it makes the compiler align the stack, and so the vectors that it spills.
                    let line = std::mem::MaybeUninit::<std::arch::x86_64::__m512i>::uninit();
                    // SAFETY: there is no instruction.
                    unsafe { std::arch::asm!("/* {} */", in(reg) line.as_ptr().addr(), options(nomem, nostack, preserves_flags)) };
                    self()
                }
            }
        }
    };
}
#[cfg(target_arch = "x86_64")]
use features;
