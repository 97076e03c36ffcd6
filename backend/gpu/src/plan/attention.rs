//! Attention, with the keys split across the card when the rows alone cannot fill it.

use std::f32::consts::LN_2;

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::attention::{Inputs, MAX_POSITIONS, Sizes};
use gyre_ops::{Attention, Refusal, Signature, TensorDesc};

use super::formats::{RowFormat, outer_strides};
use super::{Addresses, Launcher, Scratch, blocks, count};
use crate::kernel::Kernel;
use crate::profile::Profile;
use crate::stream::{Geometry, Stream};

const TILE_KEYS: usize = 64;
/// Values of a result in a slice.
const SLICE: usize = 64;
/// Lanes that share their rows.
const LANES: u32 = 16;
/// The merge has a thread for each.
const MAX_SPLITS: u32 = 128;
/// AMD counts a grid's threads in 32 bits.
const MAX_BLOCKS: usize = 1 << 23;

/// The kernel's macros, which its source explains.
#[derive(Clone, Copy)]
struct Tiling {
    threads: u32,
    blocks: u32,
    lane_rows: u32,
    value_slices: u32,
}

const SHORT: Tiling = Tiling { threads: 128, blocks: 4, lane_rows: 1, value_slices: 4 };
const TALL: Tiling = Tiling { threads: 256, blocks: 2, lane_rows: 4, value_slices: 2 };
const TALL_AND_WIDE: Tiling = Tiling { blocks: 1, value_slices: 4, ..TALL };

impl Tiling {
    /// `rows` share a cache head.
    fn choose(rows: usize, value_width: usize) -> Self {
        if rows <= 2 * SHORT.rows() {
            SHORT
        } else if value_width <= TALL.columns() {
            TALL
        } else {
            TALL_AND_WIDE
        }
    }

    fn rows(self) -> usize {
        (self.threads / LANES * self.lane_rows) as usize
    }

    fn columns(self) -> usize {
        self.value_slices as usize * SLICE
    }

    fn kernel(self) -> Kernel {
        let defines = vec![
            ("THREADS", self.threads),
            ("BLOCKS", self.blocks),
            ("LANE_ROWS", self.lane_rows),
            ("VALUE_SLICES", self.value_slices),
        ];
        Kernel { file: "attention", defines }
    }
}

fn merge_kernel() -> Kernel {
    Kernel { file: "attention_merge", defines: vec![("THREADS", MAX_SPLITS)] }
}

pub(super) fn catalog() -> Vec<Kernel> {
    vec![SHORT.kernel(), TALL.kernel(), TALL_AND_WIDE.kernel(), merge_kernel()]
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Heads {
    data: u64,
    values: RowFormat,
    strides: [u64; 3],
    width: u32,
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
struct Params {
    queries: Heads,
    keys: Heads,
    values: Heads,
    mask: u64,
    sinks: u64,
    page_table: u64,
    key_counts: u64,
    results: u64,
    statistics: u64,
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

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MergeParams {
    sums: u64,
    statistics: u64,
    results: u64,
    splits: u32,
    width: u32,
}

pub(super) struct Flash {
    op: Attention,
    tiling: Tiling,
    /// Tiles of rows, splits of the keys, and parts of the values.
    grid: [u32; 3],
    result_rows: usize,
    /// Complete but for its addresses. Those of the splits' results are offsets in scratch.
    params: Params,
    scratch: Scratch,
}

impl Flash {
    pub fn plan(profile: &Profile, signature: &Signature, op: Attention) -> Result<Self, Refusal> {
        let inputs = op.inputs(signature.inputs())?;
        let sizes = op.sizes(&inputs);
        let Sizes { value_width, queries, heads, sequences, cache_heads, positions, .. } = sizes;
        let tiling = Tiling::choose(queries * sizes.group(), value_width);
        let row_tiles = (queries * sizes.group()).div_ceil(tiling.rows());
        let (tiles, parts) = (row_tiles * cache_heads * sequences, value_width.div_ceil(tiling.columns()));
        if tiles > MAX_BLOCKS {
            return Err(Refusal::TooLarge {
                what: "the number of tiles of queries",
                found: tiles,
                limit: MAX_BLOCKS,
            });
        }

        let behind = op.window.map_or(MAX_POSITIONS, |window| (window.get() - 1).min(MAX_POSITIONS));
        // Splits fill the card once. That also bounds their scratch.
        let room = (profile.multiprocessors * tiling.blocks) as usize / (tiles * parts);
        let splits =
            room.min(positions.min(behind + queries).div_ceil(TILE_KEYS)).clamp(1, MAX_SPLITS as usize);
        let result_rows = signature.output().rows();
        let split_rows = if splits > 1 { result_rows * splits } else { 0 };

        let mut scratch = Scratch::default();
        let [_, _, mask_planes, mask_volumes] = inputs.mask.map_or([1; 4], |mask| mask.shape());
        let whole_heads = 1 << heads.ilog2();
        let params = Params {
            queries: Heads::of("the queries", &inputs.queries)?,
            keys: Heads::of("the keys", &inputs.keys)?,
            values: Heads::of("the values", &inputs.values)?,
            results: scratch.reserve(split_rows * value_width * size_of::<f32>()),
            statistics: scratch.reserve(split_rows * size_of::<[f32; 2]>()),
            mask_strides: inputs.mask.as_ref().map_or([0; 3], outer_strides),
            mask_planes: count(mask_planes),
            mask_volumes: count(mask_volumes),
            query_count: count(queries),
            heads: count(heads),
            group: count(sizes.group()),
            row_tiles: count(row_tiles),
            sequences_per_cache: count(sequences / sizes.caches),
            cache_rows: count(sizes.rows),
            positions: count(positions),
            page_size: count(op.page_size.map_or(1, usize::from)),
            behind: count(behind),
            ahead: count(if op.causal { 0 } else { MAX_POSITIONS }),
            scale: if op.softcap == 0.0 { op.scale } else { op.scale / op.softcap },
            softcap: op.softcap,
            log_slope: -op.max_bias * LN_2 / whole_heads as f32,
            whole_heads,
            ..Params::zeroed()
        };
        Ok(Self { op, tiling, grid: [tiles, splits, parts].map(count), result_rows, params, scratch })
    }

    fn splits(&self) -> u32 {
        self.grid[1]
    }
}

impl Launcher for Flash {
    fn kernels(&self) -> Vec<Kernel> {
        [self.tiling.kernel()].into_iter().chain((self.splits() > 1).then(merge_kernel)).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut Stream, at: &Addresses<'_>) -> Result<(), Error> {
        let Inputs { queries, keys, values, mask, sinks, page_table, key_counts } =
            self.op.inputs(at.inputs)?;
        let (planned, splits) = (self.params, self.splits());
        let params = Params {
            queries: Heads { data: queries, ..planned.queries },
            keys: Heads { data: keys, ..planned.keys },
            values: Heads { data: values, ..planned.values },
            mask: mask.unwrap_or(0),
            sinks: sinks.unwrap_or(0),
            page_table: page_table.unwrap_or(0),
            key_counts: key_counts.unwrap_or(0),
            results: if splits > 1 { at.scratch + planned.results } else { at.output },
            statistics: at.scratch + planned.statistics,
            ..planned
        };
        let geometry = Geometry { grid: self.grid, block: self.tiling.threads, shared_bytes: 0 };
        stream.launch(&self.tiling.kernel(), geometry, &params)?;
        if splits == 1 {
            return Ok(());
        }
        let merge = MergeParams {
            sums: params.results,
            statistics: params.statistics,
            results: at.output,
            splits,
            width: params.values.width,
        };
        stream.launch(&merge_kernel(), blocks(self.result_rows, MAX_SPLITS), &merge)
    }
}
