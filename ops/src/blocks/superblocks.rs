//! The formats with 256 values in a block, in which each 16 or 32 values have a small integer factor.
//!
//! Bit fields lie in runs of bytes: a run's first fields are in the lowest bits of its bytes, the next in the
//! bits above those, and so on.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::{Block, IQ4_LEVELS, PART_VALUES, Part, field, nibble};

/// The 6-bit factor and minimum of the 32 values at `index`, in Q4_K and Q5_K. The first four pairs have a byte
/// each. The others share a byte, and keep their top bits in the spare bits of the first four.
#[inline(always)]
fn factor_and_minimum(packed: &[u8; 12], index: usize) -> [f32; 2] {
    let pair = if index < 4 {
        [packed[index] & 63, packed[index + 4] & 63]
    } else {
        let low = packed[index + 4];
        [low & 15 | packed[index - 4] >> 6 << 4, low >> 4 | packed[index] >> 6 << 4]
    };
    pair.map(f32::from)
}

/// Each value is `scale * factor * code - minimum_scale * minimum`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ2K {
    /// For each 16 values, a factor in the low nibble and a minimum in the high one.
    pub factors: [u8; 16],
    /// Two bits each, in runs of 32 bytes.
    pub codes: [u8; 64],
    /// Shared by the block.
    pub scale: f16,
    /// Shared by the block.
    pub minimum_scale: f16,
}

const _: () = assert!(size_of::<BlockQ2K>() == 84);

impl Block for BlockQ2K {
    const VALUES: usize = 256;

    #[inline(always)]
    fn part(&self, part: usize) -> Part {
        let [factor, minimum] = [self.factors[part] & 15, self.factors[part] >> 4].map(f32::from);
        Part::new(self.scale.to_f32() * factor, |at| {
            field::<2, 32>(&self.codes, PART_VALUES * part + at) as i8
        })
        .plus(-self.minimum_scale.to_f32() * minimum)
    }
}

/// Each value is `scale * (factor - 32) * (code - 4)`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ3K {
    /// The third bit of each code, in one run.
    pub high_bits: [u8; 32],
    /// The low two bits of each code, in runs of 32 bytes.
    pub codes: [u8; 64],
    /// Six bits for each 16 values: the low four in a run of 8 bytes, then the high two in a run of 4.
    pub factors: [u8; 12],
    /// Shared by the block.
    pub scale: f16,
}

const _: () = assert!(size_of::<BlockQ3K>() == 110);

impl Block for BlockQ3K {
    const VALUES: usize = 256;

    #[inline(always)]
    fn part(&self, part: usize) -> Part {
        let (low, high) = self.factors.split_at(8);
        let factor = f32::from(field::<4, 8>(low, part) | field::<2, 4>(high, part) << 4) - 32.0;
        let code = |index| field::<2, 32>(&self.codes, index) | field::<1, 32>(&self.high_bits, index) << 2;
        Part::new(self.scale.to_f32() * factor, |at| code(PART_VALUES * part + at) as i8 - 4)
    }
}

/// Each value is `scale * factor * code - minimum_scale * minimum`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ4K {
    /// Shared by the block.
    pub scale: f16,
    /// Shared by the block.
    pub minimum_scale: f16,
    /// A 6-bit factor and a 6-bit minimum for each 32 values.
    pub factors: [u8; 12],
    /// Four bits each, in runs of 32 bytes.
    pub codes: [u8; 128],
}

const _: () = assert!(size_of::<BlockQ4K>() == 144);

impl Block for BlockQ4K {
    const VALUES: usize = 256;

    #[inline(always)]
    fn part(&self, part: usize) -> Part {
        let [factor, minimum] = factor_and_minimum(&self.factors, part / 2);
        Part::new(self.scale.to_f32() * factor, |at| {
            field::<4, 32>(&self.codes, PART_VALUES * part + at) as i8
        })
        .plus(-self.minimum_scale.to_f32() * minimum)
    }
}

/// Each value is `scale * factor * code - minimum_scale * minimum`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ5K {
    /// Shared by the block.
    pub scale: f16,
    /// Shared by the block.
    pub minimum_scale: f16,
    /// A 6-bit factor and a 6-bit minimum for each 32 values.
    pub factors: [u8; 12],
    /// The fifth bit of each code, in one run.
    pub high_bits: [u8; 32],
    /// The low four bits of each code, in runs of 32 bytes.
    pub codes: [u8; 128],
}

const _: () = assert!(size_of::<BlockQ5K>() == 176);

impl Block for BlockQ5K {
    const VALUES: usize = 256;

    #[inline(always)]
    fn part(&self, part: usize) -> Part {
        let [factor, minimum] = factor_and_minimum(&self.factors, part / 2);
        let code = |index| field::<4, 32>(&self.codes, index) | field::<1, 32>(&self.high_bits, index) << 4;
        Part::new(self.scale.to_f32() * factor, |at| code(PART_VALUES * part + at) as i8)
            .plus(-self.minimum_scale.to_f32() * minimum)
    }
}

/// Each value is `scale * factor * (code - 32)`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ6K {
    /// The low four bits of each code, in runs of 64 bytes.
    pub codes: [u8; 128],
    /// The high two bits of each code, in runs of 32 bytes.
    pub high_bits: [u8; 64],
    /// One for each 16 values.
    pub factors: [i8; 16],
    /// Shared by the block.
    pub scale: f16,
}

const _: () = assert!(size_of::<BlockQ6K>() == 210);

impl Block for BlockQ6K {
    const VALUES: usize = 256;

    #[inline(always)]
    fn part(&self, part: usize) -> Part {
        let code = |index| field::<4, 64>(&self.codes, index) | field::<2, 32>(&self.high_bits, index) << 4;
        Part::new(self.scale.to_f32() * f32::from(self.factors[part]), |at| {
            code(PART_VALUES * part + at) as i8 - 32
        })
    }
}

/// Each value is `scale * (factor - 32) * IQ4_LEVELS[code]`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockIq4Xs {
    /// Shared by the block.
    pub scale: f16,
    /// The high two bits of the factor of each 32 values, from the lowest bits of the first byte on.
    pub high_factors: [u8; 2],
    /// The low four bits of each factor, likewise.
    pub low_factors: [u8; 4],
    /// In the order of [`nibble`].
    pub codes: [u8; 128],
}

const _: () = assert!(size_of::<BlockIq4Xs>() == 136);

impl Block for BlockIq4Xs {
    const VALUES: usize = 256;

    #[inline(always)]
    fn part(&self, part: usize) -> Part {
        let factor =
            field::<4, 1>(&self.low_factors, part / 2) | field::<2, 1>(&self.high_factors, part / 2) << 4;
        Part::new(self.scale.to_f32() * (f32::from(factor) - 32.0), |at| {
            IQ4_LEVELS[usize::from(nibble(&self.codes, PART_VALUES * part + at))]
        })
    }
}
