//! What every attention kernel is told about its layer: `Layer` of `ops/attention/problem.cuh`.

use std::f32::consts::LN_2;

use bytemuck::{Pod, Zeroable};
use gyre_ops::attention::{Inputs, MAX_POSITIONS, Sizes};
use gyre_ops::{Attention, DType, Refusal, TensorDesc};

use crate::ops::count;
use crate::ops::formats::{RowFormat, outer_strides};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Heads {
    pub data: u64,
    values: RowFormat,
    strides: [u64; 3],
    pub width: u32,
    unused: u32,
}

impl Heads {
    fn of(operand: &'static str, desc: &TensorDesc) -> Result<Self, Refusal> {
        let values = RowFormat::of(operand, desc)?;
        Ok(Self { values, strides: outer_strides(desc), width: count(desc.width()), ..Self::zeroed() })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Layer {
    queries: Heads,
    pub keys: Heads,
    pub values: Heads,
    mask: u64,
    sinks: u64,
    page_table: u64,
    key_counts: u64,
    pub results: u64,
    pub split_sums: u64,
    pub statistics: u64,
    mask_strides: [u64; 3],
    mask_planes: u32,
    mask_volumes: u32,
    query_count: u32,
    heads: u32,
    group: u32,
    row_tiles: u32,
    sequences_per_cache: u32,
    cache_rows: u32,
    positions: u32,
    page_size: u32,
    behind: u32,
    ahead: u32,
    scale: f32,
    softcap: f32,
    log_slope: f32,
    whole_heads: u32,
}

impl Layer {
    /// Complete but for its addresses.
    pub fn new(work: &Work, tile_rows: usize) -> Result<Self, Refusal> {
        let Work { op, inputs, sizes, .. } = work;
        let [_, _, mask_planes, mask_volumes] = inputs.mask.map_or([1; 4], |mask| mask.shape());
        let whole_heads = 1 << sizes.heads.ilog2();
        Ok(Self {
            queries: Heads::of("the queries", &inputs.queries)?,
            keys: Heads::of("the keys", &inputs.keys)?,
            values: Heads::of("the values", &inputs.values)?,
            mask_strides: inputs.mask.as_ref().map_or([0; 3], outer_strides),
            mask_planes: count(mask_planes),
            mask_volumes: count(mask_volumes),
            query_count: count(sizes.queries),
            heads: count(sizes.heads),
            group: count(sizes.group()),
            row_tiles: count(work.rows().div_ceil(tile_rows)),
            sequences_per_cache: count(sizes.sequences / sizes.caches),
            cache_rows: count(sizes.rows),
            positions: count(sizes.positions),
            page_size: count(op.page_size.map_or(1, usize::from)),
            behind: count(work.behind()),
            ahead: count(if op.causal { 0 } else { MAX_POSITIONS }),
            scale: if op.softcap == 0.0 { op.scale } else { op.scale / op.softcap },
            softcap: op.softcap,
            log_slope: -op.max_bias * LN_2 / whole_heads as f32,
            whole_heads,
            ..Self::zeroed()
        })
    }

    pub fn at(self, inputs: Inputs<u64>, results: u64) -> Self {
        Self {
            queries: Heads { data: inputs.queries, ..self.queries },
            keys: Heads { data: inputs.keys, ..self.keys },
            values: Heads { data: inputs.values, ..self.values },
            mask: inputs.mask.unwrap_or(0),
            sinks: inputs.sinks.unwrap_or(0),
            page_table: inputs.page_table.unwrap_or(0),
            key_counts: inputs.key_counts.unwrap_or(0),
            results,
            ..self
        }
    }
}

/// One use of the op, as its planners look at it.
#[derive(Clone, Copy)]
pub struct Work {
    pub op: Attention,
    pub inputs: Inputs<TensorDesc>,
    pub output: TensorDesc,
    pub sizes: Sizes,
}

impl Work {
    /// Rows, each one head of one query, that share a cache head.
    pub fn rows(&self) -> usize {
        self.sizes.queries * self.sizes.group()
    }

    /// Tiles of rows, over all cache heads and sequences.
    pub fn tiles(&self, tile_rows: usize) -> usize {
        self.rows().div_ceil(tile_rows) * self.sizes.cache_heads * self.sizes.sequences
    }

    /// The most keys that the queries of a sequence see.
    pub fn keys(&self) -> usize {
        self.sizes.positions.min(self.behind() + self.sizes.queries)
    }

    /// The wider of a key and a value.
    pub fn width(&self) -> usize {
        self.sizes.key_width.max(self.sizes.value_width)
    }

    /// Whether it has no options but a mask, sinks and causality.
    pub fn is_plain(&self) -> bool {
        let Attention { softcap, max_bias, window, page_size, key_counts, .. } = self.op;
        (softcap, max_bias, window, page_size, key_counts) == (0.0, 0.0, None, None, false)
    }

    pub fn has_float_mask(&self) -> bool {
        self.inputs.mask.is_some_and(|mask| mask.dtype() == DType::F32)
    }

    fn behind(&self) -> usize {
        self.op.window.map_or(MAX_POSITIONS, |window| (window.get() - 1).min(MAX_POSITIONS))
    }
}
