//! The lightning indexer of DeepSeek sparse attention, which scores each key for each token.

use super::*;

const KEY_TYPES: &[DType] = {
    use DType::*;
    &[F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL]
};

// | `lightning_indexer` | queries, keys, head weights, mask | |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("lightning_indexer", |_| Ok(Op::LightningIndexer))];

pub(super) struct LightningIndexer;

impl Definition for LightningIndexer {
    fn properties(&self) -> Properties {
        Properties::new("lightning_indexer").tolerance(F32_ACCUMULATION)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [queries, keys, weights, mask] = exactly(inputs)?;
        let ([width, heads, tokens, sequences], key_count) = (queries.shape(), keys.shape()[2]);
        queries.operand("the queries").typed(&[DType::F32])?.contiguous_rows()?.wide()?;
        let rule = keys.operand("the keys").typed(KEY_TYPES)?.contiguous_rows()?;
        rule.shaped([width, 1, key_count, sequences])?;
        let rule = weights.operand("the head weights").typed(&[DType::F32])?.contiguous_rows()?.wide()?;
        rule.shaped([heads, tokens, 1, sequences])?;
        let rule = mask.operand("the mask").typed(&[DType::F16])?.contiguous_rows()?;
        rule.shaped([key_count, tokens, 1, mask.shape()[3]])?.tiling([key_count, tokens, 1, sequences])?;
        TensorDesc::contiguous(DType::F32, &[key_count, tokens, 1, sequences])
    }

    fn cost(&self, signature: &Signature) -> Cost {
        let [width, heads, ..] = signature.inputs()[0].shape();
        Cost::matmul(signature, signature.output().values(), width * heads)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let [queries, keys, weights, mask] = exactly(inputs).expect("the signature is valid");
        let [width, heads, ..] = queries.desc.shape();
        Reference::rows(output, width * heads, move |row| {
            let at @ [.., sequence] = output.coordinates(row);
            let queries: Vec<_> = (0..heads).map(|head| queries.row(row * heads + head)).collect();
            let weights = weights.row(row);
            let score = |(key, mask): (usize, f32)| {
                if mask == f32::NEG_INFINITY {
                    return mask;
                }
                let key = keys.row(sequence * output.width() + key);
                let terms = queries.iter().zip(&weights);
                let terms =
                    terms.map(|(query, &weight)| f64::from(weight) * matmul::dot(query, &key).max(0.0));
                (terms.sum::<f64>() + f64::from(mask)) as f32
            };
            mask.row(mask.desc.broadcast_row(at)).into_iter().enumerate().map(score).collect()
        })
    }
}
