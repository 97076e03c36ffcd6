//! The short causal convolution along the tokens that comes before a recurrence.

use super::*;

/// Convolves each channel of `[W − 1 + T, C, N]`, which has any strides, with its weights `[W, C]`, giving `[C, T, N]`.
/// The first `W − 1` tokens of the input are its history, from earlier calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct SsmConv {
    /// Whether a bias `[C]` is added. Only the fusion passes set this and the following fields.
    #[doc(hidden)]
    pub bias: bool,
    /// Whether SiLU follows.
    #[doc(hidden)]
    pub silu: bool,
    /// Whether the input is `[T, C, N]`, and its history is the contiguous states `[W − 1, C]` of an input of their own.
    #[doc(hidden)]
    pub has_history: bool,
    /// With a history: the op takes the I32 row of each sequence's state, and writes so many new states there.
    #[doc(hidden)]
    pub cache: Option<(StateCache, u32)>,
}

/// The operands of an [`SsmConv`] by name, in the order in which it takes them.
#[derive(Clone, Copy, Debug)]
pub struct ConvInputs<T> {
    /// With the tokens along its first axis.
    pub x: T,
    /// Contiguous.
    pub weights: T,
    /// Likewise.
    pub bias: Option<T>,
    /// The table of histories.
    pub states: Option<T>,
    /// The row of that table for each sequence.
    pub rows: Option<T>,
}

impl SsmConv {
    /// Names descriptions, addresses or anything else that there is one of for each input.
    #[doc(hidden)]
    pub fn inputs<T: Copy>(&self, inputs: &[T]) -> Result<ConvInputs<T>, Refusal> {
        let ([x, weights], [bias, states, rows]) =
            with_optional(inputs, [self.bias, self.has_history, self.cache.is_some()])?;
        Ok(ConvInputs { x, weights, bias, states, rows })
    }

    /// The histories, if they are an input of their own.
    #[doc(hidden)]
    pub fn states(&self, inputs: &[TensorDesc]) -> Result<Option<States>, Refusal> {
        let ConvInputs { x, weights, states, rows, .. } = self.inputs(inputs)?;
        let Some(table) = states else { return Ok(None) };
        let width = weights.values().saturating_sub(x.shape()[1]);
        let (cache, slots) = self.cache.unzip();
        let states = States::new(&table, rows.as_ref(), width, cache)?;
        Refusal::check_layout(states.sequences == x.shape()[2], "the history", "one state a sequence")?;
        let slots = slots.unwrap_or(0) as usize;
        Refusal::check_limit("the number of snapshots", slots, x.width())?;
        states.writing(slots).map(Some)
    }
}

impl Definition for SsmConv {
    fn properties(&self) -> Properties {
        let properties = Properties::new("ssm_conv").tolerance(FEW_ROUNDINGS);
        if self.cache.is_some() { properties.state(2 + usize::from(self.bias), 1) } else { properties }
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let ConvInputs { x, weights, bias, .. } = self.inputs(inputs)?;
        let ([length, channels, sequences, _], taps) = (x.shape(), weights.width());
        x.operand("the input").typed(&[DType::F32])?.shaped([length, channels, sequences, 1])?;
        weights
            .operand("the weights")
            .typed(&[DType::F32])?
            .wide()?
            .shaped([taps, channels, 1, 1])?
            .contiguous()?;
        if let Some(bias) = bias {
            bias.operand("the bias").f32_vector(channels)?;
        }
        Refusal::check_layout(self.has_history || self.cache.is_none(), "a cache", "that of a history")?;
        let history = if self.states(inputs)?.is_some() { 0 } else { taps - 1 };
        Refusal::check_limit("the length of the history", history, length)?;
        TensorDesc::contiguous(DType::F32, &[channels, length - history, sequences])
    }

    fn other_outputs(&self, inputs: &[TensorDesc], _: &TensorDesc) -> Result<Vec<TensorDesc>, Refusal> {
        Ok(self.cache.and(self.inputs(inputs)?.states).into_iter().collect())
    }

    fn cost(&self, signature: &Signature) -> Cost {
        let inputs = signature.inputs();
        let states = self.states(inputs).ok().flatten().map_or(0.0, |states| states.bytes_moved());
        Cost::memory_bound(
            Cost::bytes(&inputs[0]) + Cost::bytes(&inputs[1]) + Cost::bytes(signature.output()) + states,
        )
    }

    fn tolerance(&self, output: usize) -> Option<f32> {
        // The history is only copied.
        (output == 0).then_some(FEW_ROUNDINGS)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let descs: Vec<_> = inputs.iter().map(|input| *input.desc).collect();
        let (states, ConvInputs { x, weights, bias, states: table, rows }) = self
            .states(&descs)
            .and_then(|states| Ok((states, self.inputs(inputs)?)))
            .expect("the signature is valid");
        let ([channels, tokens, sequences, _], history) = (output.shape(), weights.desc.width() - 1);
        Reference::whole(move |outputs| {
            for sequence in 0..sequences {
                let old = states.zip(table).map(|(states, table)| states.read(table, rows, sequence));
                let signal = |channel: usize| -> Vec<f64> {
                    let old = old.iter().flat_map(|old| &old[channel * history..][..history]).copied();
                    old.chain(x.row(sequence * channels + channel).into_iter().map(f64::from)).collect()
                };
                let signals: Vec<_> = (0..channels).map(signal).collect();
                for token in 0..tokens {
                    let row = signals.iter().enumerate().map(|(channel, signal)| {
                        let taps = weights.row(channel).into_iter().zip(&signal[token..]);
                        let bias = bias.map_or(0.0, |bias| bias.at::<f32>(channel).into());
                        let sum = bias + taps.map(|(weight, x)| f64::from(weight) * x).sum::<f64>();
                        (if self.silu { sum / (1.0 + (-sum).exp()) } else { sum }) as f32
                    });
                    outputs[0].set_row(sequence * tokens + token, &row.collect::<Vec<_>>());
                }
                let Some(states) = states else { continue };
                for slot in 0..states.slots {
                    let windows = signals.iter().flat_map(|signal| &signal[tokens - slot..][..history]);
                    states.write(outputs[1].bytes, sequence, slot, &windows.copied().collect::<Vec<_>>());
                }
            }
        })
    }
}
