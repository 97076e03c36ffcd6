//! MoE top-k: selects each token's experts and computes their weights.

use super::*;

/// Turns contiguous F32 logits `[E, T]` into expert weights, and selects the largest U of each token in the order
/// of a descending [`Op::ArgSort`]. The outputs are those weights and their I32 ids, both `[U, T]`. U is the
/// width of the stated output, or else E.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct MoeTopK {
    /// Whether a weight is the sigmoid of its logit. Otherwise the weights are the softmax.
    pub sigmoid: bool,
    /// With this, the selected weights are divided by their sum, which is first clamped to these bounds.
    pub normalize: Option<[f32; 2]>,
    /// Whether a second input `[E]` is added to the weights for the selection alone.
    #[serde(default)]
    pub bias: bool,
}

impl Definition for MoeTopK {
    fn properties(&self) -> Properties {
        Properties::new("routing").tolerance(reduce::SOFTMAX_TOLERANCE)
    }

    fn output(&self, inputs: &[TensorDesc], stated: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let ([logits], [bias]) = with_optional(inputs, [self.bias])?;
        if let Some(bias) = bias {
            bias.operand("the bias").f32_vector(logits.width())?;
        }
        logits.operand("the logits").typed(&[DType::F32])?.contiguous()?;
        let used = stated.map_or(logits.width(), |[used, ..]| used);
        Refusal::check_limit("the number of experts used", used, logits.width())?;
        TensorDesc::contiguous(DType::F32, &[used, logits.rows()])
    }

    fn other_outputs(&self, _: &[TensorDesc], weights: &TensorDesc) -> Result<Vec<TensorDesc>, Refusal> {
        Ok(vec![TensorDesc::contiguous(DType::I32, &weights.shape())?])
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        Reference::whole(move |outputs| {
            for token in 0..output.rows() {
                let logits = inputs[0].row(token).into_iter().map(f64::from);
                let all: Vec<f32> = if self.sigmoid {
                    logits.map(|logit| map::sigmoid(logit) as f32).collect()
                } else {
                    reduce::softmax(logits.collect())
                };
                let bias = |expert| inputs.get(1).map_or(-0.0, |bias| bias.at::<f32>(expert));
                let scores: Vec<f32> = all.iter().enumerate().map(|(expert, it)| it + bias(expert)).collect();
                let ids = &argsort::order(&scores, true)[..output.width()];
                let mut weights: Vec<f32> = ids.iter().map(|&id| all[id]).collect();
                if let Some([low, high]) = self.normalize {
                    let divisor = (reduce::sum(&weights) as f32).min(high).max(low);
                    weights.iter_mut().for_each(|weight| *weight /= divisor);
                }
                outputs[0].set_row(token, &weights);
                outputs[1].scatter(token, &argsort::i32_bytes(ids));
            }
        })
    }
}
