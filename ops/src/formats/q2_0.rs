use super::*;

/// Each value is `scale * (quant - 1)`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockQ2_0 {
    /// Shared by the block.
    pub scale: f16,
    /// Two bits for each value, from the lowest bits of the first byte on.
    pub quants: [u8; 16],
}

impl Block for BlockQ2_0 {
    const VALUES: usize = 64;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        SubBlock::new(self.scale.to_f32(), |at| {
            field::<2, 1>(&self.quants, SUB_BLOCK_VALUES * index + at) as i8 - 1
        })
    }
}
