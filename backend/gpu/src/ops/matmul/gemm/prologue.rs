//! The launches that pack activations as `packed_rows.cuh` describes.

use super::*;
use crate::ops::args::{GemmParams, GemmPrologueParams, Matmul, PackedRows};
use crate::ops::matmul::problem::{Layout, Pass, address};
use crate::ops::moe::sort::{self, ExpertSort, ROW_GRANULE};

pub(super) const K_TILE: usize = 256;
const ROW_INFO_BYTES: usize = 8;
const VALUES_PER_THREAD: u32 = 32;
const MAX_THREADS: u32 = 448;
const CTA_CLEARED_BYTES: usize = 24 << 10;
const KERNEL: Kernel = Kernel::new("gemm_prologue", Vec::new());

pub(super) fn catalog() -> Vec<Kernel> {
    vec![KERNEL, sort::kernel()]
}

/// Of one packed row.
pub(super) fn row_bytes(activations: &TensorDesc) -> usize {
    2 * activations.width().next_multiple_of(K_TILE)
}

pub(super) struct Prologue {
    /// With offsets in place of the addresses in scratch.
    params: GemmPrologueParams,
    sort: Option<ExpertSort>,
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
        let sort =
            layout.has_experts.then(|| ExpertSort::plan(m, experts, tile_size, scratch).positions_only());
        let capacity = sort.map_or(layout.pass_groups * m.next_multiple_of(ROW_GRANULE) as usize, |sort| {
            sort.max_positions(m) as usize
        });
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
        Ok(Self { params, sort })
    }

    pub fn kernels(&self) -> impl Iterator<Item = Kernel> {
        self.sort.map(|_| sort::kernel()).into_iter().chain([KERNEL])
    }

    /// Points `gemm` at the packed rows, and clears the bytes that tell its CTAs of stream-K partials.
    pub fn launch(
        &self,
        stream: &mut dyn Dispatch,
        pass: &Pass,
        inputs: &Inputs<'_, u64>,
        scratch: u64,
        ((cleared, cleared_bytes), is_hazard_free): ((u64, usize), bool),
        gemm: &mut GemmParams,
    ) -> Result<(), Error> {
        let sort = |sort: ExpertSort| sort.launch(stream, pass.matmul.expert_ids, pass.matmul.m, scratch);
        let sorted = self.sort.map(sort).transpose()?.unwrap_or(Zeroable::zeroed());
        let PackedRows { subtiles, infos, capacity } = self.params.packed;
        gemm.packed = PackedRows { subtiles: scratch + subtiles, infos: scratch + infos, capacity };
        (gemm.row_tiles, gemm.row_tile_count) = (sorted.tiles, sorted.tile_count);
        let params = GemmPrologueParams {
            rows: self.params.rows.at(*inputs.activations, pass.inputs.start),
            packed: gemm.packed,
            norm_weights: address(inputs.norm_weights),
            row_positions: sorted.positions,
            cleared,
            cleared_vectors: count(cleared_bytes / 16),
            row_count: count(pass.inputs.len()),
            group_rows: pass.matmul.m,
            is_hazard_free: is_hazard_free.into(),
            ..self.params
        };
        let threads = params.k.div_ceil(VALUES_PER_THREAD).next_multiple_of(WARP).min(MAX_THREADS);
        stream.launch(
            &KERNEL,
            blocks(pass.inputs.len() + cleared_bytes.div_ceil(CTA_CLEARED_BYTES), threads),
            &params,
        )
    }
}
