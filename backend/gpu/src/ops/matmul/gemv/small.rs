//! The GEMV of a small F32 matrix, such as an expert router's, with a CTA for each result.

use super::*;
use crate::ops::args::GemvSmallParams;
use crate::ops::matmul::MatmulCandidate;
use crate::ops::matmul::gemm::skinny;
use crate::ops::matmul::problem::{address, boxed};

const THREADS: u32 = 256;
/// Beyond a few waves of CTAs, reading the activations again for each result costs more than it saves.
const MAX_RESULTS: usize = 4096;
/// The same where the alternative is a GEMM. A shared expert's gate has one result for each token.
const MAX_GEMM_RESULTS: usize = 1024;
const KERNEL: Kernel = Kernel::new("gemv_small", Vec::new());

pub const CANDIDATE: MatmulCandidate = MatmulCandidate {
    requires: |_| true,
    kernels: |_| vec![KERNEL],
    plan: |_, signature| boxed(Decode::of(signature).and_then(SmallGemv::plan)),
};

struct SmallGemv {
    layer: Linear,
    geometry: Geometry,
    /// Without the addresses.
    params: GemvSmallParams,
}

impl SmallGemv {
    fn plan(problem: Decode<'_>) -> Option<Self> {
        let Decode { layer, inputs, activation_stride } = problem;
        let [weights] = inputs.weights else { return None };
        let (m, n, k) = (inputs.activations.rows(), weights.rows(), weights.width());
        let max_results = if m < skinny::MIN_M { MAX_RESULTS } else { MAX_GEMM_RESULTS };
        let suits = weights.dtype() == DType::F32
            && !layer.experts
            && has_aligned_rows(weights, 16)
            && k.is_multiple_of(4)
            && k <= MAX_WIDTH
            && n <= max_results / m;
        suits.then(|| Self {
            layer,
            geometry: Geometry { grid: [count(n), count(m), 1], block: THREADS, shared_bytes: 0 },
            params: GemvSmallParams {
                weight_stride: weights.strides()[1] as u64,
                activation_stride,
                residual_stride: inputs.residual.map_or(0, |residual| residual.strides()[1] as u64),
                vectors: count(k / 4),
                epsilon: layer.norm.unwrap_or(0.0),
                ..Zeroable::zeroed()
            },
        })
    }
}

impl Launcher for SmallGemv {
    fn kernels(&self) -> Vec<Kernel> {
        vec![KERNEL]
    }

    fn pdl_inputs(&self) -> &[usize] {
        &[0]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let inputs = self.layer.inputs(at.inputs)?;
        let params = GemvSmallParams {
            weights: inputs.weights[0],
            activations: *inputs.activations,
            norm_weights: address(inputs.norm_weights),
            bias: address(inputs.biases.first()),
            residual: address(inputs.residual),
            results: at.outputs[0],
            is_hazard_free: at.neighbours.is_hazard_free.into(),
            ..self.params
        };
        stream.launch(&KERNEL, self.geometry, &params)
    }
}
