use super::*;

/// Each value is `scale / 2 * MXFP4_CODEBOOK[quant]`. A scale for the whole tensor is a node of its own.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockNvfp4 {
    /// An E4M3 for each 16 values. As in ggml, its sign does not count, `0x7f` is 0, and `0xff` is 480.
    pub scales: [u8; 4],
    /// Eight bytes for each 16 values. Byte `j` holds quant `j` low and quant `j + 8` high.
    pub quants: [u8; 32],
}

impl Block for BlockNvfp4 {
    const VALUES: usize = 64;
    const F16_SCALES: &[usize] = &[];

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        let byte = self.scales[index];
        // In an F16's places, the exponent's bias is 8 too large.
        let small = f16::from_bits(if byte == 0x7f { 0 } else { u16::from(byte & 0x7f) << 7 });
        SubBlock::new(small.to_f32() * 128.0, |at| {
            MXFP4_CODEBOOK[usize::from(field::<4, 8>(&self.quants, SUB_BLOCK_VALUES * index + at))]
        })
    }
}
