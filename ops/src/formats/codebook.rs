//! What the I-quants of under four bits share: their codebooks, and their signs.

use super::*;

/// The levels of the three IQ2 codebooks.
pub const IQ2_MAGNITUDES: &[i8] = &[8, 25, 43];

/// Groups of values, each of which is one of a few levels: four values out of eight levels, or eight out of three.
///
/// It starts a cache line, since vector code loads the entries whole.
#[repr(C, align(64))]
pub struct Codebook<const ENTRIES: usize> {
    /// Nibble `j` numbers the level of value `j`. With eight values, its high two bits do so for value `j + 4`.
    pub entries: [u16; ENTRIES],
    /// In increasing order.
    pub levels: &'static [i8],
}

impl<const ENTRIES: usize> Codebook<ENTRIES> {
    /// Bit `n` of `members` is set if there is an entry whose levels are the digits of `n`, the lowest first. GGUF has
    /// the entries in that order.
    pub(super) const fn new(levels: &'static [i8], members: &[u64]) -> Self {
        let (mut entries, mut count, mut n) = ([0; ENTRIES], 0, 0);
        while count < ENTRIES {
            if members[n / 64] >> (n % 64) & 1 == 1 {
                let (mut rest, mut at) = (n, 0);
                while rest > 0 {
                    entries[count] |= ((rest % levels.len()) as u16) << Self::shift(at);
                    (rest, at) = (rest / levels.len(), at + 1);
                }
                count += 1;
            }
            n += 1;
        }
        Self { entries, levels }
    }

    #[inline(always)]
    const fn shift(at: usize) -> usize {
        at % 4 * 4 + at / 4 * 2
    }

    /// Which level value `at` of an entry has.
    #[inline(always)]
    pub const fn digit(&self, entry: usize, at: usize) -> u8 {
        (self.entries[entry] >> Self::shift(at)) as u8 & (self.levels.len().next_power_of_two() - 1) as u8
    }

    #[inline(always)]
    pub(super) fn value(&self, entry: usize, at: usize) -> i8 {
        self.levels[usize::from(self.digit(entry, at))]
    }
}

/// For 32 values, from the lowest bit on: seven signs for each eight, and a factor of four bits. The eighth sign makes
/// the number of negative values even.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct SignsAndFactor(pub [u8; 4]);

impl SignsAndFactor {
    #[inline(always)]
    pub(super) fn signs(self, eight: usize) -> u8 {
        with_parity((u32::from_le_bytes(self.0) >> (7 * eight)) as u8 & 127)
    }

    /// `2 * factor + 1`.
    #[inline(always)]
    pub(super) fn odd_factor(self) -> f32 {
        f32::from(self.0[3] >> 3 | 1)
    }
}

/// Adds the eighth sign to seven.
#[inline(always)]
pub(super) fn with_parity(seven: u8) -> u8 {
    seven | (seven.count_ones() as u8) << 7
}

/// Negates `magnitude` if bit `at` of `signs` is set.
#[inline(always)]
pub(super) fn signed(magnitude: i8, signs: u8, at: usize) -> i8 {
    if signs >> at & 1 == 1 { -magnitude } else { magnitude }
}
