//! The formats with 32 values in a block.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::{Block, PART_VALUES, Part, field, nibble};

/// What the codes of IQ4_NL and IQ4_XS stand for.
pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the value of each E2M1 float.
pub const MXFP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

#[inline(always)]
fn five_bits(codes: &[u8; 16], high_bits: &[u8; 4], index: usize) -> i8 {
    (nibble(codes, index) | field::<1, 1>(high_bits, index) << 4) as i8
}

/// Each value is `scale * code`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ8_0 {
    /// Shared by the block.
    pub scale: f16,
    /// One for each value.
    pub codes: [i8; 32],
}

const _: () = assert!(size_of::<BlockQ8_0>() == 34);

impl Block for BlockQ8_0 {
    const VALUES: usize = 32;

    #[inline(always)]
    fn part(&self, part: usize) -> Part {
        Part::new(self.scale.to_f32(), |at| self.codes[PART_VALUES * part + at])
    }
}

/// Each value is `scale * (code - 8)`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ4_0 {
    /// Shared by the block.
    pub scale: f16,
    /// Unsigned codes, in the order of [`nibble`].
    pub codes: [u8; 16],
}

const _: () = assert!(size_of::<BlockQ4_0>() == 18);

impl Block for BlockQ4_0 {
    const VALUES: usize = 32;

    #[inline(always)]
    fn part(&self, part: usize) -> Part {
        Part::new(self.scale.to_f32(), |at| nibble(&self.codes, PART_VALUES * part + at) as i8 - 8)
    }
}

/// Each value is `scale * code + offset`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ4_1 {
    /// Shared by the block.
    pub scale: f16,
    /// Shared by the block.
    pub offset: f16,
    /// Unsigned codes, in the order of [`nibble`].
    pub codes: [u8; 16],
}

const _: () = assert!(size_of::<BlockQ4_1>() == 20);

impl Block for BlockQ4_1 {
    const VALUES: usize = 32;

    #[inline(always)]
    fn part(&self, part: usize) -> Part {
        Part::new(self.scale.to_f32(), |at| nibble(&self.codes, PART_VALUES * part + at) as i8)
            .plus(self.offset.to_f32())
    }
}

/// Each value is `scale * (code - 16)`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ5_0 {
    /// Shared by the block.
    pub scale: f16,
    /// The fifth bit of each code, from the lowest bit of the first byte on.
    pub high_bits: [u8; 4],
    /// The low four bits of each code, in the order of [`nibble`].
    pub codes: [u8; 16],
}

const _: () = assert!(size_of::<BlockQ5_0>() == 22);

impl Block for BlockQ5_0 {
    const VALUES: usize = 32;

    #[inline(always)]
    fn part(&self, part: usize) -> Part {
        Part::new(self.scale.to_f32(), |at| {
            five_bits(&self.codes, &self.high_bits, PART_VALUES * part + at) - 16
        })
    }
}

/// Each value is `scale * code + offset`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ5_1 {
    /// Shared by the block.
    pub scale: f16,
    /// Shared by the block.
    pub offset: f16,
    /// The fifth bit of each code, from the lowest bit of the first byte on.
    pub high_bits: [u8; 4],
    /// The low four bits of each code, in the order of [`nibble`].
    pub codes: [u8; 16],
}

const _: () = assert!(size_of::<BlockQ5_1>() == 24);

impl Block for BlockQ5_1 {
    const VALUES: usize = 32;

    #[inline(always)]
    fn part(&self, part: usize) -> Part {
        Part::new(self.scale.to_f32(), |at| five_bits(&self.codes, &self.high_bits, PART_VALUES * part + at))
            .plus(self.offset.to_f32())
    }
}

/// Each value is `scale * IQ4_LEVELS[code]`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockIq4Nl {
    /// Shared by the block.
    pub scale: f16,
    /// Unsigned codes, in the order of [`nibble`].
    pub codes: [u8; 16],
}

const _: () = assert!(size_of::<BlockIq4Nl>() == 18);

impl Block for BlockIq4Nl {
    const VALUES: usize = 32;

    #[inline(always)]
    fn part(&self, part: usize) -> Part {
        Part::new(self.scale.to_f32(), |at| {
            IQ4_LEVELS[usize::from(nibble(&self.codes, PART_VALUES * part + at))]
        })
    }
}

/// Each value is `2^(exponent - 128) * MXFP4_LEVELS[code]`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockMxfp4 {
    /// Shared by the block.
    pub exponent: u8,
    /// Unsigned codes, in the order of [`nibble`].
    pub codes: [u8; 16],
}

const _: () = assert!(size_of::<BlockMxfp4>() == 17);

impl Block for BlockMxfp4 {
    const VALUES: usize = 32;

    #[inline(always)]
    fn part(&self, part: usize) -> Part {
        Part::new(self.scale(), |at| MXFP4_LEVELS[usize::from(nibble(&self.codes, PART_VALUES * part + at))])
    }
}

impl BlockMxfp4 {
    /// `2^(exponent - 128)`. The two smallest are subnormal.
    #[inline(always)]
    pub fn scale(&self) -> f32 {
        let exponent = u32::from(self.exponent);
        f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 })
    }
}
