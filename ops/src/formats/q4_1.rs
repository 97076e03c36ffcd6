use super::*;

/// Each value is `scale * quant + offset`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ4_1 {
    /// Shared by the block.
    pub scale: f16,
    /// Shared by the block.
    pub offset: f16,
    /// Unsigned quants, in the order of [`nibble`].
    pub quants: [u8; 16],
}

impl Block for BlockQ4_1 {
    const VALUES: usize = 32;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale), offset_of!(Self, offset)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        SubBlock::new(self.scale.to_f32(), |at| nibble(&self.quants, SUB_BLOCK_VALUES * index + at) as i8)
            .plus(self.offset.to_f32())
    }
}
