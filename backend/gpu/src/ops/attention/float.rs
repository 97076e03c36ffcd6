//! The F32 kernel, which takes every layer on every card.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;

use super::{Aids, Engine, Layer, MAX_SPLITS, Needs, Work};
use crate::arch::DeviceProps;
use crate::jit::Kernel;
use crate::ops::count;
use crate::ops::dispatch::Dispatch;
use crate::runtime::stream::Geometry;

const TILE_KEYS: usize = 64;
/// Values of a result in a slice.
const SLICE: usize = 64;
/// Lanes that share their rows.
const LANES: u32 = 16;

/// The kernel's macros, which its source explains.
#[derive(Clone, Copy)]
struct Tiling {
    threads: u32,
    blocks: u32,
    lane_rows: u32,
    value_slices: u32,
    float_mask: bool,
}

const SHORT: Tiling = Tiling { threads: 128, blocks: 4, lane_rows: 1, value_slices: 4, float_mask: false };
const TALL: Tiling = Tiling { threads: 256, blocks: 2, lane_rows: 4, value_slices: 2, float_mask: false };
const TALL_AND_WIDE: Tiling = Tiling { blocks: 1, value_slices: 4, ..TALL };
const FLOAT_MASK: Tiling = Tiling { float_mask: true, ..TALL };

impl Tiling {
    fn choose(work: &Work) -> Self {
        if work.has_float_mask() {
            FLOAT_MASK
        } else if work.rows() <= 2 * SHORT.rows() {
            SHORT
        } else if work.sizes.value_width <= TALL.columns() {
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
            ("FLOAT_MASK", self.float_mask.into()),
        ];
        Kernel::new("attention_f32", defines)
    }
}

pub fn catalog() -> Vec<Kernel> {
    [SHORT, TALL, TALL_AND_WIDE, FLOAT_MASK].map(Tiling::kernel).into()
}

/// Which rows of the mask ask for their tiles to be run. With no data, all do.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Marks {
    pub data: u64,
    pub strides: [u64; 3],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    layer: Layer,
    marks: Marks,
}

pub struct Floats {
    tiling: Tiling,
    /// Tiles of rows, splits of the keys, and parts of the values.
    grid: [usize; 3],
}

impl Floats {
    pub fn plan(props: &DeviceProps, work: &Work) -> Self {
        let tiling = Tiling::choose(work);
        let (tiles, parts) = (work.tiles(tiling.rows()), work.sizes.value_width.div_ceil(tiling.columns()));
        // Splits fill the card once. That also bounds their scratch.
        let room = (props.sm_count * tiling.blocks) as usize / (tiles * parts);
        // The merge takes scores as powers of two, and an F32 mask can make those overflow.
        let most = if tiling.float_mask { 1 } else { MAX_SPLITS };
        let splits = room.min(work.keys().div_ceil(TILE_KEYS)).clamp(1, most);
        Self { tiling, grid: [tiles, splits, parts] }
    }

    pub fn launch_marked(&self, stream: &mut dyn Dispatch, layer: Layer, marks: Marks) -> Result<(), Error> {
        let geometry = Geometry { grid: self.grid.map(count), block: self.tiling.threads, shared_bytes: 0 };
        stream.launch(&self.kernel(), geometry, &Params { layer, marks })
    }
}

impl Engine for Floats {
    fn kernel(&self) -> Kernel {
        self.tiling.kernel()
    }

    fn needs(&self) -> Needs {
        Needs { tile_rows: self.tiling.rows(), splits: self.grid[1], ..Needs::default() }
    }

    fn launch(&self, stream: &mut dyn Dispatch, layer: Layer, _: Aids) -> Result<(), Error> {
        self.launch_marked(stream, layer, Marks::zeroed())
    }
}
