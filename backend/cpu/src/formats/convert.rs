//! Converts between F32 and the types that activations and KV caches are stored in.

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_ops::DType;
use gyre_ops::elementwise::Element;
use gyre_ops::formats::{
    self, BlockIq4Nl, BlockQ4_0, BlockQ4_1, BlockQ5_0, BlockQ5_1, BlockQ8_0, E4m3, SUB_BLOCK_VALUES,
};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::quantize::{abs_max, finite_or_zero, quantize};
use super::*;
use crate::simd::math::ROUNDER;
use crate::simd::{IsaLevel, vectorized};

/// `bytes` holds as many values as `values`, without gaps.
pub(crate) fn decode(level: IsaLevel, element: Element, bytes: &[u8], values: &mut [f32]) {
    vectorized!(level, decode_inlined(element, bytes, values));
}

/// The reverse of [`decode`].
pub(crate) fn encode(level: IsaLevel, element: Element, values: &[f32], bytes: &mut [u8]) {
    vectorized!(level, encode_inlined(element, values, bytes));
}

/// Decodes one aligned row of any type into as many `values`. I32 keeps its bits.
pub(crate) fn decode_row(dtype: DType, bytes: &[u8], values: &mut [f32]) {
    match dtype {
        DType::F32 | DType::I32 => values.copy_from_slice(cast_slice(bytes)),
        DType::F16 => cast_slice::<_, f16>(bytes).convert_to_f32_slice(values),
        _ => dtype.decode(bytes, values),
    }
}

/// [`decode`] for a kernel that already has the features of its ISA level.
#[inline(always)]
pub(crate) fn decode_inlined(element: Element, bytes: &[u8], values: &mut [f32]) {
    match element {
        Element::F32 => values.copy_from_slice(cast_slice(bytes)),
        Element::F16 => cast_slice::<_, f16>(bytes).convert_to_f32_slice(values),
        Element::BF16 => {
            for (value, &bits) in values.iter_mut().zip(cast_slice::<_, u16>(bytes)) {
                *value = f32::from_bits(u32::from(bits) << 16);
            }
        }
        Element::I32 => {
            for (value, &integer) in values.iter_mut().zip(cast_slice::<_, i32>(bytes)) {
                *value = integer as f32;
            }
        }
        Element::F8_E4M3 => {
            for (value, &byte) in values.iter_mut().zip(bytes) {
                *value = E4m3(byte).into();
            }
        }
        Element::F8_E5M2 => DType::F8_E5M2.decode(bytes, values),
        Element::Q8_0 => dequantize::<BlockQ8_0>(bytes, values),
        Element::Q4_0 => dequantize::<BlockQ4_0>(bytes, values),
        Element::Q4_1 => dequantize::<BlockQ4_1>(bytes, values),
        Element::Q5_0 => dequantize::<BlockQ5_0>(bytes, values),
        Element::Q5_1 => dequantize::<BlockQ5_1>(bytes, values),
        Element::IQ4_NL => dequantize::<BlockIq4Nl>(bytes, values),
        Element::I64 | Element::U16 | Element::U8 => unreachable!("{element:?} is only moved"),
    }
}

#[inline(always)]
fn dequantize<B: Block>(bytes: &[u8], values: &mut [f32]) {
    for (block, values) in cast_slice::<_, B>(bytes).iter().zip(values.chunks_exact_mut(B::VALUES)) {
        for (index, values) in values.as_chunks_mut::<SUB_BLOCK_VALUES>().0.iter_mut().enumerate() {
            *values = block.sub_block(index).values();
        }
    }
}

#[inline(always)]
fn encode_inlined(element: Element, values: &[f32], bytes: &mut [u8]) {
    match element {
        Element::F32 => bytes.copy_from_slice(cast_slice(values)),
        Element::F16 => cast_slice_mut::<_, f16>(bytes).convert_from_f32_slice(values),
        Element::BF16 => {
            for (item, &value) in cast_slice_mut(bytes).iter_mut().zip(values) {
                *item = bf16::from_f32(value);
            }
        }
        Element::I32 => {
            for (item, &value) in cast_slice_mut(bytes).iter_mut().zip(values) {
                *item = value as i32;
            }
        }
        Element::F8_E4M3 => {
            for (byte, &value) in bytes.iter_mut().zip(values) {
                *byte = E4m3::from_f32(value).0;
            }
        }
        Element::Q8_0 => {
            for (block, values) in
                cast_slice_mut::<_, BlockQ8_0>(bytes).iter_mut().zip(values.as_chunks::<32>().0)
            {
                let largest = abs_max(values);
                block.scale = f16::from_f32(largest / 127.0);
                quantize(values, finite_or_zero(127.0 / largest), &mut block.quants);
            }
        }
        Element::Q4_0 => {
            for (block, values) in cast_slice_mut(bytes).iter_mut().zip(values.as_chunks().0) {
                *block = quantize_q4_0(values);
            }
        }
        Element::Q4_1 => encode_blocks(DType::Q4_1, values, bytes),
        Element::Q5_0 => encode_blocks(DType::Q5_0, values, bytes),
        Element::Q5_1 => encode_blocks(DType::Q5_1, values, bytes),
        Element::IQ4_NL => encode_blocks(DType::IQ4_NL, values, bytes),
        Element::I64 | Element::U16 | Element::U8 | Element::F8_E5M2 => {
            unreachable!("nothing converts to {element:?}")
        }
    }
}

/// For the cache types that are too rare to have a vectorized encoder.
fn encode_blocks(dtype: DType, values: &[f32], bytes: &mut [u8]) {
    for (values, block) in values.as_chunks().0.iter().zip(bytes.chunks_mut(dtype.block_bytes())) {
        formats::encode(dtype, values, block);
    }
}

/// The low byte of a small whole number. A cast would saturate, which does not vectorize.
#[inline(always)]
fn low_byte(whole: f32) -> u8 {
    (whole + ROUNDER).to_bits() as u8
}

#[inline(always)]
fn quantize_q4_0(values: &[f32; 32]) -> BlockQ4_0 {
    let peak =
        values.iter().fold(0.0_f32, |peak, &value| if value.abs() > peak.abs() { value } else { peak });
    let scale = peak / -8.0;
    let inverse = finite_or_zero(1.0 / scale);
    let mut quants = [0; 32];
    for (quant, value) in quants.iter_mut().zip(values) {
        *quant = low_byte((value * inverse + 8.5).trunc()).min(15);
    }
    BlockQ4_0 { scale: f16::from_f32(scale), quants: array(|at| quants[at] | quants[at + 16] << 4) }
}
