//! The F32 GEMM for a small N and a large K, such as an expert router's. A BLAS is no faster there, and calling it
//! would cut a replayed CUDA graph in two at every layer.

use super::*;
use crate::ops::args::{FloatMatmulParams, Matmul, RowFormat};
use crate::ops::matmul::MatmulCandidate;
use crate::ops::matmul::problem::{Layout, boxed};

const THREADS: u32 = 512;
/// Of a warp's tile.
const SIDE: u32 = 8;
/// The choices for a CTA's tiles down and across, the fewest first.
const CTA_TILES: [[u32; 2]; 3] = [[1, 1], [2, 2], [2, 4]];
pub const MIN_M: usize = 2 * SIDE as usize;
const MAX_N: usize = 512;
/// A smaller K does not repay the reduction across lanes.
const MIN_K: usize = 1024;
/// Multiply-adds. Beyond this, larger tiles fill a card too, and load less.
const MAX_WORK: usize = 1 << 29;

fn kernel([down, across]: [u32; 2]) -> Kernel {
    Kernel::new("gemm_skinny", vec![("TILES_DOWN", down), ("TILES_ACROSS", across)])
}

fn grid(matmul: &Matmul, [down, across]: [u32; 2]) -> [u32; 3] {
    [matmul.m.div_ceil(SIDE * down), matmul.n.div_ceil(SIDE * across), 1]
}

pub const CANDIDATE: MatmulCandidate = MatmulCandidate {
    requires: |_| true,
    kernels: |_| CTA_TILES.map(kernel).into(),
    plan: |props, signature| boxed(SkinnyGemm::plan(props, signature)?),
};

struct SkinnyGemm {
    layout: Layout,
    weights: RowFormat,
    activations: FlatRows,
    tiles: [u32; 2],
    kernel: Kernel,
}

impl SkinnyGemm {
    fn plan(props: &DeviceProps, signature: &Signature) -> Result<Option<Self>, Refusal> {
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
            && activations.rows() >= MIN_M
            && weights.values().saturating_mul(activations.rows()) <= MAX_WORK;
        if !suits {
            return Ok(None);
        }
        let layout = Layout::of(operands, 0)?;
        let is_one_wave =
            |&tiles: &[u32; 2]| grid(&layout.matmul, tiles).into_iter().product::<u32>() <= props.sm_count;
        let tiles = CTA_TILES.into_iter().find(is_one_wave).unwrap_or(CTA_TILES[2]);
        Ok(Some(Self {
            layout,
            weights: RowFormat::of("the weights", weights)?,
            activations: FlatRows::of("the activations", activations)?,
            tiles,
            kernel: kernel(tiles),
        }))
    }
}

impl Launcher for SkinnyGemm {
    fn kernels(&self) -> Vec<Kernel> {
        vec![self.kernel.clone()]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        self.layout.passes(at.inputs[0], None, at.outputs[0]).try_for_each(|pass| {
            let (matmul, activations) = (pass.matmul, self.activations.at(at.inputs[1], pass.inputs.start));
            let (grid, params) =
                (grid(&matmul, self.tiles), FloatMatmulParams { matmul, weights: self.weights, activations });
            stream.launch(&self.kernel, Geometry { grid, block: THREADS, shared_bytes: 0 }, &params)
        })
    }
}
