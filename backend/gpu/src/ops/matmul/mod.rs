//! Matmuls of weights and activations, dense or by expert, alone or as a fused linear layer.
//!
//! M counts the rows of activations, N the outputs and K the inputs. `gemv` has the decode kernels and `gemm` the
//! prefill kernels. `simt` has both for cards and layouts that get no tensor cores. INT8 ConvRot has its own.

mod blas;
mod fp8;
mod fused_blas;
mod gemm;
mod gemv;
pub mod int8;
mod problem;
pub mod simt;
mod streaming;

use gyre_ops::W4a8;

use super::candidate::Candidate;
use super::*;

type MatmulCandidate = Candidate<Signature, Box<dyn Launcher>>;

const CANDIDATES: &[MatmulCandidate] = &[
    gemv::SQUARE,
    gemv::SMALL,
    gemv::MMA,
    gemv::DP4A,
    fp8::CANDIDATE,
    gemm::WGMMA,
    gemm::INT8,
    gemm::MMA,
    fused_blas::CANDIDATE,
    simt::DP4A,
    gemm::SKINNY,
    simt::FLOAT,
];

/// For `MatMul`, `MatMulId` and `Linear`. A fused layer that no candidate takes is refused, and runs as its parts.
pub(super) fn plan(props: &DeviceProps, signature: &Signature) -> Result<Box<dyn Launcher>, Refusal> {
    candidate::select(CANDIDATES, props, signature)?
        .ok_or_else(|| Refusal::Op { name: signature.op().name().into() })
}

pub(super) fn plan_w4a8(props: &DeviceProps, signature: &Signature, op: W4a8) -> PlanResult {
    Ok(match gemm::w4a8::W4a8Gemm::plan(props, signature, op)? {
        Some(gemm) => Box::new(gemm),
        None => Box::new(simt::dp4a::Dp4aMatmul::w4a8(signature, op, None)?),
    })
}

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    let mut kernels = [gemm::w4a8::catalog(target), candidate::kernels(CANDIDATES, target)].concat();
    // The GTX 16 series shares Turing's bundle.
    let small_turing = target.without_tensor_cores();
    if small_turing != *target {
        kernels.extend(candidate::kernels(&[gemv::DP4A], &small_turing));
    }
    kernels
}
