use super::*;

/// Each value is `scale * factor * (quant - 32)`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ6K {
    /// The low four bits of each quant, in groups of 64 bytes.
    pub quants: [u8; 128],
    /// The high two bits of each quant, in groups of 32 bytes.
    pub high_bits: [u8; 64],
    /// One for each 16 values.
    pub factors: [i8; 16],
    /// Shared by the block.
    pub scale: f16,
}

impl Block for BlockQ6K {
    const VALUES: usize = 256;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        let quant = |at| field::<4, 64>(&self.quants, at) | field::<2, 32>(&self.high_bits, at) << 4;
        SubBlock::new(self.scale.to_f32() * f32::from(self.factors[index]), |at| {
            quant(SUB_BLOCK_VALUES * index + at) as i8 - 32
        })
    }
}
