//! What planners assume of a card family's speed. Only the H100 has been measured. The other tables
//! start from its own, and differ by published rates.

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

/// A GGUF GEMM's nanoseconds by the tile's M. Only their ratios matter.
#[derive(Debug)]
pub(crate) struct GemmCosts {
    pub k_tile: fn(u32) -> u32,
    pub epilogue: fn(u32) -> u32,
    /// For each stream-K partial.
    pub partial: fn(u32) -> u32,
}

/// The clocks that a quarter of an SM, or one of AMD's SIMDs, takes for the instructions of 32 lanes.
#[derive(Debug)]
pub(crate) struct Clocks {
    /// For 16 x 8 x 32 multiply-adds. Those of F16 have F32 sums.
    pub int8_mma: u32,
    pub f16_mma: u32,
    pub fma: u32,
    /// Whether FMAs go on during an MMA.
    pub overlaps: bool,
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
    pub(crate) f16_gemm: GemmCosts,
    pub(crate) int8_mma_gemm: GemmCosts,
    pub(crate) int8_dp4a_gemm: GemmCosts,
    /// The CTAs of `gemm_mma` and of `gemm_int8` that an SM holds.
    pub(crate) f16_gemm_ctas: u32,
    pub(crate) int8_gemm_ctas: u32,
    pub(crate) clocks: Clocks,
    /// How long a GEMV's pipeline stage takes to arrive when the memory is just kept busy.
    pub(crate) loaded_latency_ns: usize,
    /// A quarter above the SM clock, so that prefetches leave room for the loads of the running kernel.
    pub(crate) prefetch_megahertz: usize,
    /// The pace of prefetches if the driver does not give the memory's rate.
    pub(crate) prefetch_clocks_per_kib: usize,
}

const fn tiling(kernel: Int8Kernel, m: u32, n: u32, rate: usize) -> (Int8Tiling, usize) {
    (Int8Tiling { kernel, m, n }, rate)
}

const fn mma(k: u32, stages: u32, warp_m: u32, warp_n: u32, aligned: bool) -> Int8Kernel {
    Int8Kernel::Mma { k, stages, warp_m, warp_n, aligned }
}

pub(super) const H100: Tuning = Tuning {
    int8_tilings: &[
        // These two serve only where each CTA has one tile. Their rates count the shorter epilogue.
        tiling(Int8Kernel::Wgmma { stages: 5, cluster: 2, cooperative: true }, 128, 192, 3500),
        tiling(Int8Kernel::Wgmma { stages: 7, cluster: 2, cooperative: true }, 128, 128, 3450),
        tiling(Int8Kernel::Wgmma { stages: 5, cluster: 2, cooperative: false }, 128, 192, 3400),
        tiling(Int8Kernel::Wgmma { stages: 6, cluster: 2, cooperative: false }, 128, 128, 3280),
        tiling(Int8Kernel::Wgmma { stages: 8, cluster: 1, cooperative: false }, 64, 128, 2180),
        tiling(mma(128, 2, 64, 64, true), 128, 256, 2200),
        tiling(mma(64, 3, 64, 64, true), 128, 128, 2000),
        tiling(mma(64, 4, 32, 32, true), 32, 128, 1140),
        tiling(mma(64, 2, 32, 32, false), 64, 128, 400),
        tiling(Int8Kernel::Dp4a { aligned: true }, 128, 128, 250),
        tiling(Int8Kernel::Dp4a { aligned: true }, 32, 128, 205),
        tiling(Int8Kernel::Dp4a { aligned: false }, 64, 64, 100),
    ],
    int8_split_cycles: 4000,
    int8_split_bytes_per_cycle: 600,
    f16_gemm: GemmCosts { k_tile: |m| 600 + 17 * m / 2, epilogue: |m| 20 * m, partial: |m| 250 + 10 * m },
    int8_mma_gemm: GemmCosts {
        k_tile: |m| 1050 + 22 * m,
        epilogue: |m| 400 + 20 * m,
        partial: |m| 250 + 10 * m,
    },
    int8_dp4a_gemm: GemmCosts {
        k_tile: |m| 1200 + 83 * m,
        epilogue: |m| 400 + 25 * m,
        partial: |m| 250 + 10 * m,
    },
    f16_gemm_ctas: 2,
    int8_gemm_ctas: 1,
    clocks: Clocks { int8_mma: 6, f16_mma: 12, fma: 1, overlaps: true },
    loaded_latency_ns: 1380,
    prefetch_megahertz: 2300,
    prefetch_clocks_per_kib: 93,
};

pub(super) const A100: Tuning =
    Tuning { clocks: Clocks { int8_mma: 8, f16_mma: 16, fma: 2, ..H100.clocks }, ..H100 };

/// A GeForce multiplies F16 with F32 sums at a quarter of its INT8 rate.
pub(super) const RTX_30: Tuning =
    Tuning { clocks: Clocks { int8_mma: 16, f16_mma: 64, ..H100.clocks }, ..H100 };

pub(super) const RTX_20: Tuning = Tuning { clocks: Clocks { fma: 2, ..RTX_30.clocks }, ..RTX_30 };

/// RTX 50 has the same rates and clock.
pub(super) const RTX_40: Tuning = Tuning { prefetch_megahertz: 3200, ..RTX_30 };

/// Without asynchronous copies, more than two stages hide no more latency. An SM is a pair of CUs. Cards without matrix cores
/// share this table, or on gfx9 that of CDNA2.
pub(super) const RDNA3: Tuning = Tuning {
    int8_tilings: &[
        tiling(mma(64, 2, 64, 64, true), 128, 256, 2200),
        tiling(mma(64, 2, 64, 32, true), 128, 128, 2000),
        tiling(mma(64, 2, 32, 32, true), 32, 128, 1140),
        tiling(mma(64, 2, 32, 32, false), 64, 128, 400),
        tiling(Int8Kernel::Dp4a { aligned: true }, 128, 128, 250),
        tiling(Int8Kernel::Dp4a { aligned: true }, 32, 128, 205),
        tiling(Int8Kernel::Dp4a { aligned: false }, 64, 64, 100),
    ],
    f16_gemm_ctas: 3,
    int8_gemm_ctas: 2,
    clocks: Clocks { int8_mma: 32, f16_mma: 32, fma: 1, overlaps: false },
    ..H100
};

pub(super) const RDNA4: Tuning =
    Tuning { clocks: Clocks { int8_mma: 8, f16_mma: 16, ..RDNA3.clocks }, ..RDNA3 };

pub(super) const CDNA2: Tuning =
    Tuning { clocks: Clocks { fma: 2, overlaps: true, ..RDNA3.clocks }, int8_gemm_ctas: 1, ..RDNA3 };

pub(super) const CDNA3: Tuning =
    Tuning { clocks: Clocks { int8_mma: 8, f16_mma: 16, ..CDNA2.clocks }, ..CDNA2 };
