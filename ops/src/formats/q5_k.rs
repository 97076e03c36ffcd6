use super::*;

/// Each value is `scale * factor * quant - minimum_scale * minimum`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ5K {
    /// Shared by the block.
    pub scale: f16,
    /// Shared by the block.
    pub minimum_scale: f16,
    /// A 6-bit factor and a 6-bit minimum for each 32 values.
    pub factors: [u8; 12],
    /// The fifth bit of each quant, in one group.
    pub high_bits: [u8; 32],
    /// The low four bits of each quant, in groups of 32 bytes.
    pub quants: [u8; 128],
}

impl Block for BlockQ5K {
    const VALUES: usize = 256;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale), offset_of!(Self, minimum_scale)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        let [factor, minimum] = factor_and_minimum(&self.factors, index / 2);
        let quant = |at| field::<4, 32>(&self.quants, at) | field::<1, 32>(&self.high_bits, at) << 4;
        SubBlock::new(self.scale.to_f32() * factor, |at| quant(SUB_BLOCK_VALUES * index + at) as i8)
            .plus(-self.minimum_scale.to_f32() * minimum)
    }
}
