//! Four-bit weights in an INT8 layer. The GEMV expands them in registers. Any other kernel reads them from scratch, where
//! `int4_expand` has put them as INT8.

use gyre_ops::four_bit::GROUP;

use super::*;
use crate::arch::{Int8Kernel, Int8Tiling};
use crate::ops::args::{Codebook, Int4ExpandParams};

pub(super) const EXPAND: Kernel = Kernel::new("int4_expand", Vec::new());
const THREADS: u32 = 256;
const GROUPS_PER_THREAD: usize = 8;
/// It holds Flux 2's largest matrix. With the activations, it stays within the 512 MiB that stable-diffusion.cpp leaves
/// to a backend's scratch.
const MAX_EXPANDED_BYTES: usize = 384 << 20;
/// Each is for up to its M, the smallest first. A CTA takes enough columns to repay its table of levels.
const GEMVS: [Int8Tiling; 2] = [
    Int8Tiling { kernel: Int8Kernel::Gemv { vectors: 4 }, m: 1, n: 16 },
    Int8Tiling { kernel: Int8Kernel::Gemv { vectors: 2 }, m: 4, n: 16 },
];

pub(super) fn catalog() -> impl Iterator<Item = Kernel> {
    GEMVS.into_iter().filter_map(|it| Some(gemv(it.m as usize, GROUP)?.kernel)).chain([EXPAND])
}

/// For `m` rows of quants that are aligned to 16 bytes, if they are few enough.
pub(super) fn gemv(m: usize, k: usize) -> Option<Gemm> {
    let mut gemv = Gemm::new(GEMVS.into_iter().find(|it| m <= it.m as usize)?, k, 1);
    gemv.kernel.defines.push(("FOUR_BITS", 1));
    Some(gemv)
}

impl Codebook {
    pub(super) fn of(layer: &Layer<u64>) -> Self {
        layer
            .codebook
            .map_or(Self::zeroed(), |it| Self { entries: it.entries, relative_scales: it.relative_scales })
    }
}

/// The launch of `int4_expand`.
#[derive(Clone, Copy)]
pub(super) struct Expansion {
    groups: usize,
    /// In scratch.
    offset: u64,
}

impl Expansion {
    /// For so many `weights`.
    pub fn plan(weights: usize, scratch: &mut Scratch) -> Result<Self, Refusal> {
        check_limits([("the number of four-bit weights", weights, MAX_EXPANDED_BYTES)])?;
        Ok(Self { groups: weights / GROUP, offset: scratch.reserve(weights) })
    }

    /// Gives the layer the expanded weights in place of its own.
    pub fn launch(
        self,
        stream: &mut dyn Dispatch,
        layer: &mut Layer<u64>,
        scratch: u64,
    ) -> Result<(), Error> {
        let params = Int4ExpandParams {
            nibbles: layer.weights[0],
            codebook: Codebook::of(layer),
            weights: scratch + self.offset,
            groups: count(self.groups),
            ..Zeroable::zeroed()
        };
        layer.weights[0] = params.weights;
        stream.launch(
            &EXPAND,
            blocks(self.groups.div_ceil(THREADS as usize * GROUPS_PER_THREAD), THREADS),
            &params,
        )
    }
}
