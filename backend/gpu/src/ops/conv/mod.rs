//! The ops with a sliding window.
//!
//! A convolution that mixes channels is an implicit GEMM: on tensor cores where the card and the weights allow, and
//! otherwise in F32.

pub(super) mod col2im;
pub(super) mod depthwise;
mod float;
pub(super) mod im2col;
mod operands;
mod strip;
mod tensor_cores;
mod tile;
mod window;

use gyre_ops::convolution::ImplicitGemm;
use gyre_ops::{FusedConvolution, Space};

use super::candidate::Candidate;
use super::*;

struct Problem {
    gemm: ImplicitGemm,
    /// What is fused with the GEMM, which for most ops is nothing.
    op: FusedConvolution,
    signature: Signature,
}

type ConvCandidate = Candidate<Problem, Box<dyn Launcher>>;

const CANDIDATES: [ConvCandidate; 2] = [tensor_cores::CANDIDATE, float::CANDIDATE];

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    let without_variants = [col2im::KERNEL, depthwise::CONVOLUTION, depthwise::POOL];
    [&candidate::kernels(&CANDIDATES, target)[..], &without_variants].concat()
}

pub(super) fn plan(props: &DeviceProps, signature: &Signature) -> PlanResult {
    let gemm = ImplicitGemm::of(signature)?;
    check_width("the number of outputs", gemm.filters())?;
    let op = FusedConvolution::of(signature.op()).unwrap_or_else(|| {
        let is_line = matches!(signature.op(), Op::TransposedConvolution { space: Space::Line, .. });
        FusedConvolution::plain(gemm.patches.window, if is_line { Space::Line } else { Space::Plane }, false)
    });
    let plan = candidate::select(&CANDIDATES, props, &Problem { gemm, op, signature: signature.clone() })?;
    plan.ok_or_else(|| Refusal::Op { name: signature.op().name().into() })
}
