use super::*;

/// Each value is `scale * quant + offset`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ5_1 {
    /// Shared by the block.
    pub scale: f16,
    /// Shared by the block.
    pub offset: f16,
    /// The fifth bit of each quant, from the lowest bit of the first byte on.
    pub high_bits: [u8; 4],
    /// The low four bits of each quant, in the order of [`nibble`].
    pub quants: [u8; 16],
}

impl Block for BlockQ5_1 {
    const VALUES: usize = 32;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale), offset_of!(Self, offset)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        SubBlock::new(self.scale.to_f32(), |at| {
            five_bits(&self.quants, &self.high_bits, SUB_BLOCK_VALUES * index + at)
        })
        .plus(self.offset.to_f32())
    }
}
