//! The configurations that the INT8 product kernels can be compiled in.

use crate::jit::Kernel;
use crate::ops::WARP;

/// Warps in a block of either matrix-vector kernel.
pub(crate) const GEMV_WARPS: u32 = 4;
/// The bytes of each row in one stage of the Hopper kernel.
pub(super) const WGMMA_DEPTH: u32 = 128;

/// A kernel with its own parameters, which its source explains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each field is a macro of the kernel")]
pub enum Engine {
    Matvec { chunks: u32 },
    Dp4a { aligned: bool },
    Mma { depth: u32, stages: u32, warp_rows: u32, warp_columns: u32, aligned: bool },
    Wgmma { stages: u32, cluster: u32 },
}

/// A kernel, and the part of the result that one of its blocks computes at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// The kernel.
    pub engine: Engine,
    /// Rows in a tile.
    pub rows: u32,
    /// Columns in a tile.
    pub columns: u32,
}

impl Tiling {
    pub(super) fn kernel(&self) -> Kernel {
        let tile = [("TILE_ROWS", self.rows), ("TILE_COLUMNS", self.columns)];
        let (file, defines) = match self.engine {
            Engine::Matvec { chunks } => (
                "int8_gemv",
                vec![("ROWS", self.rows), ("COLUMNS", self.columns / GEMV_WARPS), ("CHUNKS", chunks)],
            ),
            Engine::Dp4a { aligned } => ("int8_dp4a", [&tile[..], &[("ALIGNED", aligned.into())]].concat()),
            Engine::Mma { depth, stages, warp_rows, warp_columns, aligned } => {
                let own = [
                    ("TILE_DEPTH", depth),
                    ("STAGES", stages),
                    ("WARP_ROWS", warp_rows),
                    ("WARP_COLUMNS", warp_columns),
                    ("ALIGNED", aligned.into()),
                ];
                ("int8_mma", [&tile[..], &own].concat())
            }
            Engine::Wgmma { stages, cluster } => {
                ("int8_wgmma", [tile, [("STAGES", stages), ("CLUSTER", cluster)]].concat())
            }
        };
        Kernel::new(file, defines)
    }

    pub(super) fn threads(&self) -> u32 {
        match self.engine {
            Engine::Matvec { .. } => GEMV_WARPS * WARP,
            Engine::Dp4a { .. } => 256,
            Engine::Mma { warp_rows, warp_columns, .. } => {
                (self.rows / warp_rows) * (self.columns / warp_columns) * WARP
            }
            Engine::Wgmma { .. } => 384,
        }
    }

    /// Dynamic shared memory.
    pub(super) fn shared_bytes(&self) -> u32 {
        let lines = self.rows + self.columns;
        match self.engine {
            Engine::Matvec { .. } | Engine::Dp4a { .. } => 0,
            Engine::Mma { depth, stages, .. } => stages * lines * depth,
            // Each stage has two barriers, and each of two consumers a scale and a bias for each column.
            Engine::Wgmma { stages, .. } => stages * (lines * WGMMA_DEPTH + 16) + 16 * self.columns,
        }
    }

    /// Blocks that work on tiles above each other, and start together.
    pub(super) fn cluster(&self) -> u32 {
        if let Engine::Wgmma { cluster, .. } = self.engine { cluster } else { 1 }
    }

    /// How many clusters' tiles cover a result.
    pub(super) fn tiles(&self, rows: usize, columns: usize) -> usize {
        rows.div_ceil((self.rows * self.cluster()) as usize) * columns.div_ceil(self.columns as usize)
    }
}
