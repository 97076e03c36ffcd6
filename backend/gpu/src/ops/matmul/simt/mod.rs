//! The matmuls that use no tensor cores, and so run on every card: a GEMV for a small M, and a tiled GEMM.

pub mod dp4a;
mod float;

pub(super) use self::dp4a::CANDIDATE as DP4A;
pub(super) use self::float::{CANDIDATE as FLOAT, FloatMatmul};
use super::problem::{GEMV_WARPS, Layout, Pass};
use super::*;
use crate::ops::args::Matmul;
use crate::ops::moe::sort::{self, ExpertSort};

const GEMM_THREADS: u32 = 256;
const TILE_N: u32 = 128;
/// Up to this many rows for each expert, reading the weights again for each row beats mostly empty tiles.
const GEMV_ROWS_PER_EXPERT: u32 = 6;

/// How a kernel covers the outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tiling {
    /// Each warp reads the weights of a few outputs.
    Gemv {
        /// Rows of activations that share the weights.
        m: u32,
        /// A warp's outputs.
        n: u32,
        /// That a lane has in flight for each output.
        loads: u32,
    },
    /// Each CTA multiplies tiles in shared memory.
    Gemm {
        /// Rows of activations in a tile.
        m: u32,
    },
}

impl Tiling {
    /// The choices by rising M, for a lane that has the registers for `loads` loads of weights when M is 1.
    fn all(loads: u32) -> [Self; 4] {
        let gemv = |m, loads: u32| Self::Gemv { m, n: loads.min(4), loads: loads.div_ceil(4) };
        [gemv(1, loads), gemv(4, (loads / 2).max(2)), Self::Gemm { m: 32 }, Self::Gemm { m: 64 }]
    }

    /// Which of the choices suits `layout`.
    fn choice(layout: &Layout) -> usize {
        let Matmul { m, planes, .. } = layout.matmul;
        match if layout.has_experts { m.div_ceil(planes.max(1)) } else { m } {
            ..=GEMV_ROWS_PER_EXPERT if layout.has_experts => 0,
            1 => 0,
            ..=16 if !layout.has_experts => 1,
            ..=48 => 2,
            _ => 3,
        }
    }
}

/// A tiling, with what it needs to run one layout.
struct Schedule {
    tiling: Tiling,
    sort: Option<ExpertSort>,
}

impl Schedule {
    fn new(tiling: Tiling, layout: &Layout, scratch: &mut Scratch) -> Self {
        let Matmul { m: rows, planes: experts, .. } = layout.matmul;
        let sort = match tiling {
            Tiling::Gemm { m } if layout.has_experts => Some(ExpertSort::plan(rows, experts, m, scratch)),
            _ => None,
        };
        Self { tiling, sort }
    }

    fn kernel(&self) -> Option<Kernel> {
        self.sort.map(|_| sort::kernel())
    }

    /// Starts the sort if there is one, and returns how to launch the matmul's kernel.
    fn start(
        &self,
        stream: &mut dyn Dispatch,
        pass: &Pass,
        scratch: u64,
    ) -> Result<(Geometry, Matmul), Error> {
        let mut matmul = pass.matmul;
        let ([across, down], block) = match self.tiling {
            Tiling::Gemv { m, n, .. } => {
                ([matmul.n.div_ceil(GEMV_WARPS * n), matmul.m.div_ceil(m)], GEMV_WARPS * WARP)
            }
            Tiling::Gemm { m } => {
                if let Some(sort) = self.sort {
                    matmul.sorted = sort.launch(stream, matmul.expert_ids, matmul.m, scratch)?;
                }
                let tiles = self.sort.map_or(matmul.m.div_ceil(m), |sort| sort.max_tiles(matmul.m));
                ([count(tiles as usize * matmul.n.div_ceil(TILE_N) as usize), 1], GEMM_THREADS)
            }
        };
        Ok((Geometry { grid: [across, down, pass.groups], block, shared_bytes: 0 }, matmul))
    }
}
