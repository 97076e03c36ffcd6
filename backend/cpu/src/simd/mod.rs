//! The vector operations that the kernels are written in, and one type per ISA level that provides them.
//!
//! [`Simd`] has the basics, and [`Int8Dot`] the integer dot products. Only feature detection builds a level's value,
//! so holding one proves that its instructions exist. A kernel is generic over these traits and `#[inline(always)]`,
//! and is called inside [`vectorized`], which compiles it with the level's target features. A closure inside a kernel
//! does not inherit them, so it holds scalar code only.

mod dot;
mod level;
pub(crate) mod math;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};

pub(crate) use dot::Int8Dot;
pub use level::Isa;
pub(crate) use level::{IsaLevel, vectorized, with_simd};
#[cfg(not(target_arch = "x86_64"))]
pub(crate) use portable::{prefetch as prefetch_l1, prefetch as prefetch_l2};
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{prefetch_l1, prefetch_l2};

pub(crate) const CACHE_LINE: usize = 64;

/// The most 32-bit lanes that any ISA level has.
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

/// An ISA level's basic instructions. Integer arithmetic wraps, and no float operation is fused unless it says so.
pub(crate) trait Simd: Copy + Send + Sync {
    /// A register. Each operation says how it reads the bits.
    type Vector: Pod;

    /// The level whose float kernels serve this one, so that they are compiled once.
    type Floats: Simd;

    /// Bytes in a vector.
    const BYTES: usize = size_of::<Self::Vector>();
    /// 32-bit lanes in a vector.
    const LANES: usize = Self::BYTES / 4;
    /// Segments in a vector.
    const SEGMENTS: usize = Self::BYTES / 16;
    /// How many vector registers there are.
    const REGISTERS: usize;
    /// Whether [`f32::mul_add`] is one instruction.
    const HAS_FMA: bool = true;
    /// Whether some of the level's processors have [`Simd::dot_bf16`].
    const MAY_HAVE_BF16_DOT: bool = false;
    /// Whether it has permutes that make [`Simd::look_up_nibbles`] faster than a load for each entry.
    const HAS_TABLE_LOOKUP: bool = false;

    fn floats(self) -> Self::Floats;

    /// Each 16-bit index, modulo `N`, picks four nibbles from `table`. Each segment of the results has them as bytes,
    /// the lowest first, for its first and for its last four indices. `N` is a power of two from 64 to 2048.
    /// Only a level with [`Simd::HAS_TABLE_LOOKUP`] has it.
    fn look_up_nibbles<const N: usize>(self, _table: &[u16; N], _indices: Self::Vector) -> [Self::Vector; 2] {
        unreachable!("the ISA level has no table lookup")
    }

    /// Whether [`Simd::dot_bf16`] is there.
    fn has_bf16_dot(self) -> bool {
        false
    }

    /// Adds each lane's two products of BF16 values to its F32 sum.
    ///
    /// # Safety
    ///
    /// [`Simd::has_bf16_dot`] must be true.
    unsafe fn dot_bf16(self, _acc: Self::Vector, _a: Self::Vector, _b: Self::Vector) -> Self::Vector {
        unreachable!("the ISA level has no BF16 dot product")
    }

    /// Calls `kernel`, which must be `#[inline(always)]`, with this level's target features enabled.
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
    fn splat_segments(self, words: &[i32]) -> Self::Vector;
    /// Transposes the four-by-four matrix of lanes in each segment.
    fn transpose(self, rows: [Self::Vector; 4]) -> [Self::Vector; 4];
    /// In each segment, alternates the lanes of the two: first those of their low halves, and then of their high ones.
    fn interleave(self, rows: [Self::Vector; 2]) -> [Self::Vector; 2];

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
    fn add_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Each segment has the sums of `a`'s two pairs of lanes in that segment, and then those of `b`'s.
    fn add_pairs(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The same with fewer instructions, for lanes whose values fit 16 bits.
    fn add_small_pairs(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Each segment has that segment's lanes of all four vectors as signed bytes, saturated.
    fn pack_i8(self, vectors: [Self::Vector; 4]) -> Self::Vector;
    fn min_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max_i32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Per lane, the sum of the two products of signed 16-bit halves.
    fn dot_i16(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The low and the high 16 bits of the products of unsigned 16-bit halves.
    fn mul_u16(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];

    fn i32_to_f32(self, a: Self::Vector) -> Self::Vector;
    /// The F32 value of the F16 in each lane's low half.
    fn f16_to_f32(self, a: Self::Vector) -> Self::Vector;
    fn add_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div_f32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, fused where the level has FMA.
    fn mul_add_f32(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// Makes the compiler forget what `vector` holds, so that it cannot skip work that repeats.
    #[inline(always)]
    fn black_box(self, vector: &mut Self::Vector) {
        std::hint::black_box(vector);
    }

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        Zeroable::zeroed()
    }

    #[inline(always)]
    fn splat_f32(self, value: f32) -> Self::Vector {
        self.splat(bytemuck::cast(value))
    }

    /// The low and the high nibble of each byte.
    #[inline(always)]
    fn nibbles(self, bytes: Self::Vector) -> [Self::Vector; 2] {
        let mask = self.splat(0x0f0f_0f0f);
        [self.and(bytes, mask), self.and(self.shift_right(bytes, self.splat(4)), mask)]
    }

    /// The F32 values of the two F16 in each lane, the low one first.
    #[inline(always)]
    fn f16_pairs(self, a: Self::Vector) -> [Self::Vector; 2] {
        [self.f16_to_f32(a), self.f16_to_f32(self.shift_right(a, self.splat(16)))]
    }

    /// The first vector of `values`, padded with zeros if they run out.
    #[inline(always)]
    fn load<T: Pod>(self, values: &[T]) -> Self::Vector {
        let bytes: &[u8] = cast_slice(values);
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
            Some(whole) => whole.copy_from_slice(bytes_of(&vector)),
            None => {
                let (copy, count) = (vector, bytes.len());
                bytes.copy_from_slice(&bytes_of(&copy)[..count]);
            }
        }
    }

    /// Lane `i` of each segment is the sum of that segment's lanes in `vectors[i]`.
    #[inline(always)]
    fn sum_segments_i32(self, [a, b, c, d]: [Self::Vector; 4]) -> Self::Vector {
        self.add_pairs(self.add_pairs(a, b), self.add_pairs(c, d))
    }
}

/// Defines inlined methods of [`Simd`] or [`Int8Dot`] from a table. A type that is left out is the vector's. An
/// attribute ahead of the table replaces `#[inline(always)]`.
macro_rules! methods {
    (@type) => { Self::Vector };
    (@type $given:ty) => { $given };
    ($name:ident $($rest:tt)*) => { methods!(#[inline(always)] $name $($rest)*); };
    (#[$inline:meta] $($name:ident($($operand:ident $(: $type:ty)?),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[$inline]
        fn $name(self, $($operand: methods!(@type $($type)?)),*) -> methods!(@type $($result)?) {
            $body
        }
    )*};
}
use methods;
