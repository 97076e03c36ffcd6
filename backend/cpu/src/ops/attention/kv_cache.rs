//! Reads rows of keys and values as F32.

use super::*;
use crate::formats::convert::decode_inlined;
use crate::simd::{CACHE_LINE, prefetch_l1};

/// How many rows ahead to prefetch. A head's rows lie about a page apart, too far for the hardware prefetcher.
const ROWS_AHEAD: usize = 8;

/// The keys or the values of one head.
pub(super) struct KvHead<'a> {
    desc: &'a TensorDesc,
    data: &'a [u8],
    start: usize,
}

impl<'a> KvHead<'a> {
    pub fn new(desc: &'a TensorDesc, data: &'a [u8], [plane, volume]: [usize; 2]) -> Self {
        Self { desc, data, start: plane * desc.strides()[2] + volume * desc.strides()[3] }
    }

    /// Fills `rows`, each of `width` values, from the first of `cache_rows`. Where that has none, the row is zero.
    pub fn decode<S: Simd>(&self, simd: S, cache_rows: &[Option<usize>], rows: &mut [f32], width: usize) {
        let (stride, bytes) = (self.desc.strides()[1], self.desc.row_bytes());
        let stored = (Element::of(self.desc.dtype()), self.desc.width());
        vectorized!(simd, {
            for (index, row) in rows.chunks_exact_mut(width).enumerate() {
                if let Some(Some(next)) = cache_rows.get(index + ROWS_AHEAD) {
                    let next = &self.data[self.start + next * stride..][..bytes];
                    next.chunks(CACHE_LINE).for_each(|line| prefetch_l1(line.as_ptr()));
                }
                match cache_rows[index] {
                    Some(at) => {
                        decode_row(simd, stored, &self.data[self.start + at * stride..][..bytes], row)
                    }
                    None => row.fill(0.0),
                }
            }
        });
    }
}

#[inline(always)]
fn decode_row<S: Simd>(simd: S, (element, width): (Element, usize), bytes: &[u8], values: &mut [f32]) {
    if element == Element::F16 {
        return f16_to_f32(simd, cast_slice(bytes), values);
    }
    let (values, padding) = values.split_at_mut(width);
    decode_inlined(element, bytes, values);
    padding.fill(0.0);
}

/// Converts `f16s` into the start of `values`, which are whole vectors, and zeroes the rest.
#[inline(always)]
pub(super) fn f16_to_f32<S: Simd>(simd: S, f16s: &[f16], values: &mut [f32]) {
    let (whole, rest) = values.split_at_mut(f16s.len() / S::LANES * S::LANES);
    for (values, f16s) in whole.chunks_exact_mut(S::LANES).zip(f16s.chunks_exact(S::LANES)) {
        simd.store(simd.load_f16(f16s), values);
    }
    for (at, value) in (whole.len()..).zip(rest) {
        *value = f16s.get(at).map_or(0.0, |value| value.to_f32());
    }
}
