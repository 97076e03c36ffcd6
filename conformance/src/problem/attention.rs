//! Random problems for attention.

use gyre_ops::attention::Inputs;

use super::Layout::Permuted;
use super::*;

/// An attention layer.
#[derive(Clone, Copy, Debug)]
pub struct AttentionLayer {
    /// The parameters, which also say which inputs there are.
    pub op: Attention,
    /// Of the keys and of the values.
    pub types: [DType; 2],
    /// Of the keys and of the values.
    pub widths: [usize; 2],
    /// In each sequence.
    pub queries: usize,
    /// The most that a sequence has. With pages, it is rounded up to whole ones.
    pub keys: usize,
    /// Of the queries and of the cache.
    pub heads: [usize; 2],
    /// With pages they share one cache.
    pub sequences: usize,
    /// The planes and the volumes of the mask.
    pub masks: [usize; 2],
}

impl AttentionLayer {
    /// The positions of its inputs.
    pub const QUERIES: usize = 0;
    /// See [`Self::QUERIES`].
    pub const KEYS: usize = 1;
    /// See [`Self::QUERIES`].
    pub const VALUES: usize = 2;
    /// See [`Self::QUERIES`].
    pub const MASK: usize = 3;

    /// One sequence over an F16 cache, with no mask.
    pub fn new(width: usize, heads: [usize; 2], queries: usize, keys: usize) -> Self {
        let op = Attention::new(1.0 / (width as f32).sqrt());
        Self {
            op,
            types: [DType::F16; 2],
            widths: [width; 2],
            queries,
            keys,
            heads,
            sequences: 1,
            masks: [1, 1],
        }
    }

    /// With other parameters.
    #[must_use]
    pub fn with(mut self, edit: impl FnOnce(&mut Attention)) -> Self {
        edit(&mut self.op);
        self
    }

    /// With random data. The mask is causal, with random biases and holes, and has a spare row as older hosts'
    /// do. Pages are shuffled, and each sequence is shorter than the one before.
    pub fn problem(self, rng: &mut Rng) -> Result<Problem, Refusal> {
        let Self { op, types, widths, queries, heads: [heads, cache_heads], sequences, masks, .. } = self;
        let page_size = op.page_size.map_or(1, usize::from);
        let keys = self.keys.next_multiple_of(page_size);
        let (rows, caches) = if op.page_size.is_some() { (keys * sequences, 1) } else { (keys, sequences) };
        let [key_cache, value_cache] =
            [0, 1].map(|side| weights(rng, types[side], &[widths[side], rows, cache_heads, caches], false));
        let (x, sinks) = (floats(rng, &[widths[0], queries, heads, sequences])?, floats(rng, &[heads])?);
        let mask = op.mask.then(|| {
            input(DType::F16, &[keys, queries + 1, masks[0], masks[1]], |count| {
                let entry = |at: usize| {
                    let is_hidden =
                        at % keys + queries > keys + at / keys % (queries + 1) || rng.u8(..8) == 0;
                    if is_hidden { f16::NEG_INFINITY } else { f16::from_f32(-2.0 * rng.f32()) }
                };
                (0..count).map(entry).collect()
            })
        });
        let page_table = input(DType::I32, &[keys / page_size, sequences], |count| {
            let mut pages: Vec<i32> = (0..count as i32).collect();
            rng.shuffle(&mut pages);
            pages
        })?;
        let key_counts = input(DType::I32, &[sequences], |count| {
            (0..count).map(|sequence| (self.keys * (count - sequence) / count) as i32).collect()
        })?;
        let inputs = Inputs {
            queries: x,
            keys: key_cache?,
            values: value_cache?,
            mask: mask.transpose()?,
            sinks: op.sinks.then_some(sinks),
            page_table: op.page_size.map(|_| page_table),
            key_counts: op.key_counts.then_some(key_counts),
        };
        Problem::new(Op::Attention(op), inputs.into_vec(), None)
    }

    /// As a ggml host has it: each token's heads lie together, and the mask is only causal. The last `padding`
    /// keys are hidden from every query.
    pub fn host_problem(self, rng: &mut Rng, padding: usize) -> Result<Problem, Refusal> {
        let mut problem = self.problem(rng)?;
        if self.op.mask {
            problem = problem.edited(Self::MASK, |mask: &mut [f16]| {
                for (row, entries) in mask.chunks_exact_mut(self.keys).enumerate() {
                    let query = row % (self.queries + 1);
                    let end = (self.keys + query + 1).saturating_sub(self.queries + padding).min(self.keys);
                    entries[..end].fill(f16::ZERO);
                    entries[end..].fill(f16::NEG_INFINITY);
                }
            });
        }
        (0..Self::MASK).try_fold(problem, |problem, input| problem.viewed(input, Permuted))
    }

    /// For [`Op::AttentionInt8`]. Its tolerance is for each value, and so cannot hold where a score is
    /// the product of two outliers. Unless `has_outliers`, the data are therefore clipped.
    pub fn int8_problem(self, rng: &mut Rng, has_outliers: bool) -> Result<Problem, Refusal> {
        let limit = if has_outliers { f32::MAX } else { 3.0 };
        let clip = |value: f32| value.clamp(-limit, limit);
        let clip_halves =
            |values: &mut [f16]| values.iter_mut().for_each(|it| *it = f16::from_f32(clip(it.to_f32())));
        let Problem { signature, inputs, .. } = self
            .problem(rng)?
            .edited(Self::QUERIES, |values: &mut [f32]| values.iter_mut().for_each(|it| *it = clip(*it)))
            .edited(Self::KEYS, clip_halves)
            .edited(Self::VALUES, clip_halves);
        let inputs = signature.inputs().iter().copied().zip(inputs).collect();
        Problem::new(Op::AttentionInt8 { scale: self.op.scale }, inputs, None)
    }
}
