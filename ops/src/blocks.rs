//! GGUF's block formats.

use bytemuck::{Pod, Zeroable};
use half::f16;

/// A run of values that is stored and decoded as a unit.
pub trait Block: Pod {
    /// Values in one block.
    const VALUES: usize;

    /// Decodes the value at `index`, which is below [`Self::VALUES`].
    fn value(&self, index: usize) -> f32;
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

/// Each value is `scale * (code - 8)`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ4_0 {
    /// Shared by the block.
    pub scale: f16,
    /// Unsigned codes, in the order of [`nibble`].
    pub codes: [u8; 16],
}

const _: () = assert!(size_of::<BlockQ8_0>() == 34 && size_of::<BlockQ4_0>() == 18);

/// Reads code `index` from runs of 16 bytes, in which byte `j` holds code `j` low and code `j + 16` high.
pub fn nibble(codes: &[u8], index: usize) -> u8 {
    let byte = codes[index / 32 * 16 + index % 16];
    if index % 32 < 16 { byte & 0x0f } else { byte >> 4 }
}

impl Block for BlockQ8_0 {
    const VALUES: usize = 32;

    fn value(&self, index: usize) -> f32 {
        self.scale.to_f32() * f32::from(self.codes[index])
    }
}

impl Block for BlockQ4_0 {
    const VALUES: usize = 32;

    fn value(&self, index: usize) -> f32 {
        self.scale.to_f32() * (f32::from(nibble(&self.codes, index)) - 8.0)
    }
}
