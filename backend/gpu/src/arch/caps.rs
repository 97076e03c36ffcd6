//! The card families, and what each can do. Planners and kernels ask for a capability, and never for a family.

use super::route::BlasLibrary::{self, CublasLt, HipblasLt, Rocblas};
use super::tuning::{self, Tuning};

/// Which warp-level MMA instructions a card has. `kernels/arch/mma.cuh` has an atom for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mma {
    /// `mma.sync` m16n8k8 for F16 and m8n8k16 for INT8.
    Turing = 1,
    /// `mma.sync` m16n8k16 for F16 and BF16, and m16n8k32 for INT8.
    Ampere,
    /// WMMA 16 x 16 x 16, for which each half of a wavefront holds both operands whole.
    Rdna3,
    /// WMMA 16 x 16 x 16.
    Rdna4,
    /// MFMA 16 x 16 x 16, which takes subnormal operands for zeros.
    Cdna2,
    /// MFMA 16 x 16 x 16, and 16 x 16 x 32 for INT8.
    Cdna3,
}

/// What kernels may use.
#[derive(Clone, Copy, Debug)]
pub struct Caps {
    /// Lanes in a warp or wavefront. The code object fixes it, so this is the compiler's default.
    pub wave_size: u32,
    /// The most shared memory that a block may take.
    pub shared_bytes: usize,
    /// How many compute units the driver counts as one multiprocessor. RDNA's come in pairs.
    pub compute_units: usize,
    /// None without tensor cores or matrix cores, or if no atom exists for them.
    pub mma: Option<Mma>,
    /// A dot product of two pairs of F16 values, with an F32 sum.
    pub dot2: bool,
    /// Whether it gets the fused GEMMs, whose stream-K passes partial sums between blocks. AMD's cards without `v_dot4` do not.
    pub stream_k: bool,
    /// Whether a block may wait for an earlier one. AMD's cards do not promise to start blocks in order.
    pub blocks_wait: bool,
    /// Asynchronous copies from global to shared memory.
    pub cp_async: bool,
    /// Programmatic dependent launch: a kernel may start before the previous one ends.
    pub pdl: bool,
    /// The tensor memory accelerator, with its bulk copies and mbarriers.
    pub tma: bool,
    /// Thread block clusters and distributed shared memory.
    pub clusters: bool,
    /// Warpgroup MMA.
    pub wgmma: bool,
    /// The libraries that may be called, best first.
    pub blas: &'static [BlasLibrary],
    /// What planners assume of its speed.
    pub tuning: &'static Tuning,
}

impl Caps {
    /// Whether its MMA instructions take BF16.
    pub fn has_bf16_mma(&self) -> bool {
        self.mma >= Some(Mma::Ampere)
    }

    /// Whether it has MMA instructions that keep subnormal F16 operands, as which small weights may be dequantized.
    pub fn has_exact_f16_mma(&self) -> bool {
        self.mma.is_some_and(|mma| mma != Mma::Cdna2)
    }

    /// Whether its atom is NVIDIA's, whose fragments the GEMVs and a few other kernels build by hand.
    pub fn has_mma_sync(&self) -> bool {
        matches!(self.mma, Some(Mma::Turing | Mma::Ampere))
    }

    /// Whether it can run the kernels of `other`, given the shared memory.
    pub(super) fn has_features_of(&self, other: &Self) -> bool {
        let features = |caps: &Self| [caps.cp_async, caps.pdl, caps.tma, caps.clusters, caps.wgmma];
        self.mma >= other.mma && features(self).into_iter().zip(features(other)).all(|(own, its)| own >= its)
    }

    /// The macros through which kernels see it.
    pub(crate) fn macros(&self) -> [(&'static str, u32); 8] {
        [
            ("GYRE_WAVE", self.wave_size),
            ("GYRE_MMA", self.mma.map_or(0, |mma| mma as u32)),
            ("GYRE_BLOCKS_WAIT", self.blocks_wait.into()),
            ("GYRE_CP_ASYNC", self.cp_async.into()),
            ("GYRE_PDL", self.pdl.into()),
            ("GYRE_TMA", self.tma.into()),
            ("GYRE_CLUSTERS", self.clusters.into()),
            ("GYRE_WGMMA", self.wgmma.into()),
        ]
    }
}

const PASCAL: Caps = Caps {
    wave_size: 32,
    shared_bytes: 48 << 10,
    compute_units: 1,
    mma: None,
    dot2: false,
    stream_k: true,
    blocks_wait: true,
    cp_async: false,
    pdl: false,
    tma: false,
    clusters: false,
    wgmma: false,
    blas: &[CublasLt],
    tuning: &tuning::RTX_20,
};
const TURING: Caps = Caps { shared_bytes: 64 << 10, mma: Some(Mma::Turing), ..PASCAL };
const AMPERE: Caps = Caps {
    shared_bytes: 99 << 10,
    mma: Some(Mma::Ampere),
    cp_async: true,
    tuning: &tuning::RTX_30,
    ..TURING
};
const ADA: Caps = Caps { tuning: &tuning::RTX_40, ..AMPERE };
const BLACKWELL: Caps = Caps { pdl: true, tma: true, ..ADA };
const HOPPER: Caps =
    Caps { shared_bytes: 227 << 10, clusters: true, wgmma: true, tuning: &tuning::H100, ..BLACKWELL };

const RDNA: Caps = Caps {
    shared_bytes: 64 << 10,
    compute_units: 2,
    blocks_wait: false,
    blas: &[],
    tuning: &tuning::RDNA3,
    ..PASCAL
};
const GCN: Caps = Caps { wave_size: 64, compute_units: 1, tuning: &tuning::CDNA2, ..RDNA };

/// By compute capability, such as 86. `is_specific` is the `a` in `sm_90a`.
pub(super) fn nvidia(level: u32, is_specific: bool) -> Caps {
    match level {
        ..75 => PASCAL,
        75..80 => TURING,
        80 | 87 => Caps { shared_bytes: 163 << 10, tuning: &tuning::A100, ..AMPERE },
        81..89 => AMPERE,
        89 => ADA,
        90 if is_specific => HOPPER,
        90 | 100 | 103 => Caps { shared_bytes: HOPPER.shared_bytes, tuning: HOPPER.tuning, ..BLACKWELL },
        _ => BLACKWELL,
    }
}

/// By the major, minor and stepping numbers of a `gfx` name.
pub(super) fn amd(version: (u32, u32, u32)) -> Caps {
    let caps = amd_family(version);
    let dot2 = caps.mma.is_some() || matches!(version, (9, 0, 6 | 8) | (10, 1, 1 | 2) | (10, 3, _));
    Caps { dot2, ..caps }
}

fn amd_family(version: (u32, u32, u32)) -> Caps {
    match version {
        // CDNA1, whose matrix instructions have no atom.
        (9, 0, 0x8) => Caps { blas: &[HipblasLt], ..GCN },
        (9, 0, 0xa) => Caps { mma: Some(Mma::Cdna2), blas: &[HipblasLt], ..GCN },
        // CDNA4 has CDNA3's instructions too.
        (9, 4 | 5, _) => Caps { mma: Some(Mma::Cdna3), tuning: &tuning::CDNA3, blas: &[HipblasLt], ..GCN },
        // Vega 20.
        (9, 0, 6) => GCN,
        (..=9, ..) => Caps { stream_k: false, ..GCN },
        (10, 1, 1 | 2) => RDNA,
        // RDNA2, on which hipBLASLt has no kernels and has been seen to crash.
        (10, 3, 0..=6) => Caps { blas: &[Rocblas], ..RDNA },
        // RDNA3 and 3.5, of whose targets hipBLASLt has only some.
        (11, 0 | 5, _) => Caps { mma: Some(Mma::Rdna3), blas: &[HipblasLt, Rocblas], ..RDNA },
        (12, 0, _) => Caps { mma: Some(Mma::Rdna4), tuning: &tuning::RDNA4, blas: &[HipblasLt], ..RDNA },
        _ => Caps { stream_k: false, ..RDNA },
    }
}
