use super::*;

/// What the quants of IQ4_NL and IQ4_XS stand for.
pub const IQ4_CODEBOOK: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Each value is `scale * IQ4_CODEBOOK[quant]`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockIq4Nl {
    /// Shared by the block.
    pub scale: f16,
    /// Unsigned quants, in the order of [`nibble`].
    pub quants: [u8; 16],
}

impl Block for BlockIq4Nl {
    const VALUES: usize = 32;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        SubBlock::new(self.scale.to_f32(), |at| {
            IQ4_CODEBOOK[usize::from(nibble(&self.quants, SUB_BLOCK_VALUES * index + at))]
        })
    }
}
