//! The I-quants whose indices are wider than a byte, where the codebook is read by a load for each entry.

use super::*;

/// A format with entries of eight values, whose indices have a low byte and some high bits elsewhere.
///
/// # Safety
///
/// Each lane of [`WideIndices::indices`] must be less than the length of [`WideIndices::table`].
pub(super) unsafe trait WideIndices: BlockFormat {
    /// Packed digits.
    fn table() -> &'static [i32];

    /// A lane for each eight values of each segment's sub-block.
    fn indices<'a, S: Simd>(simd: S, sub_block: &impl Fn(usize) -> SubBlockRef<'a, Self>) -> S::Vector;

    /// [`BlockFormat::quants`], from the entries of those indices.
    fn quants_of_digits<'a, S: Simd>(
        simd: S,
        sub_block: &impl Fn(usize) -> SubBlockRef<'a, Self>,
        digits: S::Vector,
    ) -> [S::Vector; 2];

    /// [`BlockFormat::quants`].
    #[inline(always)]
    fn load_quants<'a, S: Simd>(
        simd: S,
        sub_block: &impl Fn(usize) -> SubBlockRef<'a, Self>,
    ) -> [S::Vector; 2] {
        let indices = Self::indices(simd, sub_block);
        let indices: &[u32] = cast_slice(bytes_of(&indices));
        // SAFETY: the trait's terms.
        let digits =
            simd.gather(|lane| unsafe { *Self::table().get_unchecked(reload(&indices[lane]) as usize) });
        Self::quants_of_digits(simd, sub_block, digits)
    }
}

/// Indices below `count`, whose low bytes are in an array at `low`, and whose high bits start the lanes of `high`.
#[inline(always)]
pub(super) fn join_indices<'a, S: Simd, B: Block>(
    simd: S,
    sub_block: &impl Fn(usize) -> SubBlockRef<'a, B>,
    low: usize,
    high: S::Vector,
    count: usize,
) -> S::Vector {
    let low =
        simd.shuffle_bytes(own_bytes::<4, _, _>(simd, sub_block, low), constant!(simd, |byte| byte / 4));
    simd.or(
        simd.and(low, simd.splat(0xff)),
        simd.and(simd.shift_left(high, 8), simd.splat(count as i32 - 256)),
    )
}
