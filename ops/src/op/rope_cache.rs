//! RoPE fused with the KV cache update: what a transformer block does between its QKV matmuls and attention.

use super::*;

/// Gives queries `[D, H, T]` and keys `[D, G, T]` an optional RMS norm and one [`Op::Rope`], and writes each
/// token's keys and values as a row of their cache, as [`Op::SetDistinctRows`] does.
///
/// The outputs are the queries, and then the two caches, which it updates.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct RopeCache {
    /// For queries and keys alike.
    pub rope: Rope,
    /// Whether the rotation has divisors.
    pub divisors: bool,
    /// The epsilon of a norm of each head, which F32 weights `[D]` then multiply.
    pub norm: Option<f32>,
}

/// The operands of a [`RopeCache`] by name, in the order in which it takes them.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<T> {
    /// F32.
    pub queries: T,
    /// F32.
    pub keys: T,
    /// F32 `[W, T]`.
    pub values: T,
    /// As [`Rope`] takes them.
    pub positions: T,
    /// Likewise.
    pub divisors: Option<T>,
    /// Of the queries and of the keys.
    pub norm_weights: Option<[T; 2]>,
    /// T row indices of I32 or I64, for the keys and for the values.
    pub row_indices: [T; 2],
    /// The float tables `[D * G, _]` and `[W, _]`, which are updated.
    pub caches: [T; 2],
}

impl RopeCache {
    /// Names descriptions, addresses or anything else that there is one of for each input.
    pub fn inputs<T: Copy>(&self, inputs: &[T]) -> Result<Inputs<T>, Refusal> {
        let has_norm = self.norm.is_some();
        let ([queries, keys, values, positions], [divisors, query_norm, key_norm, ..]) =
            with_optional(inputs, [self.divisors, has_norm, has_norm, true, true, true, true])?;
        let [.., key_rows, value_rows, key_cache, value_cache] = *inputs else {
            unreachable!("the inputs were counted")
        };
        let norm_weights = query_norm.zip(key_norm).map(Into::into);
        let (row_indices, caches) = ([key_rows, value_rows], [key_cache, value_cache]);
        Ok(Inputs { queries, keys, values, positions, divisors, norm_weights, row_indices, caches })
    }
}

impl Definition for RopeCache {
    fn properties(&self) -> Properties {
        let key_cache = 6 + usize::from(self.divisors) + 2 * usize::from(self.norm.is_some());
        Properties::new("rope_cache").state(key_cache, 1)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let Inputs { queries, keys, values, positions, divisors, norm_weights, row_indices, caches } =
            self.inputs(inputs)?;
        let [width, _, tokens, _] = queries.shape();
        for heads in [queries, keys] {
            heads.operand("the heads").typed(&[DType::F32])?.shaped([width, heads.shape()[1], tokens, 1])?;
            self.rope.output(&[heads, positions].into_iter().chain(divisors).collect::<Vec<_>>(), None)?;
        }
        for weights in norm_weights.iter().flatten() {
            weights.operand("the norm's weights").f32_vector(width)?;
        }
        let rule = values.operand("the values").typed(&[DType::F32])?.contiguous_rows()?;
        rule.shaped([values.width(), tokens, 1, 1])?;
        let key_rows = TensorDesc::contiguous(DType::F32, &[width * keys.shape()[1], tokens])?;
        for ((rows, indices), cache) in [key_rows, values].into_iter().zip(row_indices).zip(caches) {
            indices.operand("the row indices").contiguous()?;
            cache.operand("a cache").typed(DType::FLOATS)?.contiguous_rows()?.distinct()?;
            Op::SetRows.output(&[rows, indices, cache], None)?;
        }
        queries.compacted()
    }

    fn other_outputs(&self, inputs: &[TensorDesc], _: &TensorDesc) -> Result<Vec<TensorDesc>, Refusal> {
        Ok(self.inputs(inputs)?.caches.into())
    }

    fn cost(&self, signature: &Signature) -> Cost {
        let inputs = signature.inputs();
        let read: f64 = inputs[..inputs.len() - 2].iter().map(Cost::bytes).sum();
        // Each key and value goes to one row of its cache, as a 16-bit float.
        let cached = (Cost::bytes(&inputs[1]) + Cost::bytes(&inputs[2])) / 2.0;
        Cost::memory_bound(read + Cost::bytes(signature.output()) + cached)
    }

    fn tolerance(&self, output: usize) -> Option<f32> {
        // The errors of the norm and of the rotation add up. The values are only converted.
        (output < 2).then_some(if self.norm.is_some() { 2.0 * FEW_ROUNDINGS } else { FEW_ROUNDINGS })
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], _: TensorDesc) -> Reference<'a> {
        let Inputs { queries, keys, values, positions, divisors, norm_weights, row_indices, .. } =
            self.inputs(inputs).expect("the signature is valid");
        let head = move |side: usize, row: usize| {
            let heads = [queries, keys][side];
            let x = reduce::weighted_rms_norm(
                heads.row(row),
                self.norm.zip(norm_weights.map(|weights| weights[side])),
            );
            self.rope.rotate(x, positions, divisors, heads.desc.coordinates(row)[1])
        };
        Reference::whole(move |outputs| {
            (0..queries.desc.rows()).for_each(|row| outputs[0].set_row(row, &head(0, row)));
            let [_, key_heads, tokens, _] = keys.desc.shape();
            for token in 0..tokens {
                let key_row = (0..key_heads).flat_map(|index| head(1, token * key_heads + index)).collect();
                for ((cache, indices), row) in
                    outputs[1..].iter_mut().zip(row_indices).zip([key_row, values.row(token)])
                {
                    if let Some(index) = indices.index_below(cache.desc.rows(), [token, 0, 0]) {
                        cache.set_row(index, &row);
                    }
                }
            }
        })
    }
}
