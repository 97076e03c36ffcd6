use super::*;

/// Twice the value of each E2M1 float.
pub const MXFP4_CODEBOOK: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Each value is `2^(exponent - 128) * MXFP4_CODEBOOK[quant]`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockMxfp4 {
    /// Shared by the block.
    pub exponent: u8,
    /// Unsigned quants, in the order of [`nibble`].
    pub quants: [u8; 16],
}

impl Block for BlockMxfp4 {
    const VALUES: usize = 32;
    const F16_SCALES: &[usize] = &[];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        SubBlock::new(self.scale(), |at| {
            MXFP4_CODEBOOK[usize::from(nibble(&self.quants, SUB_BLOCK_VALUES * index + at))]
        })
    }
}

impl BlockMxfp4 {
    /// `2^(exponent - 128)`. The two smallest are subnormal.
    #[inline(always)]
    pub fn scale(&self) -> f32 {
        let exponent = u32::from(self.exponent);
        f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 })
    }
}
