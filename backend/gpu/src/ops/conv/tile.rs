//! The configurations of `ops/conv/tile.cuh`.

use super::*;
use crate::arch::Caps;

/// The warps or wavefronts that compute a tile.
const WARPS: u32 = 4;
/// Eight F16 channels.
pub(super) const VECTOR_BYTES: usize = 16;
/// What the driver keeps of an SM's shared memory for each CTA.
const RESERVED_BYTES: usize = 1 << 10;
const BARRIER_BYTES: usize = 16;
/// The filters whose sums the epilogue holds in shared memory, and the values after each one's.
const PASS_FILTERS: usize = 32;
const SUMS_PADDING: usize = 4;
/// Loading a pixel's values takes as long as multiplying them by about so many filters.
const LOAD_FILTERS: usize = 96;
/// On AMD, moving a value to shared memory is taken to cost as much as so many multiply-adds on matrix cores.
const STAGING_COST: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub pixels: usize,
    pub filters: usize,
    /// The adjacent taps in a K tile.
    pub taps: usize,
}

const fn tile(pixels: usize, filters: usize, taps: usize) -> Tile {
    Tile { pixels, filters, taps }
}

const SMALL: [Tile; 3] = [tile(128, 64, 3), tile(128, 32, 3), tile(128, 64, 1)];
const LARGE_MMA: [Tile; 3] = [tile(128, 128, 3), tile(128, 96, 3), tile(128, 128, 1)];
const LARGE_WGMMA: [Tile; 3] = [tile(192, 128, 3), tile(256, 96, 3), tile(192, 128, 1)];
/// Two stages of each, and its epilogue, fit half of a CU's shared memory. The first gives a wavefront a square of 4 x 4
/// atoms, which takes the fewest loads.
const LARGE_AMD: [Tile; 3] = [tile(256, 64, 3), tile(128, 96, 3), tile(128, 128, 1)];

fn nvidia_only(caps: &Caps, size: usize) -> usize {
    if caps.has_mma_sync() { size } else { 0 }
}

impl Tile {
    pub const MAX_READ_PIXELS: usize = 256 + 2;

    /// Those of which an SM holds two CTAs.
    pub fn all(caps: Caps) -> impl Iterator<Item = Self> {
        let large = match caps {
            Caps { wgmma: true, .. } => LARGE_WGMMA,
            _ if caps.has_mma_sync() => LARGE_MMA,
            _ => LARGE_AMD,
        };
        large.into_iter().chain(SMALL).filter(move |tile| tile.stages(&caps) >= 2)
    }

    /// The blocks of 16 channels in a K tile.
    pub fn blocks(&self) -> usize {
        if self.taps == 1 { 2 } else { 1 }
    }

    /// The relative time that a CTA takes.
    pub fn cost(&self, caps: &Caps) -> usize {
        let loads = if caps.has_mma_sync() {
            LOAD_FILTERS * self.pixels
        } else {
            STAGING_COST * (self.pixels / self.taps + self.filters)
        };
        self.pixels * self.filters + loads
    }

    fn stage_bytes(&self, caps: &Caps) -> usize {
        let vectors = (self.pixels + self.taps - 1).next_multiple_of(8) + self.taps * self.filters;
        2 * self.blocks() * vectors * VECTOR_BYTES + nvidia_only(caps, BARRIER_BYTES)
    }

    fn stages(&self, caps: &Caps) -> usize {
        let useful = match caps {
            Caps { wgmma: true, .. } => 8,
            Caps { cp_async: true, .. } => 4,
            _ => 2,
        };
        ((caps.shared_bytes - nvidia_only(caps, RESERVED_BYTES)) / 2 / self.stage_bytes(caps)).min(useful)
    }

    pub fn geometry(&self, caps: &Caps, tiles: usize) -> Geometry {
        let sums = PASS_FILTERS * (self.pixels + nvidia_only(caps, SUMS_PADDING)) * size_of::<f32>();
        let shared_bytes = count(sums.max(self.stages(caps) * self.stage_bytes(caps)));
        // With wgmma, the producer is a second warpgroup.
        let warps = if caps.wgmma { 2 * WARPS } else { WARPS };
        Geometry { shared_bytes, ..blocks(tiles, warps * caps.wave_size) }
    }

    pub fn kernel(&self, caps: &Caps) -> Kernel {
        let macros = [
            ("TILE_PIXELS", self.pixels),
            ("TILE_FILTERS", self.filters),
            ("TILE_TAPS", self.taps),
            ("STAGES", self.stages(caps)),
        ];
        let file = if caps.wgmma { "conv_wgmma" } else { "conv_mma" };
        Kernel::new(file, macros.map(|(name, value)| (name, count(value))).to_vec())
    }
}
