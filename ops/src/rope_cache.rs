//! What a transformer block does between its Q, K and V products and its attention.

use crate::{DType, Op, Refusal, Rope, TensorDesc};

/// Gives queries `[D, H, T]` and keys `[D, G, T]` an optional RMS norm and one [`Op::Rope`], and writes each
/// token's keys and values as a row of their cache, as [`Op::SetDistinctRows`] does. The output is the queries.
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
    /// T of I32 or I64, for the keys and for the values.
    pub row_numbers: [T; 2],
    /// The float tables `[D * G, _]` and `[W, _]`, which are written.
    pub caches: [T; 2],
}

impl RopeCache {
    /// Names descriptions, addresses or anything else that there is one of for each input.
    pub fn inputs<T: Copy>(&self, inputs: &[T]) -> Result<Inputs<T>, Refusal> {
        let mut rest = inputs.iter().copied();
        let mut take = || rest.next();
        let mut named = || {
            let inputs = Inputs {
                queries: take()?,
                keys: take()?,
                values: take()?,
                positions: take()?,
                divisors: if self.divisors { Some(take()?) } else { None },
                norm_weights: if self.norm.is_some() { Some([take()?, take()?]) } else { None },
                row_numbers: [take()?, take()?],
                caches: [take()?, take()?],
            };
            take().is_none().then_some(inputs)
        };
        named().ok_or(Refusal::InputCount { expected: "as many as it has parts", found: inputs.len() })
    }

    pub(crate) fn output(&self, inputs: &[TensorDesc]) -> Result<TensorDesc, Refusal> {
        let Inputs { queries, keys, values, positions, divisors, norm_weights, row_numbers, caches } =
            self.inputs(inputs)?;
        let [width, _, tokens, _] = queries.shape();
        for heads in [queries, keys] {
            heads.operand("the heads").typed(&[DType::F32])?.shaped([width, heads.shape()[1], tokens, 1])?;
            self.rope.output(&[heads, positions].into_iter().chain(divisors).collect::<Vec<_>>())?;
        }
        for weights in norm_weights.iter().flatten() {
            weights.operand("the norm's weights").typed(&[DType::F32])?.counting(width)?.contiguous()?;
        }
        let rule = values.operand("the values").typed(&[DType::F32])?.contiguous_rows()?;
        rule.shaped([values.width(), tokens, 1, 1])?;
        let key_rows = TensorDesc::contiguous(DType::F32, &[width * keys.shape()[1], tokens])?;
        for ((rows, numbers), cache) in [key_rows, values].into_iter().zip(row_numbers).zip(caches) {
            numbers.operand("the row numbers").contiguous()?;
            cache.operand("a cache").typed(DType::FLOATS)?.contiguous_rows()?.distinct()?;
            Op::SetRows.output(&[rows, numbers, cache], None)?;
        }
        queries.compacted()
    }
}
