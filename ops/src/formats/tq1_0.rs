use super::*;

/// Each value is `scale * (digit - 1)`. A byte is a fraction of 256, whose digits in base 3 count from the highest.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockTq1_0 {
    /// Groups of 32, 16 and 4 bytes, with 5, 5 and 4 digits in each byte. A group's first values are its first digits.
    pub quants: [u8; 52],
    /// Shared by the block.
    pub scale: f16,
}

impl Block for BlockTq1_0 {
    const VALUES: usize = 256;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        SubBlock::new(self.scale.to_f32(), |at| {
            let (byte, place) = match index {
                ..10 => (index % 2 * 16 + at, index / 2),
                10..15 => (32 + at, index - 10),
                _ => (48 + at % 4, at / 4),
            };
            let fraction = self.quants[byte].wrapping_mul([1, 3, 9, 27, 81][place]);
            ((3 * u16::from(fraction)) >> 8) as i8 - 1
        })
    }
}
