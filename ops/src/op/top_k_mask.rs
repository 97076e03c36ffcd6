//! The mask of sparse attention, which hides every key that was not picked.

use super::*;
use crate::formats::encode_values;

/// Copies the picked values of an F16 or F32 mask `[keys, ...]`, and makes all others negative infinity.
///
/// The inputs are the mask, I32 picks `[count, a, b, c]`, and then those that the fields name, in their order. The mask
/// is broadcast to the result, `[keys, a, b, c]`. A number that names no key, score or block picks nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct TopKMask {
    /// F32 `[candidates, a, b, c]`. A pick counts only if its score is above negative infinity.
    pub scores: bool,
    /// I32 `[block size, candidates]`. A pick then names a row of these keys, and otherwise one key.
    pub blocks: bool,
    /// I32 `[any number, a, b, c]`: keys that are kept besides.
    pub extra: bool,
}

impl TopKMask {
    /// Splits the inputs of a valid signature into the mask and the picks, and the scores, blocks and extra keys.
    #[doc(hidden)]
    pub fn inputs<T: Copy>(&self, inputs: &[T]) -> ([T; 2], [Option<T>; 3]) {
        with_optional(inputs, [self.scores, self.blocks, self.extra]).expect("the signature is valid")
    }

    /// Picks below this number are valid.
    #[doc(hidden)]
    pub fn candidates(&self, inputs: &[TensorDesc]) -> usize {
        let ([mask, _], [scores, blocks, _]) = self.inputs(inputs);
        blocks.map_or(scores.unwrap_or(mask).width(), |blocks| blocks.shape()[1])
    }
}

// | `top_k_mask` | mask, picks, [scores], [blocks], [extra keys] | `scores`, `blocks`, `extra` |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("top_k_mask", |p| {
    Ok(Op::TopKMask(TopKMask {
        scores: p.flag("scores")?,
        blocks: p.flag("blocks")?,
        extra: p.flag("extra")?,
    }))
})];

impl Definition for TopKMask {
    fn properties(&self) -> Properties {
        Properties::new("top_k_mask")
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let ([mask, picks], [scores, blocks, extra]) =
            with_optional(inputs, [self.scores, self.blocks, self.extra])?;
        let ([_, a, b, c], candidates) = (picks.shape(), self.candidates(inputs));
        let rule = mask.operand("the mask").typed(&[DType::F16, DType::F32])?.contiguous_rows()?;
        rule.tiling([mask.width(), a, b, c])?;
        picks.operand("the picks").typed(&[DType::I32])?.contiguous_rows()?;
        if let Some(scores) = scores {
            scores
                .operand("the scores")
                .typed(&[DType::F32])?
                .contiguous_rows()?
                .shaped([candidates, a, b, c])?;
        }
        if let Some(blocks) = blocks {
            let rule = blocks.operand("the blocks").typed(&[DType::I32])?.contiguous_rows()?;
            rule.shaped([blocks.width(), candidates, 1, 1])?;
        }
        if let Some(extra) = extra {
            let rule = extra.operand("the extra keys").typed(&[DType::I32])?.contiguous_rows()?;
            rule.shaped([extra.width(), a, b, c])?;
        }
        TensorDesc::contiguous(mask.dtype(), &[mask.width(), a, b, c])
    }

    fn cost(&self, signature: &Signature) -> Cost {
        // Only the picked values of the other inputs are read.
        Cost::memory_bound(Cost::bytes(signature.output()) + Cost::bytes(&signature.inputs()[1]))
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let ([mask, picks], [scores, blocks, extra]) = self.inputs(inputs);
        let candidates = self.candidates(&inputs.iter().map(|input| *input.desc).collect::<Vec<_>>());
        let (width, size) = (output.width(), output.dtype().block_bytes());
        let numbers = |list: Tensor<'_>, row: usize, below: usize| -> Vec<usize> {
            let all = row * list.desc.width()..(row + 1) * list.desc.width();
            all.filter_map(|at| matmul::index_below(below, list.desc, list.bytes, at)).collect()
        };
        Reference::row_bytes(move |row| {
            let mut keys = numbers(picks, row, candidates);
            if let Some(scores) = scores.map(|scores| scores.row(row)) {
                keys.retain(|&pick| scores[pick] > f32::NEG_INFINITY);
            }
            if let Some(blocks) = blocks {
                keys = keys.into_iter().flat_map(|pick| numbers(blocks, pick, width)).collect();
            }
            keys.extend(extra.into_iter().flat_map(|extra| numbers(extra, row, width)));
            let mask = mask.row_bytes(mask.desc.broadcast_row(output.coordinates(row)));
            let mut result = encode_values(output.dtype(), &vec![f32::NEG_INFINITY; width]);
            for key in keys.into_iter().filter(|&key| key < width) {
                result[key * size..][..size].copy_from_slice(&mask[key * size..][..size]);
            }
            result
        })
    }
}
