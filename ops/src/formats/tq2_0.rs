use super::*;

/// Each value is `scale * (quant - 1)`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockTq2_0 {
    /// Two bits for each value. Each 32 bytes hold 32 quants in their lowest bits, the next 32 above those, and so on.
    pub quants: [u8; 64],
    /// Shared by the block.
    pub scale: f16,
}

impl Block for BlockTq2_0 {
    const VALUES: usize = 256;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        SubBlock::new(self.scale.to_f32(), |at| {
            field::<2, 32>(&self.quants, SUB_BLOCK_VALUES * index + at) as i8 - 1
        })
    }
}
