//! Encoders for the types that a KV cache may have. Blocks are quantized as ggml's CPU backend does on x86.

use half::{bf16, f16};

use super::{DType, E4m3, IQ4_CODEBOOK};

/// Below this magnitude, a block of IQ4_NL is all zeros.
const IQ4_FLOOR: f32 = 1e-15;

/// Converts `values` to a float type, to E4M3, to I32 (rounding toward zero), or to blocks that [`encode`] writes.
pub fn encode_values(dtype: DType, values: &[f32]) -> Vec<u8> {
    let each = values.iter().copied();
    match dtype {
        DType::F32 => each.flat_map(f32::to_ne_bytes).collect(),
        DType::F16 => each.flat_map(|value| f16::from_f32(value).to_ne_bytes()).collect(),
        DType::BF16 => each.flat_map(|value| bf16::from_f32(value).to_ne_bytes()).collect(),
        DType::F8_E4M3 => each.map(|value| E4m3::from_f32(value).0).collect(),
        DType::I32 => each.flat_map(|value| (value as i32).to_ne_bytes()).collect(),
        _ => {
            let mut bytes = vec![0; values.len() / dtype.block_values() * dtype.block_bytes()];
            let pairs = values.as_chunks().0.iter().zip(bytes.chunks_mut(dtype.block_bytes()));
            pairs.for_each(|(values, block)| encode(dtype, values, block));
            bytes
        }
    }
}

/// Writes `values` as one block of Q8_0, Q4_0, Q4_1, Q5_0, Q5_1 or IQ4_NL.
///
/// # Panics
///
/// For any other type, or if `block` has another size than the type's.
pub fn encode(dtype: DType, values: &[f32; 32], block: &mut [u8]) {
    let peak = values.iter().fold(0.0_f32, |peak, &x| if x.abs() > peak.abs() { x } else { peak });
    let centred = |half: f32| {
        let factor = finite_or_zero(1.0 / (peak / -half));
        (peak / -half, None, values.map(|x| (x * factor + (half + 0.5)).min(2.0 * half - 1.0) as u8))
    };
    let spanned = |last: f32| {
        let (low, high) =
            values.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
        let factor = finite_or_zero(1.0 / ((high - low) / last));
        ((high - low) / last, Some(low), values.map(|x| ((x - low) * factor + 0.5).min(last) as u8))
    };
    let (scale, offset, quants) = match dtype {
        DType::Q8_0 => {
            let factor = finite_or_zero(127.0 / peak.abs());
            (peak.abs() / 127.0, None, values.map(|x| (x * factor).round_ties_even() as i8 as u8))
        }
        DType::Q4_0 => centred(8.0),
        DType::Q5_0 => centred(16.0),
        DType::Q4_1 => spanned(15.0),
        DType::Q5_1 => spanned(31.0),
        DType::IQ4_NL => fit_levels(values, peak),
        other => panic!("{other} has no encoder"),
    };

    let mut filled = 0;
    let mut put = |bytes: &[u8]| {
        block[filled..][..bytes.len()].copy_from_slice(bytes);
        filled += bytes.len();
    };
    [Some(scale), offset].into_iter().flatten().for_each(|x| put(&f16::from_f32(x).to_ne_bytes()));
    if matches!(dtype, DType::Q5_0 | DType::Q5_1) {
        put(&quants.iter().rfold(0_u32, |bits, quant| bits << 1 | u32::from(quant >> 4)).to_le_bytes());
    }
    match dtype {
        DType::Q8_0 => put(&quants),
        _ => put(&std::array::from_fn::<_, 16, _>(|at| quants[at] & 15 | quants[at + 16] << 4)),
    }
    assert_eq!(filled, block.len(), "the block has its type's size");
}

fn finite_or_zero(factor: f32) -> f32 {
    if factor.is_finite() { factor } else { 0.0 }
}

/// Puts the peak on the lowest level, and then fits the scale by least squares, weighted by each value's square.
fn fit_levels(values: &[f32; 32], peak: f32) -> (f32, Option<f32>, [u8; 32]) {
    let factor = if peak.abs() < IQ4_FLOOR { 0.0 } else { 1.0 / (peak / f32::from(IQ4_CODEBOOK[0])) };
    let middles = IQ4_CODEBOOK.windows(2).map(|pair| 0.5 * (f32::from(pair[0]) + f32::from(pair[1])));
    let quants = values.map(|x| middles.clone().filter(|&middle| x * factor >= middle).count() as u8);
    let (mut products, mut squares) = (0.0, 0.0);
    for (&x, quant) in values.iter().zip(quants) {
        let level = f32::from(IQ4_CODEBOOK[usize::from(quant)]);
        products += x * x * level * x;
        squares += x * x * level * level;
    }
    (if factor != 0.0 && squares > 0.0 { products / squares } else { 0.0 }, None, quants)
}
