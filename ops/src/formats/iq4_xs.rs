use super::*;

/// Each value is `scale * (factor - 32) * IQ4_CODEBOOK[quant]`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockIq4Xs {
    /// Shared by the block.
    pub scale: f16,
    /// The high two bits of the factor of each 32 values, from the lowest bits of the first byte on.
    pub high_factors: [u8; 2],
    /// The low four bits of each factor, likewise.
    pub low_factors: [u8; 4],
    /// In the order of [`nibble`].
    pub quants: [u8; 128],
}

impl Block for BlockIq4Xs {
    const VALUES: usize = 256;
    const F16_SCALES: &[usize] = &[offset_of!(Self, scale)];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        let factor =
            field::<4, 1>(&self.low_factors, index / 2) | field::<2, 1>(&self.high_factors, index / 2) << 4;
        SubBlock::new(self.scale.to_f32() * (f32::from(factor) - 32.0), |at| {
            IQ4_CODEBOOK[usize::from(nibble(&self.quants, SUB_BLOCK_VALUES * index + at))]
        })
    }
}
