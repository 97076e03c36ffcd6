//! Random operands for the first-use check.

use fastrand::Rng;
use gyre_ops::formats::encode_values;
use gyre_ops::{DType, TensorDesc};

/// Weights repeat after this many blocks. It is prime, so no two rows of a tile are equal.
const PERIOD_BLOCKS: usize = 509;

/// What an operand holds.
#[derive(Clone, Copy)]
pub enum Fill {
    /// Any values of about 1, or any bytes for an integer type. Floats are 8-bit quants of which each 32 reach 127, so
    /// they lose nothing whether a kernel quantizes them or rounds them to 16 bits.
    Any,
    /// 1 and -1, with which a norm's weights keep that true.
    Signs,
    /// Floats in this range.
    Between(f32, f32),
    /// Integers below this.
    Below(u8),
    /// Biases, of which some hide their key.
    Mask,
    /// Zeros up to each row's own key, which is among the last, and then minus infinity.
    Causal,
    /// Biases that keep raising a row's maximum.
    Rising,
}

impl Fill {
    /// The whole span of `desc`.
    pub fn bytes(self, rng: &mut Rng, desc: &TensorDesc) -> Vec<u8> {
        let (dtype, count) = (desc.dtype(), desc.span() / desc.dtype().block_bytes());
        let floats = |value: &mut dyn FnMut(usize) -> f32| {
            encode_values(dtype, &(0..count).map(value).collect::<Vec<_>>())
        };
        match self {
            Self::Any if DType::FLOATS.contains(&dtype) => {
                floats(&mut |at| f32::from(if at % 32 == 7 { 127 } else { rng.i8(-127..) }) / 128.0)
            }
            Self::Any if matches!(dtype, DType::I8 | DType::U8) => (0..count).map(|_| rng.u8(..)).collect(),
            Self::Any => {
                let period: Vec<_> = (0..count.min(PERIOD_BLOCKS)).flat_map(|_| block(rng, dtype)).collect();
                let mut bytes = period.repeat(count.div_ceil(PERIOD_BLOCKS));
                bytes.truncate(desc.span());
                bytes
            }
            Self::Signs => floats(&mut |_| if rng.bool() { 1.0 } else { -1.0 }),
            Self::Between(low, high) => floats(&mut |_| low + (high - low) * rng.f32()),
            Self::Below(end) => {
                let index = |_| u32::from(rng.u8(..end)).to_le_bytes().into_iter().take(dtype.block_bytes());
                (0..count).flat_map(index).collect()
            }
            Self::Mask => floats(&mut |_| if rng.u8(..8) == 0 { f32::NEG_INFINITY } else { -rng.f32() }),
            Self::Causal => floats(&mut |at| {
                let is_later = at % desc.width() + desc.rows() > desc.width() + at / desc.width();
                if is_later { f32::NEG_INFINITY } else { 0.0 }
            }),
            Self::Rising => floats(&mut |at| (at % desc.width()) as f32 / 4.0),
        }
    }
}

/// Draws bytes until they decode to values of about 1, which needs no knowledge of where a format keeps its scales.
fn block(rng: &mut Rng, dtype: DType) -> Vec<u8> {
    let (mut bytes, mut values) = (vec![0; dtype.block_bytes()], vec![0.0_f32; dtype.block_values()]);
    loop {
        rng.fill(&mut bytes);
        dtype.decode(&bytes, &mut values);
        if values.iter().all(|value| value.abs() <= 4.0) && values.iter().any(|value| value.abs() >= 0.5) {
            return bytes;
        }
    }
}
