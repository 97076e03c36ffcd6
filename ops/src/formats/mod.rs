//! GGUF's block formats: one table, and a file with each format's layout and scalar decoder.

mod codebook;
mod dtype;
mod encode;
mod fp8;
mod iq1_m;
mod iq1_s;
mod iq2_s;
mod iq2_xs;
mod iq2_xxs;
mod iq3_s;
mod iq3_xxs;
mod iq4_nl;
mod iq4_xs;
mod mxfp4;
mod nvfp4;
mod q1_0;
mod q2_0;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_1;
mod q4_k;
mod q5_0;
mod q5_1;
mod q5_k;
mod q6_k;
mod q8_0;
mod tq1_0;
mod tq2_0;

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use half::f16;

pub use self::codebook::*;
pub use self::dtype::DType;
pub use self::encode::{encode, encode_values};
pub use self::fp8::{E4m3, E5m2};
pub use self::iq1_m::*;
pub use self::iq1_s::*;
pub use self::iq2_s::*;
pub use self::iq2_xs::*;
pub use self::iq2_xxs::*;
pub use self::iq3_s::*;
pub use self::iq3_xxs::*;
pub use self::iq4_nl::*;
pub use self::iq4_xs::*;
pub use self::mxfp4::*;
pub use self::nvfp4::*;
pub use self::q1_0::*;
pub use self::q2_0::*;
pub use self::q2_k::*;
pub use self::q3_k::*;
pub use self::q4_0::*;
pub use self::q4_1::*;
pub use self::q4_k::*;
pub use self::q5_0::*;
pub use self::q5_1::*;
pub use self::q5_k::*;
pub use self::q6_k::*;
pub use self::q8_0::*;
pub use self::tq1_0::*;
pub use self::tq2_0::*;

/// The table of block formats, which it passes to the macro `$then`. [`DType`], the C enum, the CPU's
/// dispatch and the GPU kernels' list all come from it.
///
/// A row is the variant, its ID, GGUF's name, the [`Block`] and its bytes. The C API publishes the ID, so it is final.
#[doc(hidden)]
#[macro_export]
macro_rules! block_formats {
    ($then:ident) => {
        $then! {
            /// GGUF's blocks of 32 signed bytes with one scale.
            Q8_0(8, "q8_0", BlockQ8_0, 34),
            /// GGUF's blocks of 32 nibbles with one scale.
            Q4_0(9, "q4_0", BlockQ4_0, 18),
            /// GGUF's blocks of 32 nibbles with a scale and an offset.
            Q4_1(10, "q4_1", BlockQ4_1, 20),
            /// GGUF's blocks of 32 five-bit quants with one scale.
            Q5_0(11, "q5_0", BlockQ5_0, 22),
            /// GGUF's blocks of 32 five-bit quants with a scale and an offset.
            Q5_1(12, "q5_1", BlockQ5_1, 24),
            /// GGUF's blocks of 256 two-bit quants, with a scale and an offset for each 16.
            Q2_K(13, "q2_K", BlockQ2K, 84),
            /// GGUF's blocks of 256 three-bit quants, with a scale for each 16.
            Q3_K(14, "q3_K", BlockQ3K, 110),
            /// GGUF's blocks of 256 nibbles, with a scale and an offset for each 32.
            Q4_K(15, "q4_K", BlockQ4K, 144),
            /// GGUF's blocks of 256 five-bit quants, with a scale and an offset for each 32.
            Q5_K(16, "q5_K", BlockQ5K, 176),
            /// GGUF's blocks of 256 six-bit quants, with a scale for each 16.
            Q6_K(17, "q6_K", BlockQ6K, 210),
            /// GGUF's blocks of 32 nibbles that index a table, with one scale.
            IQ4_NL(18, "iq4_nl", BlockIq4Nl, 18),
            /// GGUF's blocks of 256 nibbles that index a table, with a scale for each 32.
            IQ4_XS(19, "iq4_xs", BlockIq4Xs, 136),
            /// GGUF's blocks of 32 four-bit floats with a power of two as their scale.
            MXFP4(20, "mxfp4", BlockMxfp4, 17),
            /// GGUF's blocks of 256 values with a sign each, a codebook index for each four, and a scale for each 32.
            IQ3_S(23, "iq3_s", BlockIq3S, 110),
            /// GGUF's blocks of 256 values with seven signs for each eight, a codebook index for each four, and a scale for each 32.
            IQ3_XXS(24, "iq3_xxs", BlockIq3Xxs, 98),
            /// GGUF's blocks of 256 values with one of 256 codebook entries for each eight, and a scale for each 32.
            IQ2_XXS(25, "iq2_xxs", BlockIq2Xxs, 66),
            /// GGUF's blocks of 256 values with one of 512 codebook entries for each eight, and a scale for each 16.
            IQ2_XS(26, "iq2_xs", BlockIq2Xs, 74),
            /// GGUF's blocks of 256 values with one of 1,024 codebook entries for each eight, and a scale for each 16.
            IQ2_S(27, "iq2_s", BlockIq2S, 82),
            /// GGUF's blocks of 256 ternary values with a codebook index for each eight, and a scale for each 32.
            IQ1_S(28, "iq1_s", BlockIq1S, 50),
            /// GGUF's blocks of 256 ternary values with a codebook index for each eight, and a scale for each 16.
            IQ1_M(29, "iq1_m", BlockIq1M, 56),
            /// GGUF's blocks of 64 four-bit floats with an eight-bit float as the scale of each 16.
            NVFP4(30, "nvfp4", BlockNvfp4, 36),
            /// GGUF's blocks of 64 two-bit quants with one scale.
            Q2_0(31, "q2_0", BlockQ2_0, 18),
            /// GGUF's blocks of 128 signs with one scale.
            Q1_0(32, "q1_0", BlockQ1_0, 18),
            /// GGUF's blocks of 256 ternary values, four to a byte, with one scale.
            TQ2_0(33, "tq2_0", BlockTq2_0, 66),
            /// GGUF's blocks of 256 ternary values, five to a byte, with one scale.
            TQ1_0(34, "tq1_0", BlockTq1_0, 54),
        }
    };
}

/// Values in a [`SubBlock`]. No format changes its scale more often.
pub const SUB_BLOCK_VALUES: usize = 16;

/// Consecutive values of a block. Each is `scale * quant + offset`.
#[derive(Clone, Copy, Debug)]
pub struct SubBlock {
    /// Multiplies each quant.
    pub scale: f32,
    /// Is added to each scaled quant.
    pub offset: f32,
    /// One for each value.
    pub quants: [i8; SUB_BLOCK_VALUES],
}

impl SubBlock {
    /// The offset is -0, which changes no value's sign.
    #[inline(always)]
    fn new(scale: f32, quant: impl FnMut(usize) -> i8) -> Self {
        Self { scale, offset: -0.0, quants: std::array::from_fn(quant) }
    }

    #[inline(always)]
    fn plus(self, offset: f32) -> Self {
        Self { offset, ..self }
    }

    /// The decoded values.
    #[inline(always)]
    pub fn values(&self) -> [f32; SUB_BLOCK_VALUES] {
        self.quants.map(|quant| self.scale * f32::from(quant) + self.offset)
    }
}

/// The layout of one block.
pub trait Block: Pod {
    /// Values in one block.
    const VALUES: usize;
    /// The byte offset of each F16 field. A block is valid with any bits elsewhere, except in [`BlockIq1M::scale`].
    const F16_SCALES: &[usize];
    /// The [`Codebook::entries`], if the format has any. GPU kernels get them as the array `NAME_CODEBOOK`.
    const CODEBOOK: &[u16] = &[];

    /// Unpacks the values from `SUB_BLOCK_VALUES * index` on.
    fn sub_block(&self, index: usize) -> SubBlock;

    /// Decodes the value at `index`, which is below [`Self::VALUES`].
    fn value(&self, index: usize) -> f32 {
        self.sub_block(index / SUB_BLOCK_VALUES).values()[index % SUB_BLOCK_VALUES]
    }
}

/// Reads quant `index` from groups of 16 bytes, in which byte `j` holds quant `j` low and quant `j + 16` high.
#[inline(always)]
pub fn nibble(quants: &[u8], index: usize) -> u8 {
    field::<4, 16>(quants, index)
}

/// Reads field `index`, of `BITS` bits, from groups of `GROUP` bytes. A group's first `GROUP` fields are in the lowest
/// bits of its bytes, the next `GROUP` in the bits above those, and so on.
#[inline(always)]
fn field<const BITS: usize, const GROUP: usize>(bytes: &[u8], index: usize) -> u8 {
    let (layer, layers) = (index / GROUP, 8 / BITS);
    (bytes[layer / layers * GROUP + index % GROUP] >> (layer % layers * BITS)) & ((1 << BITS) - 1)
}

#[inline(always)]
fn five_bits(quants: &[u8; 16], high_bits: &[u8; 4], index: usize) -> i8 {
    (nibble(quants, index) | field::<1, 1>(high_bits, index) << 4) as i8
}

/// The 6-bit factor and minimum of the 32 values at `index`, in Q4_K and Q5_K. The first four pairs have a byte
/// each. The others share a byte, and keep their top bits in the spare bits of the first four.
#[inline(always)]
fn factor_and_minimum(packed: &[u8; 12], index: usize) -> [f32; 2] {
    let pair = if index < 4 {
        [packed[index] & 63, packed[index + 4] & 63]
    } else {
        let low = packed[index + 4];
        [low & 15 | packed[index - 4] >> 6 << 4, low >> 4 | packed[index] >> 6 << 4]
    };
    pair.map(f32::from)
}
