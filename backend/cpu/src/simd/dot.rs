//! The INT8 dot products that the integer microkernels are made of.

use super::Simd;

/// An ISA level's dot products of bytes. Each adds, to every 32-bit lane of `acc`, the products of that lane's weights
/// and activations.
///
/// The defaults suit one instruction that multiplies signed by signed bytes, such as Arm's `sdot`, which then is the only
/// one that a level has to provide.
pub(crate) trait Int8Dot: Simd {
    /// The architecture's lowest level that this one includes, for kernels that gain nothing from a higher one.
    type Base: Int8Dot;

    /// What [`Int8Dot::bias_weights`] adds to each signed weight: 128 if the instruction takes its weights unsigned, as
    /// VNNI does, and else 0. Kernels subtract it times the sum of the activations, which compiles to nothing for 0.
    const WEIGHT_BIAS: i32 = 0;
    /// Whether a dot product is one instruction that needs no spare register. Kernels choose their tiles by it.
    const HAS_DOT_INSTRUCTION: bool = true;
    /// How many vectors [`Int8Dot::exact_parts`] makes of one.
    const EXACT_PARTS: usize = if Self::HAS_DOT_INSTRUCTION { 1 } else { 2 };
    /// Whether [`Int8Dot::dot_unsigned`] accumulates in 16 bits.
    const I16_ACCUMULATORS: bool = false;
    /// Whether the level has [`Int8Dot::dot_pairs`].
    const HAS_DOT_PAIRS: bool = false;

    fn base(self) -> Self::Base;

    /// For biased signed weights, and activations that are never -128.
    fn dot_signed(self, acc: Self::Vector, weights: Self::Vector, activations: Self::Vector) -> Self::Vector;

    /// For weights in 0..128, with no bias. The result goes through [`Int8Dot::widen_unsigned`]. With
    /// [`Int8Dot::I16_ACCUMULATORS`], `acc` starts at zero and takes at most eight calls for 4-bit weights, and half as
    /// many for each further bit.
    #[inline(always)]
    fn dot_unsigned(
        self,
        acc: Self::Vector,
        weights: Self::Vector,
        activations: Self::Vector,
    ) -> Self::Vector {
        self.dot_signed(acc, weights, activations)
    }

    /// Makes 32-bit accumulators of those from [`Int8Dot::dot_unsigned`].
    #[inline(always)]
    fn widen_unsigned(self, acc: Self::Vector) -> Self::Vector {
        acc
    }

    /// Bytes as operands of [`Int8Dot::dot_exact`]: unchanged, or the even and the odd ones as signed 16-bit values.
    /// Only the first [`Int8Dot::EXACT_PARTS`] results count.
    #[inline(always)]
    fn exact_parts(self, bytes: Self::Vector) -> [Self::Vector; 2] {
        [bytes; 2]
    }

    /// For one part each of biased signed weights and of activations. It is right for every value of either.
    #[inline(always)]
    fn dot_exact(self, acc: Self::Vector, weights: Self::Vector, activations: Self::Vector) -> Self::Vector {
        match Self::EXACT_PARTS {
            1 => self.dot_signed(acc, weights, activations),
            _ => self.add_i32(acc, self.dot_i16(weights, activations)),
        }
    }

    /// The 16-bit sums of neighbouring products of weights in 0..128 and activations.
    fn dot_pairs(self, _weights: Self::Vector, _activations: Self::Vector) -> Self::Vector {
        unreachable!("the ISA level has no dot product of pairs")
    }

    /// Each byte times the sign of that of `signs`. Only an [`Int8Dot::Base`] with [`Int8Dot::HAS_DOT_PAIRS`] has it.
    fn mul_sign(self, _bytes: Self::Vector, _signs: Self::Vector) -> Self::Vector {
        unreachable!("the ISA level has no product with signs")
    }

    /// A 256-bit vector of bytes from four places. Only an [`Int8Dot::Base`] with [`Int8Dot::HAS_DOT_PAIRS`] has it.
    fn gather_eights(self, _eights: [[u8; 8]; 4]) -> Self::Vector {
        unreachable!("the ISA level has no vector of 256 bits")
    }

    /// Adds [`Int8Dot::WEIGHT_BIAS`] to signed bytes.
    #[inline(always)]
    fn bias_weights(self, bytes: Self::Vector) -> Self::Vector {
        if Self::WEIGHT_BIAS == 0 {
            bytes
        } else {
            self.xor(bytes, self.splat(i32::from_ne_bytes([0x80; 4])))
        }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::{bytes_of, cast_slice};

    use super::*;
    use crate::simd::{Isa, IsaLevel, with_simd};

    /// Checks every dot product with one weight and one activation in all bytes.
    fn check<S: Int8Dot>(simd: S, weight: i8, activation: i8) {
        let [w, x] = [weight, activation].map(|byte| simd.load(&[byte; 64]));
        let (biased, start) = (simd.bias_weights(w), 1000);
        let assert_lanes = |name: &str, found: S::Vector, start: i32, bias: i32| {
            let expected = start + 4 * (i32::from(weight) + bias) * i32::from(activation);
            let lanes: &[i32] = cast_slice(bytes_of(&found));
            assert!(
                lanes.iter().all(|&lane| lane == expected),
                "{name} of {weight} and {activation}: {lanes:?}"
            );
        };

        let parts = simd.exact_parts(biased).into_iter().zip(simd.exact_parts(x)).take(S::EXACT_PARTS);
        let exact = parts.fold(simd.splat(start), |acc, (w, x)| simd.dot_exact(acc, w, x));
        assert_lanes("dot_exact", exact, start, S::WEIGHT_BIAS);
        if activation != i8::MIN {
            assert_lanes("dot_signed", simd.dot_signed(simd.splat(start), biased, x), start, S::WEIGHT_BIAS);
        }
        if activation != i8::MIN && weight >= 0 {
            assert_lanes("dot_unsigned", simd.widen_unsigned(simd.dot_unsigned(simd.zero(), w, x)), 0, 0);
        }
    }

    #[test]
    fn every_level_multiplies_every_pair_of_bytes_as_its_constants_say() {
        for isa in Isa::available() {
            for [weight, activation] in (0..=u16::MAX).map(bytemuck::cast::<_, [i8; 2]>) {
                with_simd!(IsaLevel::best(Some(isa)), |simd| check(simd, weight, activation));
            }
        }
    }
}
