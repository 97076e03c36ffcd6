use super::*;

/// As [`BlockIq1S`], with a delta for each eight values and a factor for each 16.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BlockIq1M {
    /// The low eight bits of the codebook index of each eight values.
    pub indices: [u8; 32],
    /// Four bits for each eight values, from the lowest on: the rest of the index, and the sign of the delta.
    pub high_bits: [u8; 16],
    /// Each has four factors of three bits, and then four bits of the F16 scale.
    pub factors: [u16; 4],
}

impl BlockIq1M {
    /// The codebook index of the values from `8 * eight` on.
    #[inline(always)]
    fn entry(&self, eight: usize) -> usize {
        usize::from(self.indices[eight]) | usize::from(field::<4, 1>(&self.high_bits, eight) & 7) << 8
    }

    /// Shared by the block.
    #[inline(always)]
    pub fn scale(&self) -> f16 {
        f16::from_bits(self.factors.iter().rfold(0, |bits, word| bits << 4 | word >> 12))
    }

    /// Replaces the scale, and keeps the factors.
    pub fn set_scale(&mut self, scale: f16) {
        for (at, word) in self.factors.iter_mut().enumerate() {
            *word = *word & 0x0fff | scale.to_bits() >> (4 * at) << 12;
        }
    }
}

impl Block for BlockIq1M {
    const VALUES: usize = 256;
    const F16_SCALES: &[usize] = &[];
    const CODEBOOK: &[u16] = &IQ1_CODEBOOK.entries;

    #[inline(always)]
    fn sub_block(&self, index: usize) -> SubBlock {
        let factor = self.factors[index / 4] >> (index % 4 * 3) & 7;
        SubBlock::new(self.scale().to_f32() * f32::from(2 * factor + 1) / 8.0, |at| {
            let eight = 2 * index + at / 8;
            let delta = if field::<4, 1>(&self.high_bits, eight) >> 3 == 1 { -1 } else { 1 };
            IQ1_CODEBOOK.value(self.entry(eight), at % 8) + delta
        })
    }
}
