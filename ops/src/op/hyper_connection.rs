//! Hyper-connections, which keep several residual streams: their sum before a layer, and their update after it.

use super::*;

/// The streams of [`Op::HcComb`].
pub const COMB_STREAMS: usize = 4;
/// Its logits follow a `pre` and a `post` logit for each stream.
pub const FIRST_COMB_LOGIT: usize = 2 * COMB_STREAMS;
/// Its scale follows those of `pre` and `post`.
pub const COMB_SCALE: usize = 2;

// | `hc_pre` | streams, weights or gates | `scale` = 1, `gated` |
// | `hc_comb` | logits, scales, biases | **`epsilon`**, **`iterations`** |
// | `hc_post` | x, streams, weights, [mixing matrices] | |
pub(super) const CONSTRUCTORS: &[Constructor] = &[
    ("hc_pre", |p| Ok(Op::HcPre { scale: p.or("scale", 1.0)?, gated: p.flag("gated")? })),
    ("hc_comb", |p| {
        Ok(Op::HcComb { epsilon: p.required("epsilon")?, iterations: p.required("iterations")? })
    }),
    ("hc_post", |_| Ok(Op::HcPost)),
];

/// Returns the width, the streams and the tokens.
fn check_streams(streams: &TensorDesc) -> Result<[usize; 3], Refusal> {
    let [width, count, tokens, _] = streams.shape();
    let rule = streams.operand("the streams").typed(&[DType::F32])?.contiguous_rows()?;
    rule.shaped([width, count.max(1), tokens, 1]).map(|_| [width, count, tokens])
}

pub(super) struct Pre {
    pub scale: f32,
    pub gated: bool,
}

impl Definition for Pre {
    fn properties(&self) -> Properties {
        Properties::new("hc_pre").tolerance(F32_ACCUMULATION)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [streams, weights] = exactly(inputs)?;
        let [width, count, tokens] = check_streams(&streams)?;
        if self.gated {
            weights.operand("the gates").typed(&[DType::F32])?.contiguous_rows()?.shaped(streams.shape())?;
        } else {
            weights.operand("the weights").typed(&[DType::F32])?.shaped([count, tokens, 1, 1])?;
        }
        TensorDesc::contiguous(DType::F32, &[width, tokens])
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let count = inputs[0].desc.shape()[1];
        Reference::rows(output, 16 * count, move |token| {
            let mut sums = vec![0.0; output.width()];
            for (stream, row) in (token * count..).take(count).enumerate() {
                let weights = inputs[1].row(if self.gated { row } else { token });
                for (column, (sum, value)) in sums.iter_mut().zip(inputs[0].row(row)).enumerate() {
                    let weight = match self.gated {
                        true => 1.0 / (1.0 + f64::from(-weights[column]).exp()),
                        false => weights[stream].into(),
                    };
                    *sum += weight * f64::from(value);
                }
            }
            sums.into_iter().map(|sum| (f64::from(self.scale) * sum) as f32).collect()
        })
    }
}

pub(super) struct Comb {
    pub epsilon: f32,
    pub iterations: u16,
}

impl Definition for Comb {
    fn properties(&self) -> Properties {
        Properties::new("hc_comb").tolerance(F32_ACCUMULATION)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [logits, scales, biases] = exactly(inputs)?;
        let (width, tokens) = (FIRST_COMB_LOGIT + COMB_STREAMS * COMB_STREAMS, logits.shape()[1]);
        Refusal::check_parameter(self.iterations > 0, "the iterations", "at least one", 0)?;
        logits
            .operand("the logits")
            .typed(&[DType::F32])?
            .contiguous_rows()?
            .shaped([width, tokens, 1, 1])?;
        scales.operand("the scales").f32_vector(scales.values().max(COMB_SCALE + 1))?;
        biases.operand("the biases").f32_vector(width)?;
        TensorDesc::contiguous(DType::F32, &[COMB_STREAMS, COMB_STREAMS, tokens])
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        const N: usize = COMB_STREAMS;
        let (scale, epsilon) = (f64::from(inputs[1].at::<f32>(COMB_SCALE)), f64::from(self.epsilon));
        Reference::rows(output, 16 * usize::from(self.iterations), move |row| {
            let logits = inputs[0].row(row / N).into_iter().enumerate().skip(FIRST_COMB_LOGIT);
            let mut matrix: Vec<f64> = logits
                .map(|(at, logit)| f64::from(logit) * scale + f64::from(inputs[2].at::<f32>(at)))
                .collect();
            for row in matrix.chunks_mut(N) {
                let largest = row.iter().copied().fold(f64::MIN, f64::max);
                let sum: f64 = row.iter().map(|logit| (logit - largest).exp()).sum();
                row.iter_mut().for_each(|value| *value = (*value - largest).exp() / sum + epsilon);
            }
            // The softmax stands for the first pass over the rows.
            for pass in 1..2 * usize::from(self.iterations) {
                let line = |at: usize| if pass % 2 == 0 { at / N } else { at % N };
                let mut sums = [epsilon; N];
                matrix.iter().enumerate().for_each(|(at, value)| sums[line(at)] += value);
                matrix.iter_mut().enumerate().for_each(|(at, value)| *value /= sums[line(at)]);
            }
            matrix[row % N * N..][..N].iter().map(|&value| value as f32).collect()
        })
    }
}

pub(super) struct Post;

impl Definition for Post {
    fn properties(&self) -> Properties {
        Properties::new("hc_post").tolerance(F32_ACCUMULATION)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let ([x, streams, weights], [mixing]) = with_optional(inputs, [inputs.len() > 3])?;
        let [width, count, tokens] = check_streams(&streams)?;
        x.operand("the layer's output")
            .typed(&[DType::F32])?
            .contiguous_rows()?
            .shaped([width, tokens, 1, 1])?;
        weights.operand("the weights").typed(&[DType::F32])?.shaped([count, tokens, 1, 1])?;
        if let Some(mixing) = mixing {
            mixing.operand("the mixing matrices").typed(&[DType::F32])?.shaped([count, count, tokens, 1])?;
        }
        streams.compacted()
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let count = output.shape()[1];
        Reference::rows(output, 16 * count, move |row| {
            let (stream, token) = (row % count, row / count);
            let mut terms = vec![(inputs[2].row(token)[stream], inputs[0].row(token))];
            match inputs.get(3) {
                Some(mixing) => {
                    let sources = (token * count..).take(count);
                    terms.extend(sources.map(|source| (mixing.row(source)[stream], inputs[1].row(source))));
                }
                None => terms.push((1.0, inputs[1].row(row))),
            }
            let sum =
                |at: usize| terms.iter().map(|(weight, row)| f64::from(*weight) * f64::from(row[at])).sum();
            (0..output.width()).map(sum).map(|sum: f64| sum as f32).collect()
        })
    }
}
