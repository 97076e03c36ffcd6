//! A small square F32 matrix times a few tokens' heads, such as the Hadamard rotations around a quantized KV cache.

use super::*;
use crate::ops::args::GemvSquareParams;
use crate::ops::matmul::MatmulCandidate;
use crate::ops::matmul::problem::boxed;

const THREADS: u32 = 256;
/// A CTA's results.
const ROWS: usize = 4;
const COLUMNS: usize = 32;
/// No head is wider.
const MAX_SIDE: usize = 512;
/// Each CTA reads its weights again, so beyond this many multiply-adds a GEMM is faster.
const MAX_PRODUCTS: usize = 1 << 24;
const KERNEL: Kernel = Kernel::new("gemv_square", Vec::new());

pub const CANDIDATE: MatmulCandidate = MatmulCandidate {
    requires: |_| true,
    kernels: |_| vec![KERNEL],
    plan: |_, signature| boxed(SquareGemv::plan(signature)),
};

struct SquareGemv {
    geometry: Geometry,
    /// Without the addresses.
    params: GemvSquareParams,
}

impl SquareGemv {
    fn plan(signature: &Signature) -> Option<Self> {
        let Decode { inputs, activation_stride, .. } =
            Decode::of(signature).filter(|_| signature.op() == Op::MatMul)?;
        let (weights, rows) = (&inputs.weights[0], inputs.activations.rows());
        let side = weights.width();
        let suits = weights.dtype() == DType::F32
            && has_aligned_rows(weights, 16)
            && weights.rows() == side
            && side.is_multiple_of(COLUMNS)
            && side <= MAX_SIDE
            && rows <= MAX_PRODUCTS / (side * side);
        suits.then(|| Self {
            geometry: Geometry {
                grid: [rows.div_ceil(ROWS), side / COLUMNS, 1].map(count),
                block: THREADS,
                shared_bytes: 0,
            },
            params: GemvSquareParams {
                weight_stride: weights.strides()[1] as u64,
                activation_stride,
                rows: count(rows),
                width: count(side),
                ..Zeroable::zeroed()
            },
        })
    }
}

impl Launcher for SquareGemv {
    fn kernels(&self) -> Vec<Kernel> {
        vec![KERNEL]
    }

    fn pdl_inputs(&self) -> &[usize] {
        &[0]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let params = GemvSquareParams {
            weights: at.inputs[0],
            activations: at.inputs[1],
            results: at.outputs[0],
            is_hazard_free: at.neighbours.is_hazard_free.into(),
            ..self.params
        };
        stream.launch(&KERNEL, self.geometry, &params)
    }
}
