//! Tall matmuls of FP8 weights, which the BLAS runs faster than our GEMMs do, although they must be widened for it.

use super::blas::BlasMatmul;
use super::problem::{as_linear, boxed};
use super::*;
use crate::blas::Element;

/// Its kernels are those of later candidates.
pub(super) const CANDIDATE: MatmulCandidate = MatmulCandidate {
    requires: |caps| caps.has_bf16_mma(),
    kernels: |_| Vec::new(),
    plan: |props, signature| boxed(TallFp8::plan(props, signature)?),
};

/// Whether the layer has FP8 weights, and so many rows that the BLAS's lead over our GEMM on tensor cores repays widening
/// them.
fn repays_widening(target: &Target, layer: Linear, inputs: &Inputs<'_, TensorDesc>) -> bool {
    /// With less K, the pass over the results that a fused layer needs after the BLAS costs more than that lead.
    const MIN_FUSED_K: usize = 8192;
    let (caps, activations) = (target.caps(), inputs.activations);
    let clocks = &caps.tuning.clocks;
    let min_rows = match caps.wgmma {
        true if layer == Linear::PLAIN || activations.width() >= MIN_FUSED_K => 2048,
        true => return false,
        // A GeForce's tensor cores are slow enough in F16 for `gemm_mma` to keep them busy.
        false if clocks.f16_mma > 2 * clocks.int8_mma => 1024,
        false => 128,
    };
    let is_taken = |weights: &TensorDesc| {
        let plan = || BlasMatmul::plan(target, &[*weights, *activations], &mut Scratch::default());
        DType::FP8.contains(&weights.dtype()) && matches!(plan(), Ok(Some(_)))
    };
    !layer.experts && activations.rows() >= min_rows && inputs.weights.iter().all(is_taken)
}

struct TallFp8 {
    blas: Box<dyn Launcher>,
    /// For a machine without the library, where `blas` would fall back on a kernel without tensor cores.
    own: Box<dyn Launcher>,
}

impl TallFp8 {
    /// It refuses a fused layer that is too large for the BLAS's scratch, whose parts then come here.
    fn plan(props: &DeviceProps, signature: &Signature) -> Result<Option<Self>, Refusal> {
        let layer = as_linear(signature);
        if !repays_widening(&props.target, layer, &layer.inputs(signature.inputs())?) {
            return Ok(None);
        }
        let Some(own) = candidate::select(&[gemm::WGMMA, gemm::MMA], props, signature)? else {
            return Ok(None);
        };
        let blas = candidate::select(&[fused_blas::CANDIDATE, simt::FLOAT], props, signature)?;
        Ok(Some(Self { blas: blas.ok_or_else(|| Refusal::Op { name: signature.op().name().into() })?, own }))
    }
}

impl Launcher for TallFp8 {
    fn route(&self) -> String {
        self.blas.route()
    }

    fn kernels(&self) -> Vec<Kernel> {
        self.blas.kernels()
    }

    fn alternatives(&self) -> Vec<Kernel> {
        self.own.kernels()
    }

    fn scratch_bytes(&self) -> usize {
        self.blas.scratch_bytes().max(self.own.scratch_bytes())
    }

    fn zeroed_bytes(&self) -> usize {
        self.own.zeroed_bytes()
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let chosen = if stream.may_have_blas(Element::Bf16) { &self.blas } else { &self.own };
        chosen.launch(stream, &Addresses { neighbours: Neighbours::default(), ..*at })
    }
}
