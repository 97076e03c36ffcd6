//! The ops with a sliding window.
//!
//! A convolution that mixes channels is an implicit GEMM: on tensor cores where the card and the weights allow, and
//! otherwise in F32.

pub(super) mod col2im;
pub(super) mod depthwise;
mod float;
pub(super) mod im2col;
mod mma;
mod operands;
mod window;

use gyre_ops::convolution::ImplicitGemm;

use super::candidate::Candidate;
use super::*;

type ConvCandidate = Candidate<ImplicitGemm, Box<dyn Launcher>>;

const CANDIDATES: [ConvCandidate; 2] = [mma::CANDIDATE, float::CANDIDATE];

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    let without_variants = [col2im::KERNEL, depthwise::CONVOLUTION, depthwise::POOL];
    [&candidate::kernels(&CANDIDATES, target)[..], &without_variants].concat()
}

pub(super) fn plan(props: &DeviceProps, signature: &Signature) -> PlanResult {
    let gemm = ImplicitGemm::of(signature)?;
    check_width("the number of outputs", gemm.filters())?;
    Ok(candidate::select(&CANDIDATES, props, &gemm)?.expect("the F32 kernel takes every problem"))
}
