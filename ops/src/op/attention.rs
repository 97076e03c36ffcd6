//! Attention over a plain or a paged KV cache.

use std::num::NonZeroUsize;
use std::ops::Range;

use super::*;

/// The types that keys and values may have. The two need not agree.
pub const CACHE_TYPES: &[DType] = &[
    DType::F32,
    DType::F16,
    DType::BF16,
    DType::F8_E4M3,
    DType::Q8_0,
    DType::Q4_0,
    DType::Q4_1,
    DType::Q5_0,
    DType::Q5_1,
    DType::IQ4_NL,
];
/// The most values in one key or one value.
pub const MAX_HEAD_SIZE: usize = 1024;
/// The most keys or queries in a sequence, and rows in a cache. Sums of two fit an `i32`.
pub const MAX_POSITIONS: usize = 1 << 29;
/// The largest [`Attention::max_bias`]. No slope rounds to zero below it.
pub const MAX_BIAS: f32 = 64.0;

/// `softmax(scale * Q K^T + bias) V` for each head of each sequence. [`Inputs`] has the shapes.
///
/// A sequence's queries stand at the positions of its last keys. A query that sees no key gives zeros, and a
/// key that no query sees may hold anything, NaN included.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Attention {
    /// Multiplies each dot product of a query and a key.
    pub scale: f32,
    /// Unless it is 0, a scaled score `x` becomes `softcap * tanh(x / softcap)` before the bias is added.
    pub softcap: f32,
    /// Unless it is 0, ALiBi: each head's [slope](Self::slope) multiplies the mask, or if there is none, the
    /// negated distance from the query to the key.
    pub max_bias: f32,
    /// Whether keys after a query's position are hidden from it.
    pub causal: bool,
    /// Keys this far or further before a query's position are hidden from it.
    pub window: Option<NonZeroUsize>,
    /// Rows in a page, if there is a page table.
    pub page_size: Option<NonZeroUsize>,
    /// Whether there is a mask.
    pub mask: bool,
    /// Whether there are sinks.
    pub sinks: bool,
    /// Whether each sequence has its own number of keys.
    pub key_counts: bool,
}

/// The inputs by role, in their order.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<T> {
    /// F32 `[key width, queries, heads, sequences]`.
    pub queries: T,
    /// `[key width, rows, cache heads, caches]`. Consecutive heads share a cache head, and consecutive
    /// sequences a cache.
    pub keys: T,
    /// `[value width, rows, cache heads, caches]`.
    pub values: T,
    /// F16 or F32 `[positions, queries or more, a, b]`, added to the scores, where minus infinity hides a key.
    /// Head `h` of sequence `s` uses plane `h % a` of volume `s % b`.
    pub mask: Option<T>,
    /// F32 `[heads]`: the score of one more key, whose value is zero.
    pub sinks: Option<T>,
    /// I32 `[pages, sequences]`. Position `i` is row `table[i / page_size] * page_size + i % page_size`, and is
    /// hidden if the cache has no such row. Without a table, position `i` is row `i`.
    pub page_table: Option<T>,
    /// I32 `[sequences]`: how many positions are in use, clamped to those that there are.
    pub key_counts: Option<T>,
}

impl<T> Inputs<T> {
    /// In the op's order.
    pub fn into_vec(self) -> Vec<T> {
        let optional = [self.mask, self.sinks, self.page_table, self.key_counts];
        [self.queries, self.keys, self.values].into_iter().chain(optional.into_iter().flatten()).collect()
    }
}

/// The sizes of one use of the op, as [`Inputs`] names them.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "`Inputs` explains each")]
pub struct Sizes {
    pub key_width: usize,
    pub value_width: usize,
    pub queries: usize,
    pub heads: usize,
    pub sequences: usize,
    pub rows: usize,
    pub cache_heads: usize,
    pub caches: usize,
    /// The most keys that a sequence can have.
    pub positions: usize,
}

impl Sizes {
    /// Heads that share a cache head.
    pub fn group(&self) -> usize {
        self.heads / self.cache_heads
    }
}

impl Attention {
    /// Every query sees every key.
    pub fn new(scale: f32) -> Self {
        Self {
            scale,
            softcap: 0.0,
            max_bias: 0.0,
            causal: false,
            window: None,
            page_size: None,
            mask: false,
            sinks: false,
            key_counts: false,
        }
    }

    /// Gives each input its role.
    pub fn inputs<T: Copy>(&self, inputs: &[T]) -> Result<Inputs<T>, Refusal> {
        let present = [self.mask, self.sinks, self.page_size.is_some(), self.key_counts];
        let ([queries, keys, values], [mask, sinks, page_table, key_counts]) =
            with_optional(inputs, present)?;
        Ok(Inputs { queries, keys, values, mask, sinks, page_table, key_counts })
    }

    /// Reads the sizes off the inputs.
    #[doc(hidden)]
    pub fn sizes(&self, inputs: &Inputs<TensorDesc>) -> Sizes {
        let [key_width, queries, heads, sequences] = inputs.queries.shape();
        let [_, rows, cache_heads, caches] = inputs.keys.shape();
        let paging = inputs.page_table.zip(self.page_size);
        let positions = paging.map_or(rows, |(table, size)| table.width().saturating_mul(size.get()));
        let value_width = inputs.values.width();
        Sizes { key_width, value_width, queries, heads, sequences, rows, cache_heads, caches, positions }
    }

    /// ALiBi's slope for `head` of `heads`, which is 1 without ALiBi.
    pub fn slope(&self, head: usize, heads: usize) -> f32 {
        alibi_slope(self.max_bias, head, heads)
    }

    /// The positions, of `count` in use, that causality and the window leave to a query at `position`.
    #[doc(hidden)]
    pub fn reach(&self, position: isize, count: usize) -> Range<usize> {
        let after = usize::try_from(position + 1).unwrap_or(0);
        let start = self.window.map_or(0, |window| after.saturating_sub(window.get()));
        start..if self.causal { after } else { count }
    }

    fn reference_row(&self, sizes: &Sizes, inputs: &[Tensor<'_>], row: usize) -> Vec<f32> {
        let Sizes { queries, heads, sequences, rows, cache_heads, caches, positions, .. } = *sizes;
        let inputs = self.inputs(inputs).expect("the signature is valid");
        let Inputs { keys, values, mask, sinks, page_table, key_counts, .. } = inputs;
        let (head, query, sequence) = (row % heads, row / heads % queries, row / heads / queries);

        let x = inputs.queries.row((sequence * heads + head) * queries + query);
        let first_row = (sequence / (sequences / caches) * cache_heads + head / sizes.group()) * rows;
        let count = key_counts
            .map_or(positions, |counts| (counts.at::<i32>(sequence).max(0) as usize).min(positions));
        let position = (count + query) as isize - queries as isize;
        let has_f32_mask = mask.is_some_and(|mask| mask.desc.dtype() == DType::F32);
        let mask = mask.map(|mask| {
            let [_, mask_rows, planes, volumes] = mask.desc.shape();
            mask.row((sequence % volumes * planes + head % planes) * mask_rows + query)
        });
        let cache_row = |key: usize| match page_table.zip(self.page_size) {
            None => Some(key),
            Some((table, size)) => {
                let page = table.at::<i32>(sequence * table.desc.width() + key / size);
                usize::try_from(page)
                    .ok()
                    .map(|page| page * size.get() + key % size)
                    .filter(|&row| row < rows)
            }
        };

        let mut scores = Vec::new();
        for key in self.reach(position, count) {
            let bias = match &mask {
                Some(mask) => f64::from(mask[key]),
                None if self.max_bias > 0.0 => -(position.abs_diff(key as isize) as f64),
                None => 0.0,
            };
            let Some(at) = cache_row(key).filter(|_| bias != f64::NEG_INFINITY) else { continue };
            let dot: f64 =
                keys.row(first_row + at).iter().zip(&x).map(|(&k, &x)| f64::from(k) * f64::from(x)).sum();
            let (scaled, cap) = (dot * f64::from(self.scale), f64::from(self.softcap));
            let capped = if cap == 0.0 { scaled } else { cap * (scaled / cap).tanh() };
            let score = capped + bias * f64::from(self.slope(head, heads));
            // Beside an entry such as -1e9, F32 loses the whole dot product, as an unfused softmax does.
            scores.push((first_row + at, if has_f32_mask { f64::from(score as f32) } else { score }));
        }

        let sink = sinks.map_or(f64::NEG_INFINITY, |sinks| sinks.at::<f32>(head).into());
        let largest = scores.iter().fold(sink, |largest, &(_, score)| largest.max(score));
        let total =
            scores.iter().map(|(_, score)| (score - largest).exp()).sum::<f64>() + (sink - largest).exp();
        let mut sums = vec![0.0; sizes.value_width];
        for (at, score) in scores {
            let weight = (score - largest).exp() / total;
            sums.iter_mut().zip(values.row(at)).for_each(|(sum, value)| *sum += weight * f64::from(value));
        }
        sums.into_iter().map(|sum| sum as f32).collect()
    }

    fn check_parameters(&self) -> Result<(), Refusal> {
        let Self { scale, softcap, max_bias, .. } = *self;
        Refusal::check_parameter(scale.is_finite(), "the scale", "finite", scale)?;
        let is_valid = softcap == 0.0 || softcap.is_normal();
        Refusal::check_parameter(is_valid, "the soft cap", "0 or a normal number", softcap)?;
        let is_valid = (0.0..=MAX_BIAS).contains(&max_bias);
        Refusal::check_parameter(is_valid, "ALiBi's largest bias", "from 0 to 64", max_bias)
    }
}

fn check_sharing(operand: &'static str, desc: &TensorDesc, sizes: &Sizes) -> Result<(), Refusal> {
    let [_, _, planes, volumes] = desc.shape();
    let is_even = sizes.heads.is_multiple_of(planes) && sizes.sequences.is_multiple_of(volumes);
    Refusal::check_layout(is_even, operand, "shared evenly among the heads and the sequences")
}

pub(super) fn alibi_slope(max_bias: f32, head: usize, heads: usize) -> f32 {
    // Heads past a power of two take every other slope of the next power's series.
    let whole = 1 << heads.ilog2();
    let steps = if head < whole { head as f32 + 1.0 } else { (head - whole) as f32 + 0.5 };
    (-max_bias * steps / whole as f32).exp2()
}

// | [`attention`](attention.md) | queries, keys, values, [mask], [sinks], [page table], [key counts] | **`scale`**, `softcap`, `max_bias`, `causal`, `window`, `mask`, `sinks`, `page_size`, `key_counts` |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("attention", |p| {
    Ok(Op::Attention(Attention {
        scale: p.required("scale")?,
        softcap: p.or("softcap", 0.0)?,
        max_bias: p.or("max_bias", 0.0)?,
        causal: p.flag("causal")?,
        window: p.optional("window")?.and_then(NonZeroUsize::new),
        page_size: p.optional("page_size")?.and_then(NonZeroUsize::new),
        mask: p.flag("mask")?,
        sinks: p.flag("sinks")?,
        key_counts: p.flag("key_counts")?,
    }))
})];

impl Definition for Attention {
    fn properties(&self) -> Properties {
        // The exponential turns the rounding of an F32 score, which may be in the hundreds, into a relative error.
        Properties::new("attention").tolerance(1e-4)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        self.check_parameters()?;
        let inputs = self.inputs(inputs)?;
        let sizes = self.sizes(&inputs);
        let Sizes { key_width, value_width, queries, heads, sequences, rows, cache_heads, caches, .. } =
            sizes;
        inputs.queries.operand("the queries").typed(&[DType::F32])?.contiguous_rows()?.wide()?;
        for (name, desc, width) in
            [("the keys", inputs.keys, key_width), ("the values", inputs.values, value_width)]
        {
            let rule = desc.operand(name).typed(CACHE_TYPES)?.contiguous_rows()?.wide()?;
            rule.shaped([width, rows, cache_heads, caches])?;
        }
        check_sharing("the keys", &inputs.keys, &sizes)?;
        for (what, found, limit) in [
            ("the head size", key_width.max(value_width), MAX_HEAD_SIZE),
            ("the number of keys", sizes.positions.max(rows), MAX_POSITIONS),
            ("the number of queries", queries, MAX_POSITIONS),
            ("the page size", self.page_size.map_or(1, NonZeroUsize::get), MAX_POSITIONS),
        ] {
            Refusal::check_limit(what, found, limit)?;
        }
        if let Some(mask) = inputs.mask {
            let [_, mask_rows, planes, volumes] = mask.shape();
            let rule = mask.operand("the mask").typed(&[DType::F16, DType::F32])?.contiguous_rows()?;
            rule.shaped([sizes.positions, mask_rows.max(queries), planes, volumes])?;
            check_sharing("the mask", &mask, &sizes)?;
        }
        if let Some(sinks) = inputs.sinks {
            sinks.operand("the sinks").f32_vector(heads)?;
        }
        if let Some(table) = inputs.page_table {
            let rule = table.operand("the page table").typed(&[DType::I32])?.contiguous()?;
            rule.shaped([table.width(), sequences, 1, 1])?;
        }
        if let Some(counts) = inputs.key_counts {
            counts.operand("the key counts").typed(&[DType::I32])?.counting(sequences)?.contiguous()?;
        }
        TensorDesc::contiguous(DType::F32, &[value_width, heads, queries, sequences])
    }

    fn cost(&self, signature: &Signature) -> Cost {
        let sizes = self.sizes(&self.inputs(signature.inputs()).expect("the signature is valid"));
        let scores = signature.output().rows() as f64 * sizes.positions as f64;
        let operations = 2.0 * scores * (sizes.key_width + sizes.value_width) as f64;
        Cost { operations, ..Cost::memory_bound(Cost::operand_bytes(signature)) }
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let descs: Vec<_> = inputs.iter().map(|input| *input.desc).collect();
        let sizes = self.sizes(&self.inputs(&descs).expect("the signature is valid"));
        // Each key and value is decoded anew for each row.
        Reference::rows(output, 32 * sizes.positions, move |row| self.reference_row(&sizes, inputs, row))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn desc(dtype: DType, shape: &[usize]) -> TensorDesc {
        TensorDesc::contiguous(dtype, shape).unwrap()
    }

    #[test]
    fn slopes_are_those_of_the_alibi_series() {
        let alibi = Attention { max_bias: 8.0, ..Attention::new(1.0) };
        let exponents: Vec<f32> = (0..6).map(|head| -alibi.slope(head, 6).log2()).collect();
        assert_eq!(exponents, [2.0, 4.0, 6.0, 8.0, 1.0, 3.0]);
        assert_eq!(Attention::new(1.0).slope(5, 6), 1.0);
    }

    /// With equal scores, each result is the mean of the values that its query sees.
    #[test]
    fn pages_counts_causality_and_the_window_choose_the_keys() {
        let op = Op::Attention(Attention {
            causal: true,
            window: NonZeroUsize::new(2),
            page_size: NonZeroUsize::new(2),
            key_counts: true,
            ..Attention::new(1.0)
        });
        let cache = desc(DType::F32, &[1, 6]);
        let descs =
            vec![desc(DType::F32, &[1, 6]), cache, cache, desc(DType::I32, &[3]), desc(DType::I32, &[1])];
        let signature = Signature::new(op, descs.clone(), op.output(&descs, None).unwrap()).unwrap();
        let values = bytemuck::bytes_of(&[10.0_f32, 20.0, 30.0, 40.0, 50.0, 60.0]);
        let inputs = [&[0; 24], values, values, bytemuck::bytes_of(&[2, -1, 0]), bytemuck::bytes_of(&5)];
        let results: Vec<f32> = (0..6).flat_map(|row| reference::row(&signature, &inputs, row)).collect();
        assert_eq!(results, [0.0, 50.0, 55.0, 60.0, 0.0, 10.0]);
    }

    #[test]
    fn operands_that_do_not_fit_together_are_refused() {
        let masked = Attention { mask: true, ..Attention::new(1.0) };
        let output = |op: Attention, cache_heads, mask: &[usize]| {
            let cache = desc(DType::F16, &[64, 77, cache_heads]);
            op.output(&[desc(DType::F32, &[64, 3, 8]), cache, cache, desc(DType::F16, mask)], None)
        };
        assert_eq!(output(masked, 2, &[77, 64]).unwrap().shape(), [64, 8, 3, 1]);
        assert!(matches!(output(masked, 3, &[77, 3]), Err(Refusal::Layout { operand: "the keys", .. })));
        assert!(matches!(output(masked, 2, &[77, 3, 0]), Err(Refusal::Layout { operand: "the mask", .. })));
        for short in [[76, 3], [77, 2]] {
            assert!(matches!(output(masked, 2, &short), Err(Refusal::Shape { operand: "the mask", .. })));
        }
        assert!(matches!(output(Attention::new(1.0), 2, &[77, 3]), Err(Refusal::InputCount { .. })));
        let unscaled = Attention { scale: f32::NAN, ..masked };
        assert!(matches!(output(unscaled, 2, &[77, 3]), Err(Refusal::Parameter { .. })));
    }
}
