use super::*;

/// Each value is `scale` or its negative.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ1_0 {
    /// Shared by the block.
    pub scale: f16,
    /// A bit for each value, from the lowest bit of the first byte on. It is set for `scale` itself.
    pub quants: [u8; 16],
}

impl Block for BlockQ1_0 {
    const VALUES: usize = 128;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        SubBlock::new(self.scale.to_f32(), |at| {
            2 * field::<1, 1>(&self.quants, SUB_BLOCK_VALUES * index + at) as i8 - 1
        })
    }
}
