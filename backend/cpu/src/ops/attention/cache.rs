//! Reads rows of keys and values as F32.

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_ops::formats::{
    Block, BlockIq4Nl, BlockQ4_0, BlockQ4_1, BlockQ5_0, BlockQ5_1, BlockQ8_0, SUB_BLOCK_VALUES,
};
use gyre_ops::{DType, TensorDesc};
use half::f16;

use crate::simd::Simd;
use crate::threads::scratch::CACHE_LINE;

/// How many rows ahead to ask for. A head's rows lie a page or so apart, which hardware does not foresee.
const ROWS_AHEAD: usize = 8;

/// The keys or the values of one head.
pub(super) struct Cache<'a> {
    desc: &'a TensorDesc,
    data: &'a [u8],
    start: usize,
}

impl<'a> Cache<'a> {
    pub fn new(desc: &'a TensorDesc, data: &'a [u8], [plane, volume]: [usize; 2]) -> Self {
        Self { desc, data, start: plane * desc.strides()[2] + volume * desc.strides()[3] }
    }

    /// Fills `rows`, each of `width` values, from the first of `sources`. Where there is none, the row is zero.
    pub fn decode<S: Simd>(&self, simd: S, sources: &[Option<usize>], rows: &mut [f32], width: usize) {
        let (dtype, stride, bytes) = (self.desc.dtype(), self.desc.strides()[1], self.desc.row_bytes());
        simd.enter(
            #[inline(always)]
            || {
                for (index, row) in rows.chunks_exact_mut(width).enumerate() {
                    if let Some(Some(next)) = sources.get(index + ROWS_AHEAD) {
                        let next = &self.data[self.start + next * stride..][..bytes];
                        next.chunks(CACHE_LINE).for_each(|line| simd.prefetch(line.as_ptr()));
                    }
                    match sources[index] {
                        Some(at) => {
                            decode_row(simd, dtype, &self.data[self.start + at * stride..][..bytes], row)
                        }
                        None => row.fill(0.0),
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn decode_row<S: Simd>(simd: S, dtype: DType, bytes: &[u8], values: &mut [f32]) {
    match dtype {
        DType::F16 => return widen(simd, cast_slice(bytes), values),
        DType::BF16 => {
            for (value, &bits) in values.iter_mut().zip(cast_slice::<_, u16>(bytes)) {
                *value = f32::from_bits(u32::from(bits) << 16);
            }
        }
        DType::F32 => cast_slice_mut(values)[..bytes.len()].copy_from_slice(bytes),
        DType::Q8_0 => unpack::<BlockQ8_0>(bytes, values),
        DType::Q4_0 => unpack::<BlockQ4_0>(bytes, values),
        DType::Q4_1 => unpack::<BlockQ4_1>(bytes, values),
        DType::Q5_0 => unpack::<BlockQ5_0>(bytes, values),
        DType::Q5_1 => unpack::<BlockQ5_1>(bytes, values),
        DType::IQ4_NL => unpack::<BlockIq4Nl>(bytes, values),
        _ => dtype.decode(bytes, values),
    }
    if !dtype.is_block() {
        values[bytes.len() / dtype.block_bytes()..].fill(0.0);
    }
}

/// Converts `halves` into the start of `values`, which are whole vectors, and zeroes the rest.
#[inline(always)]
pub(super) fn widen<S: Simd>(simd: S, halves: &[f16], values: &mut [f32]) {
    let (whole, rest) = values.split_at_mut(halves.len() / S::LANES * S::LANES);
    for (values, halves) in whole.chunks_exact_mut(S::LANES).zip(halves.chunks_exact(S::LANES)) {
        simd.store(simd.load_f16(halves), values);
    }
    for (at, value) in (whole.len()..).zip(rest) {
        *value = halves.get(at).map_or(0.0, |half| half.to_f32());
    }
}

#[inline(always)]
fn unpack<B: Block>(bytes: &[u8], values: &mut [f32]) {
    for (block, values) in cast_slice::<_, B>(bytes).iter().zip(values.chunks_exact_mut(B::VALUES)) {
        for (part, values) in values.as_chunks_mut::<SUB_BLOCK_VALUES>().0.iter_mut().enumerate() {
            *values = block.sub_block(part).values();
        }
    }
}
