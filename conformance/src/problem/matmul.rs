//! Random problems with float and block weights.

use super::*;

/// Whether a GPU may dequantize such weights to F16 for a GEMM with this many tokens.
pub(super) fn may_dequantize(dtype: DType, tokens: usize, has_experts: bool) -> bool {
    dtype.is_block() && tokens > if has_experts { 1 } else { 8 }
}

/// Activations that lose nothing to what a device may do to them beside such `weights`, so that the result can
/// be verified strictly: each 32 are 8-bit quants that reach 127, times a scale. For narrower floats that scale is a
/// power of two.
pub(super) fn activations(
    rng: &mut Rng,
    dtype: DType,
    weights: DType,
    shape: &[usize],
) -> Result<Input, Refusal> {
    input(dtype, shape, |bytes| {
        let count = bytes / dtype.block_bytes();
        let (mut quants, mut scales) = (random::quants(rng, count), random::scales(rng, count.div_ceil(32)));
        quants.chunks_exact_mut(32).for_each(|block| block[rng.usize(..32)] = 127);
        if matches!(weights, DType::F16 | DType::BF16 | DType::F8_E4M3 | DType::F8_E5M2) {
            scales.iter_mut().for_each(|scale| *scale = scale.log2().round().exp2());
        }
        let value = |(at, &quant): (usize, &i8)| f32::from(quant.max(-127)) * scales[at / 32];
        encode_values(dtype, &quants.iter().enumerate().map(value).collect::<Vec<_>>())
    })
}

impl Problem {
    /// One matrix of weights times F32 activations. `shape` is M, K and N.
    pub fn matmul(rng: &mut Rng, dtype: DType, shape: [usize; 3]) -> Result<Self, Refusal> {
        Self::batched_matmul(rng, [dtype, DType::F32], shape, [1, 1], [1, 1])
    }

    /// `matrices` of weights along the outer two axes, each of which serves `repeats` batches along them.
    /// The types are those of the weights and of the activations.
    pub fn batched_matmul(
        rng: &mut Rng,
        [dtype, activation_type]: [DType; 2],
        [rows, k, n]: [usize; 3],
        matrices: [usize; 2],
        repeats: [usize; 2],
    ) -> Result<Self, Refusal> {
        let batches = [k, rows, matrices[0] * repeats[0], matrices[1] * repeats[1]];
        let as_f16 = may_dequantize(dtype, batches[1..].iter().product(), false);
        let weights = weights(rng, dtype, &[k, n, matrices[0], matrices[1]], as_f16)?;
        let operand = if as_f16 { DType::F16 } else { dtype };
        Self::new(Op::MatMul, vec![weights, activations(rng, activation_type, operand, &batches)?], None)
    }

    /// An expert layer, whose last input is the ids. The shape is tokens, K and N.
    pub fn matmul_id(
        rng: &mut Rng,
        dtype: DType,
        [tokens, k, n]: [usize; 3],
        experts @ Experts { count, used, .. }: Experts,
    ) -> Result<Self, Refusal> {
        let as_f16 = may_dequantize(dtype, tokens, true);
        let operand = if as_f16 { DType::F16 } else { dtype };
        let inputs = vec![
            weights(rng, dtype, &[k, n, count], as_f16)?,
            activations(rng, DType::F32, operand, &Experts::activations(Some(experts), tokens, k))?,
            indices(rng, count, &[used, tokens])?,
        ];
        Self::new(Op::MatMulId, inputs, None)
    }

    /// Picks `rows` rows from each matrix of a table.
    pub fn get_rows(rng: &mut Rng, dtype: DType, table: [usize; 4], rows: usize) -> Result<Self, Refusal> {
        let inputs =
            vec![weights(rng, dtype, &table, false)?, indices(rng, table[1], &[rows, table[2], table[3]])?];
        Self::new(Op::GetRows, inputs, None)
    }
}
