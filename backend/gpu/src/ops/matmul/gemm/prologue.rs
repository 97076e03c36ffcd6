//! The launches that pack activations as `packed_rows.cuh` describes.

use bytemuck::Zeroable;
use gyre_graph::Error;
use gyre_ops::linear::Inputs;
use gyre_ops::{Refusal, TensorDesc};

use crate::jit::Kernel;
use crate::ops::args::{FlatRows, GemmParams, GemmPrologueParams, Matmul, MoeSortParams, PackedRows};
use crate::ops::dispatch::Dispatch;
use crate::ops::matmul::problem::{Layout, MAX_EXPERTS, Pass, address};
use crate::ops::{Scratch, WARP, blocks, count};

pub(super) const K_TILE: usize = 256;
const ROW_INFO_BYTES: usize = 8;
const ROW_GRANULE: u32 = 8;
const ROW_TILE_BYTES: usize = 16;
const VALUES_PER_THREAD: u32 = 32;
const MAX_THREADS: u32 = 448;
const SORT_THREADS: u32 = 1024;
const KERNEL: Kernel = Kernel::new("gemm_prologue", Vec::new());

fn sort_kernel() -> Kernel {
    Kernel::new("moe_sort", vec![("MAX_EXPERTS", count(MAX_EXPERTS))])
}

pub(super) fn catalog() -> Vec<Kernel> {
    vec![KERNEL, sort_kernel()]
}

/// Of one packed row.
pub(super) fn row_bytes(activations: &TensorDesc) -> usize {
    2 * activations.width().next_multiple_of(K_TILE)
}

/// Both have offsets in place of the addresses in scratch.
pub(super) struct Prologue {
    params: GemmPrologueParams,
    sort: Option<MoeSortParams>,
}

impl Prologue {
    /// `epsilon` is the norm's.
    pub fn new(
        layout: &Layout,
        activations: &TensorDesc,
        epsilon: Option<f32>,
        tile_size: u32,
        scratch: &mut Scratch,
    ) -> Result<Self, Refusal> {
        let Matmul { expert_ids, m, k, planes: experts, .. } = layout.matmul;
        // Each expert, and the rows with none, may end in a partial granule and a partial tile.
        let ends = if layout.has_experts { m.min(experts + 1) } else { 1 };
        let capacity = ((m + ends * (ROW_GRANULE - 1)) / ROW_GRANULE * ROW_GRANULE) as usize;
        let params = GemmPrologueParams {
            rows: FlatRows::of("the activations", activations)?,
            packed: PackedRows {
                subtiles: scratch.reserve(capacity * row_bytes(activations)),
                infos: scratch.reserve(capacity * ROW_INFO_BYTES),
                capacity: capacity as u64,
            },
            epsilon: epsilon.unwrap_or(0.0),
            k,
            slots: expert_ids.slots,
            inputs: expert_ids.inputs,
            ..Zeroable::zeroed()
        };
        let sort = layout.has_experts.then(|| MoeSortParams {
            row_positions: scratch.reserve(4 * m as usize),
            tiles: scratch.reserve(ROW_TILE_BYTES * (m / tile_size + ends) as usize),
            tile_count: scratch.reserve(4),
            experts,
            tile_size,
            ..Zeroable::zeroed()
        });
        Ok(Self { params, sort })
    }

    pub fn kernels(&self) -> impl Iterator<Item = Kernel> {
        self.sort.map(|_| sort_kernel()).into_iter().chain([KERNEL])
    }

    /// Points `gemm` at the packed rows, and clears the first `flag_count` of its stream-K flags.
    pub fn launch(
        &self,
        stream: &mut dyn Dispatch,
        pass: &Pass,
        inputs: &Inputs<'_, u64>,
        scratch: u64,
        flag_count: usize,
        gemm: &mut GemmParams,
    ) -> Result<(), Error> {
        let mut sort = MoeSortParams::zeroed();
        if let Some(planned) = self.sort {
            sort = MoeSortParams {
                expert_ids: pass.matmul.expert_ids,
                row_positions: scratch + planned.row_positions,
                tiles: scratch + planned.tiles,
                tile_count: scratch + planned.tile_count,
                rows: pass.matmul.m,
                ..planned
            };
            stream.launch(&sort_kernel(), blocks(1, SORT_THREADS), &sort)?;
        }
        let PackedRows { subtiles, infos, capacity } = self.params.packed;
        gemm.packed = PackedRows { subtiles: scratch + subtiles, infos: scratch + infos, capacity };
        (gemm.row_tiles, gemm.row_tile_count) = (sort.tiles, sort.tile_count);
        let params = GemmPrologueParams {
            rows: self.params.rows.at(*inputs.activations, pass.inputs.start),
            packed: gemm.packed,
            norm_weights: address(inputs.norm_weights),
            row_positions: sort.row_positions,
            flags: gemm.flags,
            flag_count: count(flag_count),
            ..self.params
        };
        let threads = params.k.div_ceil(VALUES_PER_THREAD).next_multiple_of(WARP).min(MAX_THREADS);
        stream.launch(&KERNEL, blocks(pass.inputs.len(), threads), &params)
    }
}
