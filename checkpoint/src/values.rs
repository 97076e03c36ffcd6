//! A tensor's floating-point values, a few million at a time, and whether they are numbers.

use std::ops::Range;

use gyre_ops::DType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;

use crate::{Error, Tensor};

/// Values that are held at a time. This bounds the memory, whatever the size of a tensor.
const CHUNK_VALUES: usize = 4 << 20;
/// Bytes that one thread checks at a time: whole values of every type, and within its cache once widened.
const CHECKED_BYTES: usize = 32 << 10;

/// Ranges of `rows`, of `width` values each, that are small enough to hold.
pub fn chunks(rows: usize, width: usize) -> impl Iterator<Item = Range<usize>> {
    let step = (CHUNK_VALUES / width).max(1);
    (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
}

/// A tensor, and the floating-point type that its bytes hold.
#[derive(Clone, Copy, Debug)]
pub struct Floats<'a> {
    pub tensor: &'a Tensor,
    pub dtype: Dtype,
}

impl<'a> Floats<'a> {
    pub fn of(tensor: &'a Tensor) -> Option<Self> {
        let is_known =
            tensor.is_float() || tensor.is_fp8() || matches!(tensor.dtype, Dtype::F64 | Dtype::F8_E8M0);
        is_known.then_some(Self { tensor, dtype: tensor.dtype })
    }

    /// Some writers store an eight-bit float, `meant`, as U8.
    pub fn or_bytes(tensor: &'a Tensor, meant: Dtype) -> Option<Self> {
        if tensor.dtype == Dtype::U8 { Some(Self { tensor, dtype: meant }) } else { Self::of(tensor) }
    }

    /// The bytes of these values.
    fn stored(self, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let width = self.dtype.bitsize() / 8;
        self.tensor.read(range.start * width..range.end * width)
    }

    /// These values, if they are sound.
    pub fn read(self, range: Range<usize>) -> Result<Vec<f32>, Error> {
        let values = widen(self.dtype, &self.stored(range)?);
        check(self.tensor, &values).map(|()| values)
    }

    /// The bytes of these values, if they are sound.
    pub fn checked(self, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let bytes = self.stored(range)?;
        let checks =
            bytes.par_chunks(CHECKED_BYTES).map(|bytes| check(self.tensor, &widen(self.dtype, bytes)));
        checks.find_first(Result::is_err).unwrap_or(Ok(()))?;
        Ok(bytes)
    }
}

/// Refuses NaN among some `values` of `tensor`, and infinity if it must be finite.
pub fn check(tensor: &Tensor, values: &[f32]) -> Result<(), Error> {
    // With no early exit, this loop is vectorized.
    if values.iter().fold(true, |all, value| all & value.is_finite()) {
        return Ok(());
    }
    let must_be_finite = must_be_finite(tensor);
    match values.iter().find(|value| value.is_nan() || value.is_infinite() && must_be_finite) {
        Some(value) => Err(Error::file(&tensor.source.path, format!("{} holds {value}", tensor.name))),
        None => Ok(()),
    }
}

/// Weights, biases and scales must. Elsewhere infinity has a meaning, as in a mask or a clipping bound.
fn must_be_finite(tensor: &Tensor) -> bool {
    let part = tensor.last_part();
    let is_bound = part.split('_').any(|word| matches!(word, "min" | "max"));
    ["weight", "bias", "scale"].iter().any(|word| part.contains(word)) && !is_bound && !tensor.is_mask()
}

/// Values of one of the types of [`Floats`].
pub fn widen(dtype: Dtype, bytes: &[u8]) -> Vec<f32> {
    let fp8 = |dtype: DType| {
        let mut values = vec![0.0; bytes.len()];
        dtype.decode(bytes, &mut values);
        values
    };
    match dtype {
        Dtype::F64 => bytes.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes) as f32).collect(),
        Dtype::F32 => bytemuck::pod_collect_to_vec(bytes),
        Dtype::F16 => {
            let mut values = vec![0.0; bytes.len() / 2];
            bytemuck::pod_collect_to_vec::<_, f16>(bytes).convert_to_f32_slice(&mut values);
            values
        }
        Dtype::BF16 => bytes.as_chunks().0.iter().map(|&pair| bf16::from_le_bytes(pair).to_f32()).collect(),
        Dtype::F8_E4M3 => fp8(DType::F8_E4M3),
        Dtype::F8_E5M2 => fp8(DType::F8_E5M2),
        Dtype::F8_E8M0 => bytes.iter().map(|&byte| power_of_two(byte)).collect(),
        other => unreachable!("{other} is no type of floats"),
    }
}

/// An E8M0 is the exponent field of an F32, but 0 is 2^-127.
fn power_of_two(exponent: u8) -> f32 {
    match exponent {
        0 => f32::MIN_POSITIVE / 2.0,
        u8::MAX => f32::NAN,
        _ => f32::from_bits(u32::from(exponent) << 23),
    }
}
