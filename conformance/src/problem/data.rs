//! The operands of problems: their layouts in memory, and random data of each kind.

use bytemuck::{bytes_of, pod_read_unaligned};
use gyre_ops::formats::BlockIq1M;
use gyre_ops::reference;

use super::*;

/// Fills outputs before a run, and the gaps of inputs. Four of them are a NaN.
pub const POISON: u8 = 0xff;
/// Block weights repeat after this many blocks. It is prime, so no two nearby rows line up.
const PERIOD_BLOCKS: usize = 8191;

/// An input's description and bytes.
pub type Input = (TensorDesc, Vec<u8>);

/// How an operand lies in memory.
#[derive(Clone, Copy, Debug)]
pub enum Layout {
    /// Contiguous.
    Dense,
    /// With so many unused blocks before the first row and after each.
    Gaps(usize),
    /// With the second and third axes exchanged, as heads and tokens often are.
    Permuted,
    /// With the first two axes exchanged.
    Transposed,
}

impl Layout {
    /// A tensor that lies so.
    pub fn of(self, dtype: DType, shape: [usize; 4]) -> TensorDesc {
        let (order, gap) = match self {
            Self::Dense => ([0, 1, 2, 3], 0),
            Self::Gaps(gap) => ([0, 1, 2, 3], gap),
            Self::Permuted => ([0, 2, 1, 3], 0),
            Self::Transposed => ([1, 0, 2, 3], 0),
        };
        let (mut strides, mut bytes) = ([0; 4], dtype.block_bytes());
        for axis in order {
            strides[axis] = bytes;
            bytes *= if axis == 0 { shape[0] / dtype.block_values() + gap } else { shape[axis] };
        }
        TensorDesc::strided(dtype, shape, strides, gap * dtype.block_bytes())
            .expect("a case's tensors are valid")
    }
}

/// A contiguous tensor. `data` is told how many items of its own type fill it.
pub fn input<T: Pod>(
    dtype: DType,
    shape: &[usize],
    data: impl FnOnce(usize) -> Vec<T>,
) -> Result<Input, Refusal> {
    let desc = TensorDesc::contiguous(dtype, shape)?;
    Ok((desc, cast_slice(&data(desc.span() / size_of::<T>())).to_vec()))
}

/// A tensor that holds `values`, with poison in its gaps.
pub fn holding(desc: TensorDesc, values: &[f32]) -> Input {
    let (from, source) = match desc.dtype() {
        DType::I64 => (DType::I64, values.iter().flat_map(|&value| (value as i64).to_ne_bytes()).collect()),
        _ => (DType::F32, cast_slice(values).to_vec()),
    };
    let copy =
        Signature::new(Op::Copy { to: desc.dtype() }, vec![Layout::Dense.of(from, desc.shape())], desc);
    let mut bytes = vec![POISON; desc.span()];
    reference::run(&copy.expect("a case's tensors are valid"), &[&source], &mut bytes);
    (desc, bytes)
}

/// Random activations of any type and layout.
pub fn filled(rng: &mut Rng, desc: TensorDesc) -> Input {
    holding(desc, &random::activations(rng, desc.values()))
}

/// Random contiguous F32 activations.
pub fn floats(rng: &mut Rng, shape: &[usize]) -> Result<Input, Refusal> {
    input(DType::F32, shape, |count| random::activations(rng, count))
}

pub fn indices(rng: &mut Rng, below: usize, shape: &[usize]) -> Result<Input, Refusal> {
    input(DType::I32, shape, |count| random::values(count, || rng.u32(..below as u32)))
}

/// A table that no call has written yet.
pub fn poisoned(desc: TensorDesc) -> Input {
    (desc, vec![POISON; desc.span()])
}

/// Lists of indices into a table of `height` rows, which is at least 4. The second to the fourth of each name no row.
pub fn row_indices(rng: &mut Rng, desc: TensorDesc, height: usize, has_duplicates: bool) -> Input {
    let (count, mut lists) = (desc.width(), Vec::new());
    for _ in 0..desc.rows() {
        let mut all: Vec<f32> = (0..height).map(|row| row as f32).collect();
        rng.shuffle(&mut all);
        // The last is row 0 to a kernel that drops the high 32 bits.
        all[1..4].copy_from_slice(&[-1.0, height as f32, 4_294_967_296.0]);
        // About a quarter of the others come again, next door or far away.
        for _ in (0..count.div_ceil(4)).filter(|_| has_duplicates) {
            all[rng.usize(4..count)] = all[if rng.bool() { 0 } else { rng.usize(..count) }];
        }
        lists.extend(&all[..count]);
    }
    holding(desc, &lists)
}

/// Random weights. With `exact_in_f16`, block weights lose nothing by being dequantized to F16.
pub fn weights(rng: &mut Rng, dtype: DType, shape: &[usize], exact_in_f16: bool) -> Result<Input, Refusal> {
    let desc = TensorDesc::contiguous(dtype, shape)?;
    let count = desc.span() / dtype.block_bytes();
    // Generating one period alone keeps a tensor of gigabytes fast to make.
    let mut period = match dtype {
        DType::I32 => random::values(desc.span(), || rng.u8(..)),
        DType::F8_E5M2 => {
            let upper_byte = |value| f16::from_f32(value).to_le_bytes()[1];
            random::activations(rng, count.min(random::PERIOD)).into_iter().map(upper_byte).collect()
        }
        _ if dtype.is_block() => blocks(rng, dtype, count.min(PERIOD_BLOCKS)),
        _ => encode_values(dtype, &random::activations(rng, count.min(random::PERIOD))),
    };
    if exact_in_f16 {
        fit_f16(rng, dtype, &mut period);
    }
    let mut bytes = period.repeat(desc.span().div_ceil(period.len().max(1)));
    bytes.truncate(desc.span());
    Ok((desc, bytes))
}

/// Replaces each F16 scale of a block.
pub fn map_scales(dtype: DType, block: &mut [u8], mut map: impl FnMut(f16) -> f16) {
    for &at in dtype.f16_scales() {
        let scale = map(f16::from_ne_bytes([block[at], block[at + 1]]));
        block[at..][..2].copy_from_slice(&scale.to_ne_bytes());
    }
    if dtype == DType::IQ1_M {
        let mut fields: BlockIq1M = pod_read_unaligned(block);
        fields.set_scale(map(fields.scale()));
        block.copy_from_slice(bytes_of(&fields));
    }
}

/// Any quants and sub-block scales, with finite block scales of either sign.
fn blocks(rng: &mut Rng, dtype: DType, count: usize) -> Vec<u8> {
    let mut data = random::values(count * dtype.block_bytes(), || rng.u8(..));
    for block in data.chunks_exact_mut(dtype.block_bytes()) {
        map_scales(dtype, block, |_| f16::from_f32(0.02 * (rng.f32() - 0.5)));
        if dtype == DType::MXFP4 {
            block[0] = rng.u8(118..124);
        }
        if dtype == DType::NVFP4 {
            // Subnormal scales, and the least normal ones.
            block[..4].iter_mut().for_each(|scale| *scale &= 0x9f);
        }
    }
    data
}

fn decoded(dtype: DType, block: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; dtype.block_values()];
    dtype.decode(block, &mut values);
    values
}

/// For each value of a block, the bytes that it depends on besides the F16 scales, found by probing the decoder.
fn dependencies(rng: &mut Rng, dtype: DType) -> Vec<Vec<usize>> {
    let mut dependencies = vec![Vec::new(); dtype.block_values()];
    let is_scale = |at: &usize| dtype.f16_scales().iter().any(|&scale| (scale..scale + 2).contains(at));
    // A zero in one random block may hide a dependency, but not in all of them.
    for block in blocks(rng, dtype, 8).chunks_exact_mut(dtype.block_bytes()) {
        let before = decoded(dtype, block);
        for at in (0..block.len()).filter(|at| !is_scale(at)) {
            block[at] ^= 0xff;
            let changed = before.iter().zip(decoded(dtype, block)).map(|(&before, after)| before != after);
            dependencies.iter_mut().zip(changed).filter(|it| it.1).for_each(|(bytes, _)| bytes.push(at));
            block[at] ^= 0xff;
        }
    }
    dependencies
}

/// Changes the blocks until no weight has more than the 11 significant bits of an F16 number. The scales of a block
/// get one magnitude with few bits, and the bytes of any weight that still has too many are drawn again.
fn fit_f16(rng: &mut Rng, dtype: DType, data: &mut [u8]) {
    const SIGN: u16 = 0x8000;
    const BITS_BEYOND_F16: u32 = (1 << (f32::MANTISSA_DIGITS - f16::MANTISSA_DIGITS)) - 1;
    let has_factors = dtype.block_values() == 256 && !matches!(dtype, DType::TQ1_0 | DType::TQ2_0);
    let dropped_bits = if dtype.f16_scales().len() == 1 && !has_factors { 7 } else { 10 };
    let dependencies = dependencies(rng, dtype);
    for block in data.chunks_exact_mut(dtype.block_bytes()) {
        let mut magnitude = None;
        map_scales(dtype, block, |scale| {
            let shortened = (scale.to_bits() & !SIGN) >> dropped_bits << dropped_bits;
            f16::from_bits(scale.to_bits() & SIGN | *magnitude.get_or_insert(shortened))
        });
        while let Some(index) =
            decoded(dtype, block).iter().position(|value| value.to_bits() & BITS_BEYOND_F16 != 0)
        {
            block[*rng.choice(&dependencies[index]).expect("a weight depends on its quant")] = rng.u8(..);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fitted_weights_of_every_format_are_exact_in_f16_and_varied() {
        for &dtype in DType::BLOCKS {
            let (desc, bytes) = weights(&mut Rng::with_seed(1), dtype, &[1 << 16], true).unwrap();
            let mut values = reference::values(&desc, &bytes, 0);
            assert!(values.iter().all(|&value| f16::from_f32(value).to_f32() == value), "{dtype}");
            values.sort_by(f32::total_cmp);
            values.dedup();
            assert!(values.len() > 30, "{dtype} has {} values", values.len());
        }
    }
}
