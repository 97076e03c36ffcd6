//! Linear recurrences over a matrix for each head: gated delta net, Mamba's scan, gated linear attention and RWKV.

use super::*;

/// The error of a state that has passed through many tokens, each with its own roundings.
const RECURRENT_ROUNDINGS: f32 = 1e-4;

/// How a token changes a head's state `S`, which has a row for each key channel and a column for each value channel.
///
/// Each rule lists the inputs that follow q, k and v. `decay` scales the rows of `S`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum UpdateRule {
    /// `S ← exp(g)·S`, then `S ← S + β·k(v − Sᵀk)ᵀ`, and the output is `Sᵀq / √K`.
    ///
    /// The inputs are g `[1 or K, H, T, N]`, β `[1, H, T, N]` and the states. Head `h` reads key head `h % G`.
    GatedDelta,
    /// With `Δ = softplus(dt)`, `S ← exp(ΔA)·S + Δ·kvᵀ`, and the output is `Sᵀq`. Mamba calls q, k and v C, B and x.
    ///
    /// The inputs are dt `[H, T, N]`, A `[1 or K, H]`, the states, and the I32 row of the states that each sequence
    /// starts from. Head `h` reads key head `h / (H / G)`.
    Mamba,
    /// `S ← decay·S + kvᵀ`, and the output is `scale·Sᵀq`.
    ///
    /// The inputs are the decay `[K, H, T, N]` and the states, which are stored with the value channel innermost.
    GatedLinear {
        /// Multiplies the output.
        scale: f32,
    },
    /// The output is `(S + bonus·kvᵀ)ᵀq`, and then `S ← decay·S + kvᵀ`.
    ///
    /// The inputs are the decay `[K, H, T, N]`, the bonus `[K, H]` and the states, which are stored with the value
    /// channel innermost.
    Rwkv6,
    /// `S ← decay·S + kvᵀ + b(Sᵀa)ᵀ`, and the output is `Sᵀq`.
    ///
    /// The inputs are the decay, a and b, each `[K, H, T, N]`, and the states.
    Rwkv7,
}

/// An RMS norm of each query and key, and a factor after it.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct KeyNorm {
    /// Is added to the mean of the squares.
    pub epsilon: f32,
    /// Multiplies the normalized values.
    pub scale: f32,
}

/// A linear recurrence over queries and keys `[K, G, T, N]` and values `[V, H, T, N]`, all with contiguous rows.
///
/// Unless the rule says otherwise, a head's state is stored as `[K, V]`, and head `h` reads key head `h % G`. The
/// states are any contiguous tensor that holds `K·V·H` values for each sequence. The tokens of all sequences may
/// also lie along one axis, and the queries and keys of one sequence may serve several consecutive ones.
///
/// The first output has the shape of the values. The second is `[K·V·H, N, min(snapshots, T)]`, whose slot `s` holds
/// the states `s` tokens before the end.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Recurrence {
    /// What each token does.
    pub rule: UpdateRule,
    /// How many of the last states to give. Speculative decoding goes back to the earlier ones.
    pub snapshots: u32,
    /// Only the fusion passes set this and the following fields.
    #[doc(hidden)]
    pub norm: Option<KeyNorm>,
    /// Whether a bias `[H]` is added to the gate. For the delta rule, A `[H]` comes before it, and the op then takes
    /// `A·softplus(g + bias)` for g and `sigmoid(β)` for β.
    #[doc(hidden)]
    pub computes_gates: bool,
    /// With a cache, every rule takes the rows of its states as Mamba does.
    #[doc(hidden)]
    pub cache: Option<StateCache>,
}

/// The operands of a [`Recurrence`] by name, in the order in which it takes them.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<T> {
    /// q.
    pub queries: T,
    /// k.
    pub keys: T,
    /// v.
    pub values: T,
    /// g, dt or the decay.
    pub gate: T,
    /// The delta rule's β.
    pub beta: Option<T>,
    /// A, or RWKV-6's bonus.
    pub head_weights: Option<T>,
    /// Is added to the gate.
    pub gate_bias: Option<T>,
    /// RWKV-7's a and b.
    pub low_rank: Option<[T; 2]>,
    /// The table of old states.
    pub states: T,
    /// The row of that table for each sequence.
    pub rows: Option<T>,
}

/// The sizes of one use of a [`Recurrence`].
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// K.
    pub key_width: usize,
    /// V.
    pub value_width: usize,
    /// G.
    pub key_heads: usize,
    /// H.
    pub heads: usize,
    /// T.
    pub tokens: usize,
    /// Head `h` reads key head `h / head_group % G`.
    pub head_group: usize,
    /// Sequence `n` reads the queries and keys of sequence `n / sequence_group`.
    pub sequence_group: usize,
    /// Whether each key channel has its own decay.
    pub has_channel_decay: bool,
    /// The old states and the new.
    pub states: States,
}

/// Where an operand has its row for each head, token and sequence.
#[derive(Clone, Copy, Debug)]
pub struct TokenRows {
    /// Values in a row.
    pub width: usize,
    /// Bytes from one head, token and sequence to the next.
    pub strides: [usize; 3],
}

impl TokenRows {
    /// Bytes from the operand's start.
    pub fn offset(&self, head: usize, token: usize, sequence: usize) -> usize {
        head * self.strides[0] + token * self.strides[1] + sequence * self.strides[2]
    }
}

impl Sizes {
    /// The key head that `head` reads.
    pub fn key_head(&self, head: usize) -> usize {
        head / self.head_group % self.key_heads
    }

    /// The rows of an operand `[_, heads, T, N]` or `[_, heads, T·N]`.
    pub fn rows(&self, desc: &TensorDesc) -> TokenRows {
        let [_, head, token, sequence] = desc.strides();
        let sequence = if desc.shape()[3] == 1 { self.tokens * token } else { sequence };
        TokenRows { width: desc.width(), strides: [head, token, sequence] }
    }

    fn check_rows(
        &self,
        desc: &TensorDesc,
        name: &'static str,
        [width, heads, sequences]: [usize; 3],
    ) -> Result<(), Refusal> {
        let rule = desc.operand(name).typed(&[DType::F32])?.contiguous_rows()?;
        let flat = rule.shaped([width, heads, self.tokens * sequences, 1]);
        flat.or_else(|_| rule.shaped([width, heads, self.tokens, sequences])).map(drop)
    }
}

impl Recurrence {
    /// A recurrence that gives the last `snapshots` states, which is at least 1.
    pub fn new(rule: UpdateRule, snapshots: u32) -> Self {
        Self { rule, snapshots, norm: None, computes_gates: false, cache: None }
    }

    /// Which of β, the heads' weights, the gate's bias, a, b, the states and their rows are there.
    fn optional_inputs(&self) -> [bool; 7] {
        let [is_delta, is_mamba, is_rwkv6, is_rwkv7] =
            [UpdateRule::GatedDelta, UpdateRule::Mamba, UpdateRule::Rwkv6, UpdateRule::Rwkv7]
                .map(|it| it == self.rule);
        let has_weights = is_mamba || is_rwkv6 || self.computes_gates;
        [
            is_delta,
            has_weights,
            self.computes_gates,
            is_rwkv7,
            is_rwkv7,
            true,
            is_mamba || self.cache.is_some(),
        ]
    }

    /// Names descriptions, addresses or anything else that there is one of for each input.
    #[doc(hidden)]
    pub fn inputs<T: Copy>(&self, inputs: &[T]) -> Result<Inputs<T>, Refusal> {
        let ([queries, keys, values, gate], [beta, head_weights, gate_bias, a, b, states, rows]) =
            with_optional(inputs, self.optional_inputs())?;
        let (states, low_rank) = (states.expect("the inputs were counted"), a.zip(b).map(Into::into));
        Ok(Inputs { queries, keys, values, gate, beta, head_weights, gate_bias, low_rank, states, rows })
    }

    /// Whether a head's state is stored as `[V, K]`.
    #[doc(hidden)]
    pub fn has_values_innermost(&self) -> bool {
        matches!(self.rule, UpdateRule::GatedLinear { .. } | UpdateRule::Rwkv6)
    }

    /// The factor of the first output.
    #[doc(hidden)]
    pub fn output_scale(&self, key_width: usize) -> f32 {
        match self.rule {
            UpdateRule::GatedDelta => (key_width as f32).sqrt().recip(),
            UpdateRule::GatedLinear { scale } => scale,
            _ => 1.0,
        }
    }

    /// The rows of the gate. Mamba's have no axis for their one value.
    #[doc(hidden)]
    pub fn gate_rows(&self, sizes: &Sizes, gate: &TensorDesc) -> TokenRows {
        let [head, token, sequence, _] = gate.strides();
        match self.rule {
            UpdateRule::Mamba => TokenRows { width: 1, strides: [head, token, sequence] },
            _ => sizes.rows(gate),
        }
    }

    /// Checks the inputs.
    #[doc(hidden)]
    pub fn sizes(&self, inputs: &[TensorDesc]) -> Result<Sizes, Refusal> {
        let named = self.inputs(inputs)?;
        let ([key_width, key_heads, ..], [value_width, heads, ..]) =
            (named.keys.shape(), named.values.shape());
        let (is_delta, is_mamba) = (self.rule == UpdateRule::GatedDelta, self.rule == UpdateRule::Mamba);
        Refusal::check_parameter(
            self.snapshots > 0,
            "the number of snapshots",
            "at least 1",
            self.snapshots,
        )?;
        let can_fuse = is_delta || self.norm.is_none() && (is_mamba || !self.computes_gates);
        Refusal::check_layout(can_fuse, "a fused norm or gate", "one that the rule has")?;
        Refusal::check_layout(
            key_heads > 0 && heads.is_multiple_of(key_heads),
            "the heads",
            "a multiple of the key heads",
        )?;

        let width = key_width.saturating_mul(value_width * heads);
        let states = States::new(&named.states, named.rows.as_ref(), width, self.cache)?;
        let (sequences, all_tokens) =
            (states.sequences, |desc: TensorDesc| desc.shape()[2] * desc.shape()[3]);
        let tokens = all_tokens(named.values).checked_div(sequences).unwrap_or(0);
        let key_sequences = all_tokens(named.keys).checked_div(tokens).unwrap_or(sequences).max(1);
        Refusal::check_layout(
            sequences.is_multiple_of(key_sequences),
            "the sequences",
            "a multiple of those of the keys",
        )?;
        let decay_width =
            if is_mamba { named.head_weights.unwrap_or(named.gate) } else { named.gate }.width();
        let sizes = Sizes {
            key_width,
            value_width,
            key_heads,
            heads,
            tokens,
            head_group: if is_mamba { heads / key_heads } else { 1 },
            sequence_group: sequences / key_sequences,
            has_channel_decay: decay_width != 1 || !(is_delta || is_mamba),
            states: states.writing(tokens.min(self.snapshots as usize))?,
        };

        let decay_width = if sizes.has_channel_decay { key_width } else { 1 };
        sizes.check_rows(&named.queries, "the queries", [key_width, key_heads, key_sequences])?;
        sizes.check_rows(&named.keys, "the keys", [key_width, key_heads, key_sequences])?;
        sizes.check_rows(&named.values, "the values", [value_width, heads, sequences])?;
        if is_mamba {
            named.gate.operand("dt").typed(&[DType::F32])?.shaped([heads, tokens, sequences, 1])?;
        } else {
            sizes.check_rows(&named.gate, "the decay", [decay_width, heads, sequences])?;
        }
        named.beta.map_or(Ok(()), |beta| sizes.check_rows(&beta, "beta", [1, heads, sequences]))?;
        for factor in named.low_rank.iter().flatten() {
            sizes.check_rows(factor, "a and b", [key_width, heads, sequences])?;
        }
        if let Some(weights) = named.head_weights {
            weights.operand("the heads' weights").f32_vector(decay_width * heads)?;
        }
        if let Some(bias) = named.gate_bias {
            bias.operand("the gate's bias").f32_vector(heads)?;
            Refusal::check_layout(is_mamba || decay_width == 1, "a fused gate", "one value a head")?;
        }
        Ok(sizes)
    }
}

impl Definition for Recurrence {
    fn properties(&self) -> Properties {
        let name = match self.rule {
            UpdateRule::GatedDelta => "gated_delta_net",
            UpdateRule::Mamba => "ssm_scan",
            UpdateRule::GatedLinear { .. } => "gated_linear_attention",
            UpdateRule::Rwkv6 => "rwkv6",
            UpdateRule::Rwkv7 => "rwkv7",
        };
        let properties = Properties::new(name).tolerance(RECURRENT_ROUNDINGS);
        // With a cache, the states and their rows are the last two inputs.
        let inputs = 4 + self.optional_inputs().into_iter().filter(|&is_there| is_there).count();
        if self.cache.is_some() { properties.state(inputs - 2, 1) } else { properties }
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        self.sizes(inputs)?;
        self.inputs(inputs)?.values.compacted()
    }

    fn other_outputs(&self, inputs: &[TensorDesc], _: &TensorDesc) -> Result<Vec<TensorDesc>, Refusal> {
        Ok(vec![self.sizes(inputs)?.states.output(&self.inputs(inputs)?.states)?])
    }

    fn cost(&self, signature: &Signature) -> Cost {
        let sizes = self.sizes(signature.inputs()).expect("the signature is valid");
        let table = self.inputs(signature.inputs()).expect("the signature is valid").states;
        let tables = Cost::bytes(&table) + Cost::bytes(&signature.outputs()[1]);
        // Each value of a state takes a multiply-add to update it, one for the output, and one more to correct it.
        let steps = if matches!(self.rule, UpdateRule::GatedDelta | UpdateRule::Rwkv7) { 3.0 } else { 2.0 };
        Cost {
            bytes: Cost::operand_bytes(signature) - tables + sizes.states.bytes_moved(),
            operations: 2.0 * steps * signature.output().values() as f64 * sizes.key_width as f64,
            is_integer: false,
        }
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], _: TensorDesc) -> Reference<'a> {
        Reference::whole(move |outputs| reference::run(self, inputs, outputs))
    }
}
