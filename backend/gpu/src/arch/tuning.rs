//! What planners assume of a card family's speed. Only the H100 has been measured, so every family has its table.

/// An INT8 kernel with its own parameters, which its source explains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each field is a macro of the kernel")]
pub enum Int8Kernel {
    Gemv { vectors: u32 },
    Dp4a { aligned: bool },
    Mma { k: u32, stages: u32, warp_m: u32, warp_n: u32, aligned: bool },
    Wgmma { stages: u32, cluster: u32, cooperative: bool },
}

/// An INT8 kernel, and the output tile that one of its blocks computes at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Int8Tiling {
    /// The kernel.
    pub kernel: Int8Kernel,
    /// Rows of activations in a tile.
    pub m: u32,
    /// Outputs in a tile.
    pub n: u32,
}

/// One family's table.
#[derive(Debug)]
pub struct Tuning {
    /// The INT8 GEMM's tilings, each with the multiply-adds that an SM does in a cycle, as `cargo run -p gyre-tune`
    /// measures them. Only the ratios among the tilings of one kernel matter.
    pub(crate) int8_tilings: &'static [(Int8Tiling, usize)],
    /// What split-K costs that GEMM: the cycles of a second kernel, and the rate of partial sums through the L2 cache.
    pub(crate) int8_split_cycles: usize,
    pub(crate) int8_split_bytes_per_cycle: usize,
    /// The GGUF GEMM's nanoseconds for a K tile, for a tile's epilogue and for each stream-K partial, by the tile's M.
    pub(crate) gemm_k_tile_ns: fn(u32) -> u32,
    pub(crate) gemm_epilogue_ns: fn(u32) -> u32,
    pub(crate) gemm_partial_ns: fn(u32) -> u32,
    /// How long a GEMV's pipeline stage takes to arrive when the memory is just kept busy.
    pub(crate) loaded_latency_ns: usize,
    /// How much of the next layer's weights a GEMV prefetches from. It takes half of that, which should fill about a
    /// third of the L2 cache.
    pub(crate) prefetched_span: u64,
    /// A quarter above the SM clock, so that prefetches leave room for the loads of the running kernel.
    pub(crate) prefetch_megahertz: usize,
    /// The pace of prefetches if the driver does not give the memory's rate.
    pub(crate) prefetch_clocks_per_kib: usize,
}

const fn tiling(kernel: Int8Kernel, m: u32, n: u32, rate: usize) -> (Int8Tiling, usize) {
    (Int8Tiling { kernel, m, n }, rate)
}

const fn mma(stages: u32, warp_m: u32, warp_n: u32, aligned: bool) -> Int8Kernel {
    Int8Kernel::Mma { k: 64, stages, warp_m, warp_n, aligned }
}

pub(super) const H100: Tuning = Tuning {
    int8_tilings: &[
        // These two serve only where each CTA has one tile. Their rates count the shorter epilogue.
        tiling(Int8Kernel::Wgmma { stages: 5, cluster: 2, cooperative: true }, 128, 192, 3500),
        tiling(Int8Kernel::Wgmma { stages: 7, cluster: 2, cooperative: true }, 128, 128, 3450),
        tiling(Int8Kernel::Wgmma { stages: 5, cluster: 2, cooperative: false }, 128, 192, 3400),
        tiling(Int8Kernel::Wgmma { stages: 6, cluster: 2, cooperative: false }, 128, 128, 3280),
        tiling(Int8Kernel::Wgmma { stages: 8, cluster: 1, cooperative: false }, 64, 128, 2180),
        tiling(mma(3, 64, 64, true), 128, 128, 2000),
        tiling(mma(4, 32, 32, true), 32, 128, 1140),
        tiling(mma(2, 32, 32, false), 64, 128, 400),
        tiling(Int8Kernel::Dp4a { aligned: true }, 128, 128, 250),
        tiling(Int8Kernel::Dp4a { aligned: true }, 32, 128, 205),
        tiling(Int8Kernel::Dp4a { aligned: false }, 64, 64, 100),
    ],
    int8_split_cycles: 4000,
    int8_split_bytes_per_cycle: 600,
    gemm_k_tile_ns: |m| 600 + 17 * m / 2,
    gemm_epilogue_ns: |m| 20 * m,
    gemm_partial_ns: |m| 250 + 10 * m,
    loaded_latency_ns: 1380,
    prefetched_span: 32 << 20,
    prefetch_megahertz: 2300,
    prefetch_clocks_per_kib: 93,
};
