//! Prefill of a fused layer with F16, BF16 or FP8 weights: one prologue, a BLAS GEMM for each matrix, and one epilogue.

use gyre_ops::linear::Epilogue;

use super::blas::{PROLOGUE, THREADS, operand_type};
use super::problem::{address, boxed};
use super::simt::FloatMatmul;
use super::*;
use crate::ops::args::{BlasEpilogueParams, BlasOutput, BlasPrologueParams, Glu};

const EPILOGUE: Kernel = Kernel::new("blas_epilogue", Vec::new());
const CTA_COLUMNS: usize = 8 * THREADS as usize;

pub(super) const CANDIDATE: MatmulCandidate = MatmulCandidate {
    requires: |caps| !caps.blas.is_empty(),
    kernels: |_| vec![PROLOGUE, EPILOGUE],
    plan: |props, signature| boxed(FusedBlas::plan(&props.target, signature)?),
};

struct FusedBlas {
    layer: Linear,
    m: usize,
    gemms: Vec<FloatMatmul>,
    /// With offsets in place of the addresses in scratch.
    prologue: BlasPrologueParams,
    /// The sizes alone.
    epilogue: BlasEpilogueParams,
    /// Where in scratch the last GEMM's output goes, if the output is not free for it.
    spare: Option<u64>,
    /// Where that of each GEMM in turn lies.
    gemm_scratch: u64,
    scratch: Scratch,
}

impl FusedBlas {
    /// Returns None unless the BLAS suits each GEMM, and all the rows fit in scratch at once.
    fn plan(target: &Target, signature: &Signature) -> Result<Option<Self>, Refusal> {
        let Op::Linear(layer) = signature.op() else { return Ok(None) };
        let Inputs { weights, activations, residual, .. } = layer.inputs(signature.inputs())?;
        let (k, m) = (activations.width(), activations.rows());
        let Some(dtype) = operand_type(weights[0].dtype()) else { return Ok(None) };
        let suits = !layer.experts
            && layer.clamp.is_none()
            && matches!(dtype, DType::F16 | DType::BF16)
            && weights.iter().all(|other| other.dtype() == weights[0].dtype() && !other.is_empty());
        let Some(glu) = Glu::of(layer.epilogue).filter(|_| suits) else { return Ok(None) };
        let converted = TensorDesc::contiguous(dtype, &[k, m])?;
        let plan_gemm = |&weights: &TensorDesc| FloatMatmul::plan(target, &[weights, converted]);
        let gemms = weights.iter().map(plan_gemm).collect::<Result<Vec<_>, _>>()?;
        let has_glu = matches!(layer.epilogue, Epilogue::Gated(_));
        let spare_bytes = (has_glu || residual.is_some()).then(|| signature.output().span());
        if !gemms.iter().all(FloatMatmul::needs_only_blas)
            || m > MAX_PASS_ROWS
            || converted.span() + spare_bytes.unwrap_or(0) > ACTIVATION_BYTES
        {
            return Ok(None);
        }

        let mut scratch = Scratch::default();
        let prologue = BlasPrologueParams::plan(activations, dtype, m, &mut scratch)?;
        let mut epilogue = BlasEpilogueParams {
            residual_stride: residual.map_or(0, |residual| residual.strides()[1] as u64 / 4),
            glu,
            has_glu: has_glu.into(),
            ..BlasEpilogueParams::zeroed()
        };
        for (part, weights) in epilogue.parts.iter_mut().zip(weights) {
            part.columns = weights.rows() as u64;
            epilogue.row_blocks = epilogue.row_blocks.max(count(weights.rows().div_ceil(CTA_COLUMNS)));
        }
        let spare = spare_bytes.map(|bytes| scratch.reserve(bytes));
        let gemm_scratch = scratch.reserve(gemms.iter().map(Launcher::scratch_bytes).max().unwrap_or(0));
        Ok(Some(Self { layer, m, gemms, prologue, epilogue, spare, gemm_scratch, scratch }))
    }
}

impl Launcher for FusedBlas {
    fn route(&self) -> String {
        format!("{} + {} + {}", PROLOGUE.name(), self.gemms[0].route(), EPILOGUE.name())
    }

    fn kernels(&self) -> Vec<Kernel> {
        [vec![PROLOGUE], self.gemms[0].kernels(), vec![EPILOGUE]].concat()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let inputs = self.layer.inputs(at.inputs)?;
        let (norm_weights, epsilon) = (address(inputs.norm_weights), self.layer.norm.unwrap_or(0.0));
        let prologue = BlasPrologueParams {
            norm_weights,
            epsilon,
            ..self.prologue.at(*inputs.activations, 0, at.scratch)
        };
        let BlasPrologueParams { converted, factors, .. } = prologue;
        stream.launch(&PROLOGUE, blocks(self.m, THREADS), &prologue)?;

        let mut epilogue =
            BlasEpilogueParams { factors, residual: address(inputs.residual), ..self.epilogue };
        let mut results = at.outputs[0];
        for (index, (matmul, part)) in self.gemms.iter().zip(&mut epilogue.parts).enumerate() {
            let spare = self.spare.filter(|_| index + 1 == self.gemms.len());
            let output = spare.map_or(results, |spare| at.scratch + spare);
            matmul.launch(
                stream,
                &Addresses {
                    inputs: &[inputs.weights[index], converted],
                    outputs: &[output],
                    scratch: at.scratch + self.gemm_scratch,
                    ..*at
                },
            )?;
            let bias = address(inputs.biases.get(index));
            *part = BlasOutput { acc: output, bias, results, ..*part };
            results = after(results, 4 * self.m * part.columns as usize);
        }
        let outputs = if self.spare.is_some() { 1 } else { self.gemms.len() };
        let grid = [count(self.m * epilogue.row_blocks as usize), count(outputs), 1];
        stream.launch(&EPILOGUE, Geometry { grid, block: THREADS, shared_bytes: 0 }, &epilogue)
    }
}
