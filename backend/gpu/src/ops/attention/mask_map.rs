//! The look at a mask that lets the main kernel skip its hidden tiles and ignore those of zeros.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;

use super::{Layer, Work};
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::formats::has_aligned_rows;
use crate::ops::{Scratch, blocks, count};

pub const PATCH_KEYS: usize = 128;
/// Bounds the scratch. It is a mask of 8,192 queries in groups of 4 by 2 million keys.
const MAX_PATCHES: usize = 1 << 22;
const THREADS: u32 = 128;

pub fn kernel() -> Kernel {
    Kernel::new("attention_mask_map", Vec::new())
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    layer: Layer,
    findings: [u64; 2],
    tile_rows: u32,
    unused: u32,
}

#[derive(Clone, Copy)]
pub struct Survey {
    patches: usize,
    tile_rows: usize,
    /// Where in scratch the patches' kinds go, and their keys' bits.
    offsets: [u64; 2],
}

fn patches(work: &Work, tile_rows: usize) -> usize {
    let volumes = work.inputs.mask.map_or(0, |mask| mask.shape()[3]);
    work.sizes.positions.div_ceil(PATCH_KEYS) * work.rows().div_ceil(tile_rows) * volumes
}

impl Survey {
    pub fn is_possible(work: &Work, tile_rows: usize) -> bool {
        work.inputs.mask.is_some_and(|mask| {
            mask.shape()[2] == 1 && mask.width().is_multiple_of(8) && has_aligned_rows(&mask, 16)
        }) && patches(work, tile_rows) <= MAX_PATCHES
    }

    pub fn plan(work: &Work, tile_rows: usize, scratch: &mut Scratch) -> Self {
        let patches = patches(work, tile_rows);
        Self {
            patches,
            tile_rows,
            offsets: [1, PATCH_KEYS / 8].map(|bytes| scratch.reserve(patches * bytes)),
        }
    }

    /// Returns the addresses of its findings.
    pub fn launch(self, stream: &mut dyn Dispatch, layer: Layer, scratch: u64) -> Result<[u64; 2], Error> {
        let findings = self.offsets.map(|offset| scratch + offset);
        let params = Params { layer, findings, tile_rows: count(self.tile_rows), unused: 0 };
        stream.launch(&kernel(), blocks(self.patches, THREADS), &params).map(|()| findings)
    }
}
