//! The GEMM's mainloops, and the kernels of each.

use super::prologue::K_TILE;
use super::*;
use crate::arch::{Caps, GemmCosts, Tuning};
use crate::ops::matmul::streaming::has_int8_gemm;

/// The commonest mix, that of Q, K and V in a Q4_K_M file. It has kernels of its own, with a mainloop for each format.
const PAIR: &[DType] = &[DType::Q4_K, DType::Q6_K];

/// The formats that have F16 GEMMs of their own on AMD. Only those have the registers for the tall tile.
const COMMON: &[DType] = {
    use DType::*;
    &[Q8_0, Q4_0, Q4_K, Q5_K, Q6_K, IQ4_XS, MXFP4]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mainloop {
    /// These two dequantize the weights to F16.
    F16Wgmma,
    F16Mma,
    /// It quantizes the activations, and multiplies on tensor cores or by DP4A.
    Int8 {
        uses_mma: bool,
    },
    /// The same kernel on tensor cores, for W4A8.
    W4a8 {
        group: u32,
    },
}

impl Mainloop {
    pub fn is_int8(self) -> bool {
        matches!(self, Self::Int8 { .. } | Self::W4a8 { .. })
    }

    pub fn uses_mma(self) -> bool {
        self != Self::Int8 { uses_mma: false }
    }

    /// What the prologue and the GEMM must both know of W4A8.
    pub fn group_define(self) -> Option<(&'static str, u32)> {
        if let Self::W4a8 { group } = self { Some(("W4A8_GROUP", group)) } else { None }
    }

    /// The sets of formats that have a kernel with tiles of `m` rows, the narrowest first. With wgmma, a kernel for one
    /// format is up to half again as fast as the shared one.
    pub fn format_sets(self, caps: &Caps, m: u32) -> Vec<&'static [DType]> {
        match self {
            Self::F16Mma if caps.has_mma_sync() => formats::sets(DType::FP8).collect(),
            Self::F16Mma if m > 64 => COMMON.chunks(1).chain([PAIR]).collect(),
            Self::F16Mma => formats::sets(&[DType::FP8, COMMON].concat()).collect(),
            Self::F16Wgmma => {
                let own = [DType::BLOCKS, DType::FP8].concat();
                let mut sets: Vec<_> = formats::sets(&own).chain((m <= 64).then_some(PAIR)).collect();
                sets.sort_by_key(|set| set.len());
                sets
            }
            Self::W4a8 { .. } => vec![&[]],
            Self::Int8 { uses_mma } => {
                let fits = |set: &&'static [DType]| int8::Stages::fit(caps, uses_mma, m, set).is_some();
                DType::BLOCKS
                    .chunks(1)
                    .filter(|set| has_int8_gemm(set[0]))
                    .chain([PAIR])
                    .filter(fits)
                    .collect()
            }
        }
    }

    /// The choices for a tile's M. Without cp.async, loads take the registers that the tallest needs.
    pub fn tile_sizes(self, caps: &Caps) -> &'static [u32] {
        match self {
            Self::F16Wgmma => &[16, 32, 64, 128, 256],
            // A CU of CDNA has the shared memory for only one CTA with the taller.
            Self::F16Mma if caps.has_mma_sync() || caps.wave_size > WARP => &[64],
            Self::F16Mma => &[64, 128],
            Self::Int8 { .. } if caps.cp_async => &[16, 32, 64, 128],
            Self::Int8 { .. } if caps.blocks_wait => &[16, 32, 64],
            // AMD's mainloops skip the rows that a tile lacks, and with more rows an F16 GEMM has fewer instructions.
            Self::Int8 { .. } if caps.has_exact_f16_mma() => &[32],
            Self::Int8 { .. } => &[32, 64],
            Self::W4a8 { .. } if caps.cp_async => &[32, 128],
            Self::W4a8 { .. } => &[32, 64],
        }
    }

    pub fn ctas_per_sm(self, tuning: &Tuning) -> u32 {
        match self {
            Self::F16Wgmma => 1,
            Self::F16Mma => tuning.f16_gemm_ctas,
            Self::Int8 { .. } | Self::W4a8 { .. } => tuning.int8_gemm_ctas,
        }
    }

    /// The most K tiles that the tensor cores accumulate at once, so that a result drifts by less than 1e-5 of the
    /// largest. `mma.sync` rounds more often than wgmma, and keeps fewer bits. AMD's matrix cores round to nearest.
    pub fn promotion_interval(self, caps: &Caps) -> u32 {
        match self {
            Self::F16Wgmma => 28,
            Self::F16Mma if caps.has_mma_sync() => 16,
            _ => u32::MAX,
        }
    }

    /// Of one packed row of activations.
    pub fn row_bytes(self, activations: &TensorDesc) -> usize {
        activations.width().div_ceil(K_TILE) * if self.is_int8() { int8::ROW_BYTES } else { 2 * K_TILE }
    }

    pub fn costs(self, tuning: &'static Tuning) -> &'static GemmCosts {
        match self {
            Self::F16Wgmma | Self::F16Mma => &tuning.f16_gemm,
            Self::Int8 { uses_mma: true } | Self::W4a8 { .. } => &tuning.int8_mma_gemm,
            Self::Int8 { uses_mma: false } => &tuning.int8_dp4a_gemm,
        }
    }

    /// For one of the [`Self::format_sets`], with the dynamic shared memory of the INT8 kernel.
    pub fn kernel(self, caps: &Caps, m: u32, formats: &'static [DType]) -> (Kernel, usize) {
        let mut defines = vec![("TILE_M", m)];
        let interval = self.promotion_interval(caps);
        defines.extend((interval < u32::MAX).then_some(("PROMOTION_INTERVAL", interval)));
        let file = match self {
            Self::F16Wgmma => {
                defines.push(("STAGE_SUBTILES", tma::stage_subtiles(m)));
                "gemm_wgmma"
            }
            Self::F16Mma => "gemm_mma",
            Self::Int8 { .. } | Self::W4a8 { .. } => {
                let stages = int8::Stages::fit(caps, self.uses_mma(), m, formats).expect("the set fits");
                let (mut kernel, shared_bytes) = stages.kernel();
                kernel.defines.extend(self.group_define());
                return (kernel, shared_bytes);
            }
        };
        (Kernel::new(file, defines).taking(formats), 0)
    }

    pub fn catalog(self, target: &Target) -> Vec<Kernel> {
        let caps = target.caps();
        let of_size =
            |&m| self.format_sets(&caps, m).into_iter().map(move |set| self.kernel(&caps, m, set).0);
        prologue::catalog(self).into_iter().chain(self.tile_sizes(&caps).iter().flat_map(of_size)).collect()
    }
}
