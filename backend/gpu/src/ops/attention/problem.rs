//! An attention problem, and the argument that all its kernels share.

use std::f32::consts::LN_2;

use gyre_ops::Attention;
use gyre_ops::attention::MAX_POSITIONS;

use super::float_mask::with_f16_mask;
use super::*;
use crate::ops::args::{AttentionParams, AttentionTensor, RowFormat};
use crate::ops::formats::outer_strides;

impl AttentionTensor {
    fn of(operand: &'static str, desc: &TensorDesc) -> Result<Self, Refusal> {
        let values = match desc.dtype() {
            fp8 @ DType::F8_E4M3 => {
                RowFormat { format: fp8.id(), has_vec4: has_aligned_rows(desc, 4).into() }
            }
            _ => RowFormat::of(operand, desc)?,
        };
        let [width, row_bytes] = [desc.width(), desc.row_bytes()].map(count);
        Ok(Self { values, strides: outer_strides(desc), width, row_bytes, ..Self::zeroed() })
    }
}

impl AttentionParams {
    /// Complete but for its addresses.
    pub(super) fn new(problem: &Problem, tile_rows: usize) -> Result<Self, Refusal> {
        let Problem { op, inputs, sizes, .. } = problem;
        let [_, _, mask_planes, mask_volumes] = inputs.mask.map_or([1; 4], |mask| mask.shape());
        let heads_pow2 = 1 << sizes.heads.ilog2();
        Ok(Self {
            queries: AttentionTensor::of("the queries", &inputs.queries)?,
            keys: AttentionTensor::of("the keys", &inputs.keys)?,
            values: AttentionTensor::of("the values", &inputs.values)?,
            mask_strides: inputs.mask.as_ref().map_or([0; 3], outer_strides),
            mask_planes: count(mask_planes),
            mask_volumes: count(mask_volumes),
            query_count: count(sizes.queries),
            heads: count(sizes.heads),
            gqa_ratio: count(sizes.group()),
            row_tiles: count(problem.rows().div_ceil(tile_rows)),
            sequences_per_cache: count(sizes.sequences / sizes.caches),
            cache_rows: count(sizes.rows),
            positions: count(sizes.positions),
            page_size: count(op.page_size.map_or(1, usize::from)),
            window_left: count(problem.window_left()),
            window_right: count(if op.causal { 0 } else { MAX_POSITIONS }),
            scale: if op.softcap == 0.0 { op.scale } else { op.scale / op.softcap },
            softcap: op.softcap,
            log_slope: -op.max_bias * LN_2 / heads_pow2 as f32,
            heads_pow2,
            ..Self::zeroed()
        })
    }

    pub(super) fn at(self, inputs: Inputs<u64>, results: u64) -> Self {
        Self {
            queries: AttentionTensor { data: inputs.queries, ..self.queries },
            keys: AttentionTensor { data: inputs.keys, ..self.keys },
            values: AttentionTensor { data: inputs.values, ..self.values },
            mask: inputs.mask.unwrap_or(0),
            sinks: inputs.sinks.unwrap_or(0),
            page_table: inputs.page_table.unwrap_or(0),
            key_counts: inputs.key_counts.unwrap_or(0),
            results,
            ..self
        }
    }
}

/// One use of the op, as the candidates see it.
#[derive(Clone, Copy)]
pub struct Problem {
    pub op: Attention,
    pub inputs: Inputs<TensorDesc>,
    pub output: TensorDesc,
    pub sizes: Sizes,
}

impl Problem {
    pub fn new(signature: &Signature, op: Attention) -> Result<Self, Refusal> {
        let inputs = op.inputs(signature.inputs())?;
        Ok(Self { op, inputs, output: *signature.output(), sizes: op.sizes(&inputs) })
    }

    /// The rows that share a KV head, where a row is one head of one query.
    pub fn rows(&self) -> usize {
        self.sizes.queries * self.sizes.group()
    }

    /// Query tiles, over all KV heads and sequences.
    pub fn tiles(&self, tile_rows: usize) -> usize {
        self.rows().div_ceil(tile_rows) * self.sizes.cache_heads * self.sizes.sequences
    }

    /// The most keys that the queries of a sequence attend to.
    pub fn keys(&self) -> usize {
        self.sizes.positions.min(self.window_left() + self.sizes.queries)
    }

    /// Those of the keys and of the values.
    pub fn types(&self) -> [DType; 2] {
        [self.inputs.keys.dtype(), self.inputs.values.dtype()]
    }

    /// Whether both keys and values are F16.
    pub fn is_f16(&self) -> bool {
        self.types() == [DType::F16; 2]
    }

    /// Whether it has no options but a mask, sinks and causality.
    pub fn is_plain(&self) -> bool {
        let Attention { softcap, max_bias, window, page_size, key_counts, .. } = self.op;
        (softcap, max_bias, window, page_size, key_counts) == (0.0, 0.0, None, None, false)
    }

    /// Whether its page table has pages of one row.
    pub fn has_row_list(&self) -> bool {
        self.op.page_size.is_some_and(|size| size.get() == 1)
    }

    /// Whether it is plain, or would be without its row list.
    pub fn is_plain_but_for_row_list(&self) -> bool {
        let page_size = self.op.page_size.filter(|_| !self.has_row_list());
        Self { op: Attention { page_size, ..self.op }, ..*self }.is_plain()
    }

    pub fn has_float_mask(&self) -> bool {
        self.inputs.mask.is_some_and(|mask| mask.dtype() == DType::F32)
    }

    /// The problem with the mask that the tensor-core kernels read, if they can take it. They load 16-bit floats as
    /// aligned 16-byte vectors, and FP8 as aligned blocks of 32.
    pub fn for_tensor_cores(&self) -> Option<Self> {
        let Self { inputs: Inputs { queries, keys, values, .. }, sizes, output, .. } = self;
        let is_loadable = |cache: &TensorDesc| {
            let has_runs_of = |run| cache.width().is_multiple_of(run) && has_aligned_rows(cache, 16);
            cache.strides()[1] < 1 << 31
                && match cache.dtype() {
                    DType::F16 | DType::BF16 => has_runs_of(8),
                    DType::F8_E4M3 => has_runs_of(32),
                    dtype => dtype.is_block(),
                }
        };
        let is_supported = sizes.rows.min(sizes.positions) > 0
            && is_loadable(keys)
            && is_loadable(values)
            && has_aligned_rows(queries, 8)
            && is_fully_aligned(output);
        let problem = if self.has_float_mask() { with_f16_mask(self)? } else { *self };
        is_supported.then_some(problem)
    }

    fn window_left(&self) -> usize {
        self.op.window.map_or(MAX_POSITIONS, |window| (window.get() - 1).min(MAX_POSITIONS))
    }
}
