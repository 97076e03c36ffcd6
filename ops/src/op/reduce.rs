//! Reductions along each row: norms, sums and softmax.

use super::attention::alibi_slope;
use super::*;

/// What [`Op::Reduce`] makes of each row. Rows are F32, or for a norm also F16 or BF16.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Reduction {
    /// `x / sqrt(mean(x^2) + epsilon)`.
    RmsNorm {
        /// Is added to the mean square.
        epsilon: f32,
    },
    /// The same, after the row's mean is subtracted from each value.
    LayerNorm {
        /// Is added to the variance.
        epsilon: f32,
    },
    /// One value, the sum.
    Sum,
    /// `softmax(x * scale + slope * mask)`. A row that is wholly masked gives zeros.
    SoftMax(SoftMax),
    /// `x / max(sqrt(sum(x^2)), epsilon)`.
    L2Norm {
        /// The least divisor.
        epsilon: f32,
    },
    /// One value, the mean.
    Mean,
    /// At each column, the sum up to and including it.
    CumSum,
    /// One value, the sum of all rows. The input's axes may be in any order, but it may have no gaps.
    Total,
}

/// The options of a softmax over `[keys, queries, heads, batches]`. The inputs that they add follow `x`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct SoftMax {
    /// Multiplies each value.
    pub scale: f32,
    /// Above zero, it gives each head an ALiBi slope. Otherwise the slopes are 1.
    pub max_bias: f32,
    /// Whether there is an F32 or F16 mask. It may have more rows than `x`, and is broadcast over heads and batches.
    pub mask: bool,
    /// Whether each head has one more F32 logit, which joins the denominator and has no output.
    pub sinks: bool,
}

impl SoftMax {
    /// What multiplies the mask for `head`, of `heads`.
    #[doc(hidden)]
    pub fn slope(self, head: usize, heads: usize) -> f32 {
        if self.max_bias <= 0.0 { 1.0 } else { alibi_slope(self.max_bias, head, heads) }
    }

    fn reference_row(self, inputs: &[Tensor<'_>], row: usize) -> Vec<f32> {
        let ([x], [mask, sinks]) =
            with_optional(inputs, [self.mask, self.sinks]).expect("the signature is valid");
        let ([width, _, heads, _], coordinates @ [_, head, _]) = (x.desc.shape(), x.desc.coordinates(row));
        let mask = mask.map_or(vec![0.0; width], |mask| mask.row(mask.desc.broadcast_row(coordinates)));
        let (scale, slope) = (f64::from(self.scale), f64::from(self.slope(head, heads)));
        let logits =
            x.row(row).into_iter().zip(mask).map(|(x, bias)| f64::from(x) * scale + slope * f64::from(bias));
        softmax(logits.chain(sinks.map(|sinks| sinks.at::<f32>(head).into())).collect())[..width].to_vec()
    }
}

impl Reduction {
    /// Whether it is one of the norms.
    #[doc(hidden)]
    pub fn is_norm(self) -> bool {
        matches!(self, Self::RmsNorm { .. } | Self::LayerNorm { .. } | Self::L2Norm { .. })
    }

    /// The rows that it reduces of a valid input `x`.
    #[doc(hidden)]
    pub fn rows(self, x: &TensorDesc) -> TensorDesc {
        if self != Self::Total {
            return *x;
        }
        TensorDesc::contiguous(x.dtype(), &[x.values()]).expect("it is no larger than the input")
    }

    /// The positions of the mask and of the sinks among the inputs.
    #[doc(hidden)]
    pub fn optional_inputs(self) -> [Option<usize>; 2] {
        let Self::SoftMax(SoftMax { mask, sinks, .. }) = self else { return [None; 2] };
        [mask.then_some(1), sinks.then_some(1 + usize::from(mask))]
    }
}

/// Logits that are all minus infinity give zeros.
pub(super) fn softmax(logits: Vec<f64>) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    if largest == f64::NEG_INFINITY {
        return vec![0.0; logits.len()];
    }
    let total: f64 = logits.iter().map(|logit| (logit - largest).exp()).sum();
    logits.iter().map(|logit| ((logit - largest).exp() / total) as f32).collect()
}

pub(super) fn sum(x: &[f32]) -> f64 {
    x.iter().map(|&x| f64::from(x)).sum()
}

pub(super) fn mean(x: &[f32]) -> f64 {
    sum(x) / x.len() as f64
}

/// The root of `epsilon` plus the mean square of `x` about `centre`.
pub(super) fn deviation(x: &[f32], centre: f64, epsilon: f32) -> f64 {
    (x.iter().map(|&x| (f64::from(x) - centre).powi(2)).sum::<f64>() / x.len() as f64 + f64::from(epsilon))
        .sqrt()
}

/// Centres `x`, and divides it by the deviation of `group`.
pub(super) fn normalize(x: &[f32], group: &[f32], centre: f64, epsilon: f32) -> Vec<f32> {
    let deviation = deviation(group, centre, epsilon);
    x.iter().map(|&x| ((f64::from(x) - centre) / deviation) as f32).collect()
}

/// `x` after the optional RMS norm of a fused op, which is an epsilon and a row of weights.
pub(super) fn weighted_rms_norm(x: Vec<f32>, norm: Option<(f32, Tensor<'_>)>) -> Vec<f32> {
    let Some((epsilon, weights)) = norm else { return x };
    normalize(&x, &x, 0.0, epsilon)
        .iter()
        .enumerate()
        .map(|(index, x)| x * weights.at::<f32>(index))
        .collect()
}

// | `rms_norm`, `layer_norm`, `l2_norm` | x | **`epsilon`** |
// | `sum_rows`, `mean`, `cumsum`, and `sum` of all rows | x | |
// | `softmax` | x, [mask], [sinks] | `scale` = 1, `max_bias`, `mask`, `sinks` |
pub(super) const CONSTRUCTORS: &[Constructor] = &[
    ("rms_norm", |p| Ok(Op::Reduce(Reduction::RmsNorm { epsilon: p.required("epsilon")? }))),
    ("layer_norm", |p| Ok(Op::Reduce(Reduction::LayerNorm { epsilon: p.required("epsilon")? }))),
    ("l2_norm", |p| Ok(Op::Reduce(Reduction::L2Norm { epsilon: p.required("epsilon")? }))),
    ("sum_rows", |_| Ok(Op::Reduce(Reduction::Sum))),
    ("mean", |_| Ok(Op::Reduce(Reduction::Mean))),
    ("cumsum", |_| Ok(Op::Reduce(Reduction::CumSum))),
    ("sum", |_| Ok(Op::Reduce(Reduction::Total))),
    ("softmax", |p| {
        Ok(Op::Reduce(Reduction::SoftMax(SoftMax {
            scale: p.or("scale", 1.0)?,
            max_bias: p.or("max_bias", 0.0)?,
            mask: p.flag("mask")?,
            sinks: p.flag("sinks")?,
        })))
    }),
];

/// The rounding error of a logit is multiplied by its magnitude.
pub(super) const SOFTMAX_TOLERANCE: f32 = 1e-5;

impl Definition for Reduction {
    fn properties(&self) -> Properties {
        let name = match self {
            Self::RmsNorm { .. } => "rms_norm",
            Self::LayerNorm { .. } => "layer_norm",
            Self::L2Norm { .. } => "l2_norm",
            Self::Sum => "sum_rows",
            Self::Mean => "mean",
            Self::CumSum => "cumsum",
            Self::Total => "sum",
            Self::SoftMax(_) => "softmax",
        };
        let tolerance = if let Self::SoftMax(_) = self { SOFTMAX_TOLERANCE } else { FEW_ROUNDINGS };
        Properties::new(name)
            .layout(Layout::ContiguousRows)
            .in_place(0..self.optional_inputs()[1].unwrap_or(2))
            .tolerance(tolerance)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let ([x], [mask, sinks]) =
            with_optional(inputs, self.optional_inputs().map(|index| index.is_some()))?;
        let rule =
            x.operand("the input").typed(if self.is_norm() { DType::FLOATS } else { &[DType::F32] })?;
        if *self == Self::Total {
            rule.distinct()?;
            Refusal::check_layout(x.span() == x.values() * size_of::<f32>(), "the input", "free of gaps")?;
            return TensorDesc::contiguous(DType::F32, &[1]);
        }
        rule.contiguous_rows()?;
        let [width, rows, heads, batches] = x.shape();
        if let Some(mask) = mask {
            let [_, mask_rows, mask_heads, mask_batches] = mask.shape();
            mask.operand("the mask")
                .typed(&[DType::F32, DType::F16])?
                .contiguous_rows()?
                .shaped([width, mask_rows.max(rows), mask_heads, mask_batches])?
                .tiling([width, mask_rows, heads, batches])?;
        }
        if let Some(sinks) = sinks {
            sinks.operand("the sinks").f32_vector(heads)?;
        }
        let width = if matches!(self, Self::Sum | Self::Mean) { 1 } else { width };
        TensorDesc::contiguous(x.dtype(), &[width, rows, heads, batches])
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        Reference::rows(output, Reference::MEMORY_BOUND, move |row| {
            let x = Tensor { desc: &self.rows(inputs[0].desc), ..inputs[0] }.row(row);
            match *self {
                Self::RmsNorm { epsilon } => normalize(&x, &x, 0.0, epsilon),
                Self::LayerNorm { epsilon } => normalize(&x, &x, mean(&x), epsilon),
                Self::L2Norm { epsilon } => {
                    let length = (deviation(&x, 0.0, 0.0) * (x.len() as f64).sqrt()).max(epsilon.into());
                    x.iter().map(|&x| (f64::from(x) / length) as f32).collect()
                }
                Self::Sum | Self::Total => vec![sum(&x) as f32],
                Self::Mean => vec![mean(&x) as f32],
                Self::CumSum => {
                    let add = |sum: &mut f64, x| {
                        *sum += f64::from(x);
                        Some(*sum as f32)
                    };
                    x.into_iter().scan(0.0, add).collect()
                }
                Self::SoftMax(options) => options.reference_row(inputs, row),
            }
        })
    }
}
