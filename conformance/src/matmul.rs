//! Makers of random problems over float and block weights.

use bytemuck::cast_slice;
use fastrand::Rng;
use gyre_ops::{DType, Op, Refusal, Signature, TensorDesc};
use half::{bf16, f16};

use crate::loaded::POISON;
use crate::problem::{Input, input};
use crate::{Experts, Problem, random};

/// How an input lies in memory.
#[derive(Clone, Copy, Debug)]
pub enum View {
    /// With this many unused blocks after each row.
    Padded(usize),
    /// With axes 1 and 2 exchanged, as the heads of a cache are.
    Permuted,
}

pub(crate) fn floats(dtype: DType, values: &[f32]) -> Vec<u8> {
    match dtype {
        DType::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_ne_bytes()).collect(),
        DType::BF16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_ne_bytes()).collect(),
        _ => cast_slice(values).to_vec(),
    }
}

/// Any codes and factors, with finite scales of either sign.
pub(crate) fn blocks(rng: &mut Rng, dtype: DType, bytes: usize) -> Vec<u8> {
    let mut data = random::values(bytes, || rng.u8(..));
    for block in data.chunks_exact_mut(dtype.block_bytes()) {
        for &at in dtype.f16_scales() {
            block[at..][..2].copy_from_slice(&f16::from_f32(0.02 * (rng.f32() - 0.5)).to_ne_bytes());
        }
        if dtype == DType::MXFP4 {
            block[0] = rng.u8(118..124);
        }
    }
    data
}

/// Shortens the scales until each weight has no more than the 11 significant bits of an F16 number.
fn fit_f16(dtype: DType, mut data: Vec<u8>) -> Vec<u8> {
    const SIGN: u16 = 0x8000;
    let places = dtype.f16_scales();
    let dropped_bits = if places.len() == 1 && dtype.block_values() == 32 { 7 } else { 10 };
    let (factors, mask) = match dtype {
        DType::Q6_K => (192..208, 0xfe),
        DType::IQ4_XS => (4..8, 0xee),
        _ => (0..0, 0),
    };
    for block in data.chunks_exact_mut(dtype.block_bytes()) {
        let bits = |block: &[u8], at: usize| u16::from_ne_bytes([block[at], block[at + 1]]);
        for &at in places {
            let magnitude = (bits(block, places[0]) & !SIGN) >> dropped_bits << dropped_bits;
            let shortened = bits(block, at) & SIGN | magnitude;
            block[at..][..2].copy_from_slice(&shortened.to_ne_bytes());
        }
        block[factors.clone()].iter_mut().for_each(|factor| *factor &= mask);
    }
    data
}

/// Whether a card may multiply such weights as F16 numbers, for this many rows of results.
pub(crate) fn may_unpack(dtype: DType, rows: usize) -> bool {
    dtype.is_block() && rows > 16
}

/// With `as_f16`, block weights lose nothing by being unpacked to F16.
pub(crate) fn product_weights(
    rng: &mut Rng,
    dtype: DType,
    shape: &[usize],
    as_f16: bool,
) -> Result<Input, Refusal> {
    let (desc, bytes) = weights(rng, dtype, shape)?;
    Ok((desc, if as_f16 { fit_f16(dtype, bytes) } else { bytes }))
}

pub(crate) fn weights(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Result<Input, Refusal> {
    input(dtype, shape, |bytes| match dtype {
        DType::I32 => random::values(bytes, || rng.u8(..)),
        _ if dtype.is_block() => blocks(rng, dtype, bytes),
        // Rounding one period alone spares a cache of gigabytes its F32 twin.
        _ => {
            let count = bytes / dtype.block_bytes();
            let period = floats(dtype, &random::activations(rng, count.min(random::PERIOD)));
            let mut all = period.repeat(count.div_ceil(random::PERIOD));
            all.truncate(bytes);
            all
        }
    })
}

/// Activations that lose nothing to what a device may do to them beside such `weights`, so that the result can
/// be judged strictly: each 32 are 8-bit codes that reach 127, times a scale. For 16-bit weights that scale is a
/// power of two.
pub(crate) fn activations(
    rng: &mut Rng,
    dtype: DType,
    weights: DType,
    shape: &[usize],
) -> Result<Input, Refusal> {
    input(dtype, shape, |bytes| {
        let count = bytes / dtype.block_bytes();
        let (mut codes, mut scales) = (random::codes(rng, count), random::scales(rng, count.div_ceil(32)));
        codes.chunks_exact_mut(32).for_each(|block| block[rng.usize(..32)] = 127);
        if matches!(weights, DType::F16 | DType::BF16) {
            scales.iter_mut().for_each(|scale| *scale = scale.log2().round().exp2());
        }
        let value = |(at, &code): (usize, &i8)| f32::from(code.max(-127)) * scales[at / 32];
        floats(dtype, &codes.iter().enumerate().map(value).collect::<Vec<_>>())
    })
}

pub(crate) fn indices(rng: &mut Rng, below: usize, shape: &[usize]) -> Result<Input, Refusal> {
    input(DType::I32, shape, |count| random::values(count, || rng.u32(..below as u32)))
}

impl Problem {
    /// One matrix of weights times F32 activations. `shape` is rows, inputs and outputs.
    pub fn matmul(rng: &mut Rng, dtype: DType, shape: [usize; 3]) -> Result<Self, Refusal> {
        Self::batched_matmul(rng, [dtype, DType::F32], shape, [1, 1], [1, 1])
    }

    /// `matrices` of weights along the outer two axes, each of which serves `repeats` batches along them.
    /// The types are those of the weights and of the activations.
    pub fn batched_matmul(
        rng: &mut Rng,
        [dtype, activation_type]: [DType; 2],
        [rows, depth, columns]: [usize; 3],
        matrices: [usize; 2],
        repeats: [usize; 2],
    ) -> Result<Self, Refusal> {
        let batches = [depth, rows, matrices[0] * repeats[0], matrices[1] * repeats[1]];
        let as_f16 = may_unpack(dtype, batches[1..].iter().product());
        let weights = product_weights(rng, dtype, &[depth, columns, matrices[0], matrices[1]], as_f16)?;
        let operand = if as_f16 { DType::F16 } else { dtype };
        Self::new(Op::MatMul, vec![weights, activations(rng, activation_type, operand, &batches)?], None)
    }

    /// An expert layer, whose last input is the ids. The shape is tokens, inputs and outputs.
    pub fn matmul_id(
        rng: &mut Rng,
        dtype: DType,
        [tokens, depth, columns]: [usize; 3],
        Experts { count, used, share_input }: Experts,
    ) -> Result<Self, Refusal> {
        let as_f16 = may_unpack(dtype, tokens * used);
        let operand = if as_f16 { DType::F16 } else { dtype };
        let inputs = vec![
            product_weights(rng, dtype, &[depth, columns, count], as_f16)?,
            activations(rng, DType::F32, operand, &[depth, if share_input { 1 } else { used }, tokens])?,
            indices(rng, count, &[used, tokens])?,
        ];
        Self::new(Op::MatMulId, inputs, None)
    }

    /// Picks `rows` rows from each matrix of a table.
    pub fn get_rows(rng: &mut Rng, dtype: DType, table: [usize; 4], rows: usize) -> Result<Self, Refusal> {
        let inputs = vec![weights(rng, dtype, &table)?, indices(rng, table[1], &[rows, table[2], table[3]])?];
        Self::new(Op::GetRows, inputs, None)
    }

    /// Lays input `index` out anew, with the same values and with NaN in the gaps.
    pub fn viewed(mut self, index: usize, view: View) -> Result<Self, Refusal> {
        let mut descs = self.signature.inputs().to_vec();
        let (old, dtype) = (descs[index], descs[index].dtype());
        let [width, rows, planes, volumes] = old.shape();
        let strides = match view {
            View::Padded(gap) => {
                TensorDesc::contiguous(dtype, &[width + gap * dtype.block_values(), rows, planes, volumes])?
                    .strides()
            }
            View::Permuted => {
                let [value, plane, row, volume] =
                    TensorDesc::contiguous(dtype, &[width, planes, rows, volumes])?.strides();
                [value, row, plane, volume]
            }
        };
        let new = TensorDesc::strided(dtype, old.shape(), strides, 0)?;
        let mut bytes = vec![POISON; new.span()];
        for row in 0..old.rows() {
            let values = &self.inputs[index][old.row_offset(row)..][..old.row_bytes()];
            bytes[new.row_offset(row)..][..values.len()].copy_from_slice(values);
        }
        (descs[index], self.inputs[index]) = (new, bytes);
        Ok(Self { signature: Signature::new(self.signature.op(), descs, *self.signature.output())?, ..self })
    }
}
