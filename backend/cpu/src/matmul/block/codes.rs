//! The kinds of weight code. A weight is its code, less a zero point, times a scale.
//!
//! The tiled kernel is compiled once for each kind, however many formats unpack to it.

use crate::simd::Simd;

pub(crate) trait Codes {
    /// Whether codes are values in 0..16, and not signed bytes.
    const NIBBLES: bool;
    /// The zero point of every block, or none if each has its own.
    const ZERO: Option<i32>;

    /// What a block's sum of activation codes is multiplied by when it is staged.
    #[inline(always)]
    fn staged_zero<S: Simd>() -> i32 {
        Self::ZERO.map_or(1, |zero| if Self::NIBBLES { zero } else { zero + S::WEIGHT_BIAS })
    }

    /// Codes as [`Codes::dot`] wants them.
    #[inline(always)]
    fn prepare<S: Simd>(simd: S, [first, second]: [S::Vector; 2]) -> [S::Vector; 2] {
        if Self::NIBBLES { [first, second] } else { [simd.bias_weights(first), simd.bias_weights(second)] }
    }

    /// Adds each lane's four products, at most eight times before [`Codes::widen`].
    #[inline(always)]
    fn dot<S: Simd>(simd: S, sums: S::Vector, weights: S::Vector, codes: S::Vector) -> S::Vector {
        if Self::NIBBLES {
            simd.dot_nibbles(sums, weights, codes)
        } else {
            simd.dot_bytes(sums, weights, codes)
        }
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, sums: S::Vector) -> S::Vector {
        if Self::NIBBLES { simd.widen_nibble_sums(sums) } else { sums }
    }

    /// What the zero points add to blocks' sums, given the blocks' staged offsets.
    #[inline(always)]
    fn zero_point_term<S: Simd>(simd: S, offsets: S::Vector, zeros: S::Vector) -> S::Vector {
        match Self::ZERO {
            // Both factors fit 16 bits, and the upper half of a zero point is empty.
            None => simd.dot_i16(offsets, zeros),
            Some(_) if Self::staged_zero::<S>() == 0 => simd.zero(),
            Some(_) => offsets,
        }
    }
}

pub(crate) struct SignedBytes;

impl Codes for SignedBytes {
    const NIBBLES: bool = false;
    const ZERO: Option<i32> = Some(0);
}

pub(crate) struct Nibbles<const ZERO: i32>;

impl<const ZERO: i32> Codes for Nibbles<ZERO> {
    const NIBBLES: bool = true;
    const ZERO: Option<i32> = Some(ZERO);
}

pub(crate) struct NibblesWithZeros;

impl Codes for NibblesWithZeros {
    const NIBBLES: bool = true;
    const ZERO: Option<i32> = None;
}
