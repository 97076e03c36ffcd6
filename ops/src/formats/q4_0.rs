use super::*;

/// Each value is `scale * (quant - 8)`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ4_0 {
    /// Shared by the block.
    pub scale: f16,
    /// Unsigned quants, in the order of [`nibble`].
    pub quants: [u8; 16],
}

impl Block for BlockQ4_0 {
    const VALUES: usize = 32;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        SubBlock::new(self.scale.to_f32(), |at| nibble(&self.quants, SUB_BLOCK_VALUES * index + at) as i8 - 8)
    }
}
