//! The F32 kernel, which takes every convolution but a fused one on every card.

use super::*;
use crate::ops::args::{ConvF32Params, ConvOperand, ConvResults, WindowAxis};

const THREADS: u32 = 256;
/// A CTA tile has this many filters, and this many pixels.
const TILE: usize = 64;
/// The most tiles in one launch.
const PASS_TILES: usize = 1 << 22;

const KERNEL: Kernel = Kernel::new("conv_f32", Vec::new());

pub(super) const CANDIDATE: ConvCandidate = ConvCandidate {
    requires: |_| true,
    kernels: |_| vec![KERNEL],
    plan: |_, Problem { gemm, signature, .. }| {
        let is_fused = matches!(signature.op(), Op::FusedConvolution(_));
        Ok((!is_fused).then(|| Box::new(ConvF32(*gemm)) as _))
    },
};

struct ConvF32(ImplicitGemm);

impl Launcher for ConvF32 {
    fn kernels(&self) -> Vec<Kernel> {
        vec![KERNEL]
    }

    fn is_slower_than_its_parts(&self) -> bool {
        true
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let gemm @ ImplicitGemm { patches, .. } = &self.0;
        let pixels = patches.per_image() * patches.images;
        let params = ConvF32Params {
            weights: ConvOperand::filters(gemm, at.inputs[0]),
            x: ConvOperand::images(patches, at.inputs[1]),
            bias: at.inputs.get(2).copied().unwrap_or(0),
            results: ConvResults::new(gemm, at.outputs[0], [0; 3]),
            first: 0,
            pixels: pixels as u64,
            axes: [0, 1, 2].map(|axis| WindowAxis::new(patches, axis)),
            channels: count(patches.channels),
            filters: count(gemm.filters()),
        };
        passes(pixels.div_ceil(TILE) * gemm.filters().div_ceil(TILE), PASS_TILES).try_for_each(|tiles| {
            let params = ConvF32Params { first: tiles.start as u64, ..params };
            stream.launch(&KERNEL, blocks(tiles.len(), THREADS), &params)
        })
    }
}
