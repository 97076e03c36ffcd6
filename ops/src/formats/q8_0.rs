use super::*;

/// Each value is `scale * quant`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ8_0 {
    /// Shared by the block.
    pub scale: f16,
    /// One for each value.
    pub quants: [i8; 32],
}

impl Block for BlockQ8_0 {
    const VALUES: usize = 32;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        SubBlock::new(self.scale.to_f32(), |at| self.quants[SUB_BLOCK_VALUES * index + at])
    }
}
