//! Runs of values between F32 and the types that activations and caches are stored in.

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_ops::DType;
use gyre_ops::elementwise::Element;
use gyre_ops::formats::{self, BlockQ4_0, BlockQ8_0};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::formats::quantize::{self, ROUNDER};
use crate::simd::{Tier, vectorized};

/// `bytes` holds as many values as `values`, without gaps.
pub(crate) fn decode(tier: Tier, element: Element, bytes: &[u8], values: &mut [f32]) {
    vectorized!(tier, decode_inlined(element, bytes, values));
}

/// The reverse of [`decode`].
pub(crate) fn encode(tier: Tier, element: Element, values: &[f32], bytes: &mut [u8]) {
    vectorized!(tier, encode_inlined(element, values, bytes));
}

#[inline(always)]
fn decode_inlined(element: Element, bytes: &[u8], values: &mut [f32]) {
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
        Element::Q8_0 => {
            for (values, block) in
                values.as_chunks_mut::<32>().0.iter_mut().zip(cast_slice::<_, BlockQ8_0>(bytes))
            {
                let scale = block.scale.to_f32();
                for (value, &code) in values.iter_mut().zip(&block.quants) {
                    *value = scale * f32::from(code);
                }
            }
        }
        Element::Q4_0 => {
            for (values, block) in
                values.as_chunks_mut::<32>().0.iter_mut().zip(cast_slice::<_, BlockQ4_0>(bytes))
            {
                let scale = block.scale.to_f32();
                for (at, &pair) in block.quants.iter().enumerate() {
                    values[at] = scale * (f32::from(pair & 15) - 8.0);
                    values[at + 16] = scale * (f32::from(pair >> 4) - 8.0);
                }
            }
        }
        Element::F8_E4M3 => DType::F8_E4M3.decode(bytes, values),
        Element::F8_E5M2 => DType::F8_E5M2.decode(bytes, values),
        Element::Q4_1 => DType::Q4_1.decode(bytes, values),
        Element::Q5_0 => DType::Q5_0.decode(bytes, values),
        Element::Q5_1 => DType::Q5_1.decode(bytes, values),
        Element::IQ4_NL => DType::IQ4_NL.decode(bytes, values),
        Element::I64 | Element::U16 | Element::U8 => unreachable!("{element:?} is only moved"),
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
        Element::Q8_0 => {
            for (block, values) in
                cast_slice_mut::<_, BlockQ8_0>(bytes).iter_mut().zip(values.as_chunks::<32>().0)
            {
                let largest = quantize::largest_magnitude(values);
                block.scale = f16::from_f32(largest / 127.0);
                quantize::encode(values, finite_or_zero(127.0 / largest), &mut block.quants);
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
        Element::I64 | Element::U16 | Element::U8 | Element::F8_E4M3 | Element::F8_E5M2 => {
            unreachable!("nothing converts to {element:?}")
        }
    }
}

/// For the caches that are too rare to have vector code.
fn encode_blocks(dtype: DType, values: &[f32], bytes: &mut [u8]) {
    for (values, block) in values.as_chunks().0.iter().zip(bytes.chunks_mut(dtype.block_bytes())) {
        formats::encode(dtype, values, block);
    }
}

#[inline(always)]
fn finite_or_zero(factor: f32) -> f32 {
    if factor.is_finite() { factor } else { 0.0 }
}

/// Of a small whole number. A cast would saturate, which does not vectorize.
#[inline(always)]
fn low_byte(whole: f32) -> u8 {
    (whole + ROUNDER).to_bits() as u8
}

#[inline(always)]
fn quantize_q4_0(values: &[f32; 32]) -> BlockQ4_0 {
    let peak =
        values.iter().fold(0.0_f32, |peak, &value| if value.abs() > peak.abs() { value } else { peak });
    let scale = peak / -8.0;
    let factor = finite_or_zero(1.0 / scale);
    let mut codes = [0; 32];
    for (code, value) in codes.iter_mut().zip(values) {
        *code = low_byte((value * factor + 8.5).trunc()).min(15);
    }
    BlockQ4_0 {
        scale: f16::from_f32(scale),
        quants: crate::simd::array(|at| codes[at] | codes[at + 16] << 4),
    }
}
