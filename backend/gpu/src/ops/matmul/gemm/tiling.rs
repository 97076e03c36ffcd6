//! Which tiles cover a product, and how their work is dealt to the card's blocks.

use gyre_ops::{DType, TensorDesc};

use super::staging::STEP;
use crate::arch::DeviceProps;
use crate::arch::Target;
use crate::jit::Kernel;
use crate::ops::formats::{ANY_BLOCK, BLOCK_FORMATS};
use crate::ops::matmul::layout::Layout;
use crate::ops::{WARP, count};

const WARPGROUP: u32 = 128;
/// Warpgroups that multiply.
const CONSUMERS: u32 = 2;
/// Rows of weights in each half of a tile.
pub(super) const HALF: u32 = 64;
/// Hopper's tiles, by their rows of activations.
const HOPPER_ROWS: [u32; 3] = [64, 128, 256];
const MMA_ROWS: u32 = 64;
const MMA_BLOCKS_PER_MULTIPROCESSOR: u32 = 2;
/// The formats that have Hopper kernels of their own. The others share one.
const COMMON_TYPES: [DType; 2] = [DType::Q4_K, DType::Q6_K];

fn common_formats() -> impl Iterator<Item = u32> {
    BLOCK_FORMATS
        .into_iter()
        .filter(|(dtype, _)| COMMON_TYPES.contains(dtype))
        .map(|(_, format)| format.number)
}

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    let tiling = |is_hopper, rows| Tiling { is_hopper, rows, is_gated: false, blocks: 1 };
    let hopper = HOPPER_ROWS.into_iter().filter(|_| target.caps().wgmma).flat_map(|rows| {
        common_formats().chain([ANY_BLOCK]).map(move |format| tiling(true, rows).kernel(format))
    });
    hopper.chain([tiling(false, MMA_ROWS).kernel(ANY_BLOCK)]).collect()
}

/// A launch's blocks, and the tiles at the end of which each block gets a few steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Dealing {
    pub blocks: u32,
    pub tiles: u32,
    pub steps: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    is_hopper: bool,
    /// Of activations in a tile.
    pub rows: u32,
    is_gated: bool,
    /// That the card runs at once.
    blocks: u32,
}

impl Tiling {
    /// `matrices` are those with results of their own.
    pub fn choose(
        props: &DeviceProps,
        layout: &Layout,
        matrices: &[TensorDesc],
        is_gated: bool,
        is_hopper: bool,
    ) -> Self {
        let blocks = props.sm_count;
        if !is_hopper {
            return Self {
                is_hopper,
                rows: MMA_ROWS,
                is_gated,
                blocks: blocks * MMA_BLOCKS_PER_MULTIPROCESSOR,
            };
        }
        let (rows, steps) = (layout.product.rows, layout.product.depth.div_ceil(count(STEP)));
        let cost = |tiling: &Self| {
            if layout.has_experts {
                // An expert's last tile is partly empty.
                let tiles = rows / tiling.rows + rows.min(layout.product.planes) * 2 / 3;
                return u64::from(tiles) * u64::from(tiling.step_time());
            }
            let tiles = rows.div_ceil(tiling.rows) * count(tiling.column_tiles(matrices));
            tiling.time(tiling.deal(tiles, steps), tiles, steps)
        };
        let tilings = HOPPER_ROWS.map(|rows| Self { is_hopper, rows, is_gated, blocks });
        tilings.into_iter().min_by_key(cost).expect("there are tilings")
    }

    pub fn kernel(self, format: u32) -> Kernel {
        let has_own = self.is_hopper && common_formats().any(|common| common == format);
        let defines = vec![
            ("FORMAT", if has_own { format } else { ANY_BLOCK }),
            ("TILE_ROWS", self.rows),
            ("CHAIN_STEPS", self.chain_steps()),
        ];
        Kernel::new(if self.is_hopper { "gemm_wgmma" } else { "gemm_mma" }, defines)
    }

    /// The most steps that the matrix cores sum in one go, so that a result drifts by less than 1e-5 of the largest.
    /// Those before Hopper's round more often, and keep fewer bits.
    pub fn chain_steps(self) -> u32 {
        if self.is_hopper { 28 } else { 16 }
    }

    pub fn threads(self) -> u32 {
        (CONSUMERS + u32::from(self.is_hopper)) * WARPGROUP
    }

    pub fn column_tiles(self, matrices: &[TensorDesc]) -> usize {
        let width = HALF * if self.is_gated { 1 } else { 2 };
        matrices.iter().map(|weights| weights.shape()[1].div_ceil(width as usize)).sum()
    }

    /// One for each warp that multiplies.
    pub fn flags(self) -> usize {
        (self.blocks * CONSUMERS * WARPGROUP / WARP) as usize
    }

    /// A tile of sums for each block.
    pub fn partial_bytes(self) -> usize {
        (4 * self.blocks * 2 * HALF * self.rows) as usize
    }

    /// For a number of tiles that only the card knows.
    pub fn whole_tiles(self) -> Dealing {
        Dealing { blocks: self.blocks, tiles: 0, steps: 0 }
    }

    /// The quickest way to run `tiles` tiles of `steps` steps.
    pub fn deal(self, tiles: u32, steps: u32) -> Dealing {
        let whole = Dealing { blocks: self.blocks.min(tiles), tiles: 0, steps: 0 };
        let left = tiles % self.blocks;
        let fewest = (left * steps).div_ceil(self.blocks).max(1);
        let dealings = (fewest..steps.min(4 * fewest + 4)).filter(|_| left > 0).map(|share| Dealing {
            blocks: if left < tiles { self.blocks } else { (left * steps).div_ceil(share) },
            tiles: left,
            steps: share,
        });
        [whole]
            .into_iter()
            .chain(dealings)
            .min_by_key(|&dealing| self.time(dealing, tiles, steps))
            .unwrap_or(whole)
    }

    /// These times are in nanoseconds, fitted to an H100.
    fn step_time(self) -> u32 {
        600 + 17 * self.rows / 2
    }

    fn time(self, dealing: Dealing, tiles: u32, steps: u32) -> u64 {
        let (step, store, exchange) = (self.step_time(), 20 * self.rows, 250 + 10 * self.rows);
        let waves = (tiles - dealing.tiles).div_ceil(self.blocks);
        let whole = u64::from(waves) * u64::from(steps * step + store);
        if dealing.tiles == 0 {
            return whole;
        }
        let givers = (steps - 1) / dealing.steps;
        whole + u64::from(dealing.steps * step + store + (givers + 2) * exchange)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tiles_that_leave_many_blocks_idle_are_dealt_out() {
        let deal = |rows, tiles, steps| {
            Tiling { is_hopper: true, rows, is_gated: false, blocks: 132 }.deal(tiles, steps)
        };
        assert_eq!(deal(128, 128, 16), Dealing { blocks: 128, tiles: 0, steps: 0 });
        assert_eq!(deal(256, 264, 16), Dealing { blocks: 132, tiles: 0, steps: 0 });
        assert_eq!(deal(256, 64, 56), Dealing { blocks: 128, tiles: 64, steps: 28 });
        assert_eq!(deal(256, 448, 16), Dealing { blocks: 132, tiles: 52, steps: 8 });
    }
}
