//! The launches that bring activations into the form of `ops/matmul/prologue/packed_rows.cuh`.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::linear::Inputs;
use gyre_ops::{Refusal, TensorDesc};

use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::formats::FlatRows;
use crate::ops::matmul::layout::{Layout, MAX_EXPERTS, MoeTopK, Pass, Product};
use crate::ops::{Scratch, WARP, blocks, count};

/// Inputs that a product unpacks at once.
pub(super) const STEP: usize = 256;
const PLACE_BYTES: usize = 8;
const PLACE_GRANULE: u32 = 8;
const ROW_TILE_BYTES: usize = 16;
const VALUES_PER_THREAD: u32 = 32;
const MOST_THREADS: u32 = 448;
const SORT_THREADS: u32 = 1024;

fn stage_kernel() -> Kernel {
    Kernel::new("gemm_prologue", Vec::new())
}

fn sort_kernel() -> Kernel {
    Kernel::new("moe_sort", vec![("MAX_EXPERTS", count(MAX_EXPERTS))])
}

pub(super) fn catalog() -> Vec<Kernel> {
    vec![stage_kernel(), sort_kernel()]
}

/// Of one staged row.
pub(super) fn row_bytes(activations: &TensorDesc) -> usize {
    2 * activations.width().next_multiple_of(STEP)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct StagedRows {
    slices: u64,
    places: u64,
    place_count: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StageParams {
    rows: FlatRows,
    staged: StagedRows,
    norm_weights: u64,
    row_places: u64,
    flags: u64,
    epsilon: f32,
    flag_count: u32,
    depth: u32,
    slots: u32,
    inputs: u32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SortParams {
    routing: MoeTopK,
    row_places: u64,
    tiles: u64,
    tile_count: u64,
    rows: u32,
    experts: u32,
    tile_size: u32,
    unused: u32,
}

/// What a product reads. The last two are null without experts.
pub(super) struct Staged {
    pub staged: StagedRows,
    pub row_tiles: u64,
    pub row_tile_count: u64,
}

/// Both have offsets in place of the addresses in scratch.
pub(super) struct Staging {
    stage: StageParams,
    sort: Option<SortParams>,
}

impl Staging {
    /// `epsilon` is the norm's.
    pub fn new(
        layout: &Layout,
        activations: &TensorDesc,
        epsilon: Option<f32>,
        tile_size: u32,
        scratch: &mut Scratch,
    ) -> Result<Self, Refusal> {
        let Product { routing, rows, depth, planes: experts, .. } = layout.product;
        // Each expert, and the rows with none, may end in a partial granule and a partial tile.
        let ends = if layout.has_experts { rows.min(experts + 1) } else { 1 };
        let places = ((rows + ends * (PLACE_GRANULE - 1)) / PLACE_GRANULE * PLACE_GRANULE) as usize;
        let stage = StageParams {
            rows: FlatRows::of("the activations", activations)?,
            staged: StagedRows {
                slices: scratch.reserve(places * row_bytes(activations)),
                places: scratch.reserve(places * PLACE_BYTES),
                place_count: places as u64,
            },
            epsilon: epsilon.unwrap_or(0.0),
            depth,
            slots: routing.slots,
            inputs: routing.inputs,
            ..StageParams::zeroed()
        };
        let sort = layout.has_experts.then(|| SortParams {
            row_places: scratch.reserve(4 * rows as usize),
            tiles: scratch.reserve(ROW_TILE_BYTES * (rows / tile_size + ends) as usize),
            tile_count: scratch.reserve(4),
            experts,
            tile_size,
            ..SortParams::zeroed()
        });
        Ok(Self { stage, sort })
    }

    pub fn kernels(&self) -> impl Iterator<Item = Kernel> {
        self.sort.map(|_| sort_kernel()).into_iter().chain([stage_kernel()])
    }

    /// It also clears the product's flags, of which it gets the address and the count.
    pub fn launch(
        &self,
        stream: &mut dyn Dispatch,
        pass: &Pass,
        inputs: &Inputs<'_, u64>,
        scratch: u64,
        (flags, flag_count): (u64, usize),
    ) -> Result<Staged, Error> {
        let mut sort = SortParams::zeroed();
        if let Some(planned) = self.sort {
            sort = SortParams {
                routing: pass.product.routing,
                row_places: scratch + planned.row_places,
                tiles: scratch + planned.tiles,
                tile_count: scratch + planned.tile_count,
                rows: pass.product.rows,
                ..planned
            };
            stream.launch(&sort_kernel(), blocks(1, SORT_THREADS), &sort)?;
        }
        let StagedRows { slices, places, place_count } = self.stage.staged;
        let staged = StagedRows { slices: scratch + slices, places: scratch + places, place_count };
        let stage = StageParams {
            rows: self.stage.rows.at(*inputs.activations, pass.inputs.start),
            staged,
            norm_weights: inputs.norm_weights.copied().unwrap_or(0),
            row_places: sort.row_places,
            flags,
            flag_count: count(flag_count),
            ..self.stage
        };
        let threads = stage.depth.div_ceil(VALUES_PER_THREAD).next_multiple_of(WARP).min(MOST_THREADS);
        stream.launch(&stage_kernel(), blocks(pass.inputs.len(), threads), &stage)?;
        Ok(Staged { staged, row_tiles: sort.tiles, row_tile_count: sort.tile_count })
    }
}
