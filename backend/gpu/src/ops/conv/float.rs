//! The F32 kernel, which takes every convolution on every card.

use super::*;
use crate::ops::args::{ConvF32Params, WindowAxis};

const THREADS: u32 = 256;
/// A CTA tile has this many output channels, and this many pixels.
const TILE: usize = 64;
/// The most tiles in one launch.
const PASS_TILES: usize = 1 << 22;

const KERNEL: Kernel = Kernel::new("conv_f32", Vec::new());

pub(super) const CANDIDATE: ConvCandidate = ConvCandidate {
    requires: |_| true,
    kernels: |_| vec![KERNEL],
    plan: |_, problem| Ok(Some(Box::new(ConvF32::plan(problem)))),
};

/// Holds the kernel's argument, complete but for its addresses.
struct ConvF32(ConvF32Params);

impl ConvF32 {
    fn plan(Problem { patches, weight_type, out_channels }: &Problem) -> Self {
        Self(ConvF32Params {
            pixels: (patches.per_image() * patches.images) as u64,
            horizontal: WindowAxis::new(patches, 0),
            vertical: WindowAxis::new(patches, 1),
            channels: count(patches.channels),
            out_channels: count(*out_channels),
            weight_type: Element::of(*weight_type) as u32,
            ..Zeroable::zeroed()
        })
    }
}

impl Launcher for ConvF32 {
    fn kernels(&self) -> Vec<Kernel> {
        vec![KERNEL]
    }

    fn is_slower_than_its_parts(&self) -> bool {
        true
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let bias = at.inputs.get(2).copied().unwrap_or(0);
        let params =
            ConvF32Params { weights: at.inputs[0], x: at.inputs[1], bias, results: at.outputs[0], ..self.0 };
        let tiles = (params.pixels as usize).div_ceil(TILE) * (params.out_channels as usize).div_ceil(TILE);
        passes(tiles, PASS_TILES).try_for_each(|tiles| {
            let params = ConvF32Params { first: tiles.start as u64, ..params };
            stream.launch(&KERNEL, blocks(tiles.len(), THREADS), &params)
        })
    }
}
