use super::*;

/// Each value is `scale * (factor - 32) * (quant - 4)`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ3K {
    /// The third bit of each quant, in one group.
    pub high_bits: [u8; 32],
    /// The low two bits of each quant, in groups of 32 bytes.
    pub quants: [u8; 64],
    /// Six bits for each 16 values: the low four in a group of 8 bytes, then the high two in a group of 4.
    pub factors: [u8; 12],
    /// Shared by the block.
    pub scale: f16,
}

impl Block for BlockQ3K {
    const VALUES: usize = 256;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        let (low, high) = self.factors.split_at(8);
        let factor = f32::from(field::<4, 8>(low, index) | field::<2, 4>(high, index) << 4) - 32.0;
        let quant = |at| field::<2, 32>(&self.quants, at) | field::<1, 32>(&self.high_bits, at) << 2;
        SubBlock::new(self.scale.to_f32() * factor, |at| quant(SUB_BLOCK_VALUES * index + at) as i8 - 4)
    }
}
