//! The F32 GEMM for a small N and a large K, such as an expert router's. A BLAS is no faster there, and calling it
//! would cut a replayed CUDA graph in two at every layer.

use super::*;
use crate::ops::args::{FloatMatmulParams, RowFormat};
use crate::ops::matmul::MatmulCandidate;
use crate::ops::matmul::problem::{Layout, boxed};

const THREADS: u32 = 512;
const TILE_M: u32 = 16;
const TILE_N: u32 = 32;
const MAX_N: usize = 512;
/// A smaller K does not repay the reduction across lanes.
const MIN_K: usize = 1024;
/// Multiply-adds. Beyond this, larger tiles fill a card too, and load less.
const MAX_WORK: usize = 1 << 29;

const KERNEL: Kernel = Kernel::new("gemm_skinny", Vec::new());

pub const CANDIDATE: MatmulCandidate = MatmulCandidate {
    requires: |_| true,
    kernels: |_| vec![KERNEL],
    plan: |_, signature| boxed(SkinnyGemm::plan(signature)?),
};

struct SkinnyGemm {
    layout: Layout,
    weights: RowFormat,
    activations: FlatRows,
}

impl SkinnyGemm {
    fn plan(signature: &Signature) -> Result<Option<Self>, Refusal> {
        let (Op::MatMul, operands @ [weights, activations]) = (signature.op(), signature.inputs()) else {
            return Ok(None);
        };
        let is_plain = |desc: &TensorDesc| {
            desc.dtype() == DType::F32
                && desc.shape()[2..] == [1, 1]
                && has_aligned_rows(desc, 16)
                && u32::try_from(desc.span()).is_ok()
        };
        let suits = operands.iter().all(is_plain)
            && weights.rows() <= MAX_N
            && weights.width() >= MIN_K
            && weights.width().is_multiple_of(4)
            && activations.rows() > TILE_M as usize
            && weights.values().saturating_mul(activations.rows()) <= MAX_WORK;
        if !suits {
            return Ok(None);
        }
        Ok(Some(Self {
            layout: Layout::of(operands, 0)?,
            weights: RowFormat::of("the weights", weights)?,
            activations: FlatRows::of("the activations", activations)?,
        }))
    }
}

impl Launcher for SkinnyGemm {
    fn kernels(&self) -> Vec<Kernel> {
        vec![KERNEL]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        self.layout.passes(at.inputs[0], None, at.outputs[0]).try_for_each(|pass| {
            let (matmul, activations) = (pass.matmul, self.activations.at(at.inputs[1], pass.inputs.start));
            let grid = [matmul.m.div_ceil(TILE_M), matmul.n.div_ceil(TILE_N), 1];
            let params = FloatMatmulParams { matmul, weights: self.weights, activations };
            stream.launch(&KERNEL, Geometry { grid, block: THREADS, shared_bytes: 0 }, &params)
        })
    }
}
