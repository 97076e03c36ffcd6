use super::*;

/// Each value is `scale * factor * quant - minimum_scale * minimum`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ2K {
    /// For each 16 values, a factor in the low nibble and a minimum in the high one.
    pub factors: [u8; 16],
    /// Two bits each, in groups of 32 bytes.
    pub quants: [u8; 64],
    /// Shared by the block.
    pub scale: f16,
    /// Shared by the block.
    pub minimum_scale: f16,
}

impl Block for BlockQ2K {
    const VALUES: usize = 256;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale), offset_of!(Self, minimum_scale)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        let [factor, minimum] = [self.factors[index] & 15, self.factors[index] >> 4].map(f32::from);
        SubBlock::new(self.scale.to_f32() * factor, |at| {
            field::<2, 32>(&self.quants, SUB_BLOCK_VALUES * index + at) as i8
        })
        .plus(-self.minimum_scale.to_f32() * minimum)
    }
}
