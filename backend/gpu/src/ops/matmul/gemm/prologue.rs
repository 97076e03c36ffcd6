//! What packs activations as `packed_rows.cuh` describes: launches before the GEMM, or for a small batch the GEMM itself.

use super::*;
use crate::ops::args::{GemmParams, GemmPrologueParams, Matmul, PackedRows, Packing, UnpackedRows};
use crate::ops::matmul::problem::{Layout, Pass, address};
use crate::ops::moe::sort::{self, ExpertSort, ROW_GRANULE};

pub(super) const K_TILE: usize = 256;
const ROW_INFO_BYTES: usize = 8;
const VALUES_PER_THREAD: u32 = 32;
const MAX_THREADS: u32 = 448;

fn kernel(mainloop: Mainloop) -> Kernel {
    let defines = [("QUANTIZES", mainloop.is_int8().into()), ("USES_MMA", mainloop.uses_mma().into())];
    Kernel::new("gemm_prologue", defines.into_iter().chain(mainloop.group_define()).collect())
}

pub(super) fn catalog(mainloop: Mainloop) -> Vec<Kernel> {
    vec![kernel(mainloop), sort::kernel()]
}

pub(super) struct Prologue {
    /// With offsets in place of the addresses in scratch.
    params: GemmPrologueParams,
    sort: Option<ExpertSort>,
    /// None if the GEMM packs the rows.
    kernel: Option<Kernel>,
}

impl Prologue {
    /// `epsilon` is the norm's.
    pub fn new(
        layout: &Layout,
        activations: &TensorDesc,
        epsilon: Option<f32>,
        tiling: Tiling,
        scratch: &mut Scratch,
    ) -> Result<Self, Refusal> {
        let Matmul { expert_ids, m, k, planes: experts, .. } = layout.matmul;
        let sort =
            layout.has_experts.then(|| ExpertSort::plan(m, experts, tiling.m, scratch).positions_only());
        let capacity = sort.map_or(layout.pass_groups * m.next_multiple_of(ROW_GRANULE) as usize, |sort| {
            sort.max_positions(m) as usize
        });
        let params = GemmPrologueParams {
            unpacked: UnpackedRows {
                rows: FlatRows::of("the activations", activations)?,
                norm_weights: 0,
                epsilon: epsilon.unwrap_or(0.0),
                k,
            },
            packed: PackedRows {
                subtiles: scratch.reserve(capacity * tiling.mainloop.row_bytes(activations)),
                infos: scratch.reserve(capacity * ROW_INFO_BYTES),
                capacity: capacity as u64,
            },
            slots: expert_ids.slots,
            inputs: expert_ids.inputs,
            ..Zeroable::zeroed()
        };
        let is_in_gemm =
            sort.is_none() && layout.groups == 1 && activations.rows() <= tiling.packed_rows() as usize;
        Ok(Self { params, sort, kernel: (!is_in_gemm).then(|| kernel(tiling.mainloop)) })
    }

    pub fn kernels(&self) -> impl Iterator<Item = Kernel> {
        self.sort.map(|_| sort::kernel()).into_iter().chain(self.kernel.clone())
    }

    /// Points `gemm` at the packed rows, and returns what it must do to pack them. `counter` is in zeroed memory.
    pub fn launch(
        &self,
        stream: &mut dyn Dispatch,
        pass: &Pass,
        inputs: &Inputs<'_, u64>,
        [scratch, counter]: [u64; 2],
        is_hazard_free: bool,
        gemm: &mut GemmParams,
    ) -> Result<Packing, Error> {
        let sort = |sort: ExpertSort| sort.launch(stream, pass.matmul.expert_ids, pass.matmul.m, scratch);
        let sorted = self.sort.map(sort).transpose()?.unwrap_or(Zeroable::zeroed());
        let PackedRows { subtiles, infos, capacity } = self.params.packed;
        gemm.packed = PackedRows { subtiles: scratch + subtiles, infos: scratch + infos, capacity };
        (gemm.row_tiles, gemm.row_tile_count) = (sorted.tiles, sorted.tile_count);
        let unpacked = UnpackedRows {
            rows: self.params.unpacked.rows.at(*inputs.activations, pass.inputs.start),
            norm_weights: address(inputs.norm_weights),
            ..self.params.unpacked
        };
        let is_hazard_free = is_hazard_free.into();
        let Some(kernel) = &self.kernel else {
            return Ok(Packing { unpacked, counter, rows: pass.matmul.m, is_hazard_free });
        };
        let params = GemmPrologueParams {
            unpacked,
            packed: gemm.packed,
            row_positions: sorted.positions,
            group_rows: pass.matmul.m,
            is_hazard_free,
            ..self.params
        };
        let threads = unpacked.k.div_ceil(VALUES_PER_THREAD).next_multiple_of(WARP).min(MAX_THREADS);
        stream.launch(kernel, blocks(pass.inputs.len(), threads), &params).map(|()| Zeroable::zeroed())
    }
}
