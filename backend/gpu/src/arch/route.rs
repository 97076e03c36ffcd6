//! Selects the kernel for INT8 GEMMs, as a pure function of the card, the libraries found and the user's preference.

use std::fmt;

use crate::arch::{Target, Vendor};

/// Which INT8 GEMM the user asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Int8Preference {
    /// The best for the card.
    #[default]
    Auto,
    /// Our tensor-core kernels.
    Tensor,
    /// The vendor's library.
    Blas,
    /// Our tiled dot-product kernel, which every card can run.
    Dp4a,
}

/// What runs an INT8 GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Int8Route {
    /// Hopper's warpgroup MMA.
    Wgmma,
    /// The MMA atom: `mma.sync` from Turing on, and WMMA or MFMA on AMD.
    Mma,
    /// The card's [`BlasLibrary`].
    Blas,
    /// DP4A on NVIDIA, `sdot4` or `sudot4` on AMD.
    Dp4a,
}

impl fmt::Display for Int8Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Wgmma => "wgmma",
            Self::Mma => "mma",
            Self::Blas => "blas",
            Self::Dp4a => "dp4a",
        })
    }
}

/// A vendor's library of GEMMs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlasLibrary {
    /// For NVIDIA cards.
    CublasLt,
    /// For AMD cards with matrix cores.
    HipblasLt,
    /// For RDNA2 and RDNA3.
    Rocblas,
}

impl fmt::Display for BlasLibrary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::CublasLt => "cuBLASLt",
            Self::HipblasLt => "hipBLASLt",
            Self::Rocblas => "rocBLAS",
        })
    }
}

/// The outcome of [`choose`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// What runs INT8 GEMMs.
    pub route: Int8Route,
    /// The best kernel of ours that the preference allows.
    pub own_route: Int8Route,
    /// False if the card or the libraries lack what was asked for, so that `route` is the automatic one.
    pub as_asked: bool,
}

/// Chooses the route. `found` lists the libraries that loaded and have kernels for the card.
pub fn choose(target: &Target, found: &[BlasLibrary], preference: Int8Preference) -> Choice {
    let caps = target.caps();
    let tensor = if caps.wgmma { Some(Int8Route::Wgmma) } else { caps.mma.map(|_| Int8Route::Mma) };
    let blas = caps.blas.iter().any(|library| found.contains(library)).then_some(Int8Route::Blas);
    let automatic = match target.vendor() {
        // Our kernels apply the scales in their epilogue, where cuBLASLt needs a second pass over its output.
        Vendor::Nvidia => tensor,
        // Ours have not been timed on AMD, so they displace the BLAS only where `gyre tune` finds them faster.
        Vendor::Amd => blas.or(tensor),
    }
    .unwrap_or(Int8Route::Dp4a);
    let asked = match preference {
        Int8Preference::Auto => Some(automatic),
        Int8Preference::Tensor => tensor,
        Int8Preference::Blas => blas,
        Int8Preference::Dp4a => Some(Int8Route::Dp4a),
    };
    let route = asked.unwrap_or(automatic);
    let own_route = if route == Int8Route::Blas { tensor.unwrap_or(Int8Route::Dp4a) } else { route };
    Choice { route, own_route, as_asked: asked.is_some() }
}

#[cfg(test)]
mod tests {
    use super::BlasLibrary::{CublasLt, HipblasLt, Rocblas};
    use super::Int8Route::{Blas, Dp4a, Mma, Wgmma};
    use super::*;

    const ALL: &[BlasLibrary] = &[CublasLt, HipblasLt, Rocblas];
    const RDNA2: &str = "gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036";
    const MATRIX_CORES: &str = "gfx90a gfx942:sramecc+:xnack- gfx950 gfx1100 gfx1151 gfx1200 gfx1201";

    #[test]
    fn each_card_gets_its_route() {
        // The routes for auto, tensor and blas, where None falls back to auto; then what backs the BLAS up.
        for (cards, found, auto, tensor, blas, backup) in [
            ("sm_61 sm_70", ALL, Dp4a, None, Some(Blas), Dp4a),
            ("sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120 sm_121", ALL, Mma, Some(Mma), Some(Blas), Mma),
            ("sm_90a", ALL, Wgmma, Some(Wgmma), Some(Blas), Wgmma),
            ("sm_90a", &[], Wgmma, Some(Wgmma), None, Wgmma),
            (RDNA2, &[Rocblas], Blas, None, Some(Blas), Dp4a),
            (RDNA2, &[HipblasLt], Dp4a, None, None, Dp4a),
            (MATRIX_CORES, &[HipblasLt], Blas, Some(Mma), Some(Blas), Mma),
            ("gfx1100 gfx1102 gfx1151", &[Rocblas], Blas, Some(Mma), Some(Blas), Mma),
            ("gfx90a gfx942 gfx950 gfx1200 gfx1201", &[Rocblas], Mma, Some(Mma), None, Mma),
            ("gfx908", &[HipblasLt], Blas, None, Some(Blas), Dp4a),
            ("gfx900 gfx906 gfx90c gfx1010 gfx1012 gfx9999", ALL, Dp4a, None, None, Dp4a),
        ] {
            for card in cards.split(' ') {
                for (preference, asked) in [
                    (Int8Preference::Auto, Some(auto)),
                    (Int8Preference::Tensor, tensor),
                    (Int8Preference::Blas, blas),
                    (Int8Preference::Dp4a, Some(Dp4a)),
                ] {
                    let route = asked.unwrap_or(auto);
                    let own_route = if route == Blas { backup } else { route };
                    let expected = Choice { route, own_route, as_asked: asked.is_some() };
                    let chosen = choose(&card.parse().unwrap(), found, preference);
                    assert_eq!(chosen, expected, "{card} with {found:?}, asked for {preference:?}");
                }
            }
        }
    }

    #[test]
    fn a_cap_puts_hopper_on_a_lower_tier() {
        for (cap, route) in [(80, Mma), (75, Mma), (61, Dp4a)] {
            let target = "sm_90a".parse::<Target>().unwrap().capped(Some(cap));
            assert_eq!(choose(&target, ALL, Int8Preference::Auto).route, route);
        }
    }
}
