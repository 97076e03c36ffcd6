//! Convolution as an implicit GEMM: on tensor cores where the card and the weights allow, and otherwise in F32.

mod float;
pub(super) mod im2col;
mod mma;
mod window;

use gyre_ops::convolution::Patches;
use gyre_ops::{Convolution, Space};

use super::candidate::Candidate;
use super::*;

/// One use of the op, as the candidates see it.
struct Problem {
    patches: Patches,
    weight_type: DType,
    out_channels: usize,
}

type ConvCandidate = Candidate<Problem, Box<dyn Launcher>>;

const CANDIDATES: [ConvCandidate; 2] = [mma::CANDIDATE, float::CANDIDATE];

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    candidate::kernels(&CANDIDATES, target)
}

pub(super) fn plan(props: &DeviceProps, signature: &Signature, op: Convolution) -> PlanResult {
    let problem = Problem {
        patches: Patches::new(op.window, Space::Plane, &signature.inputs()[1])?,
        weight_type: signature.inputs()[0].dtype(),
        out_channels: signature.output().shape()[2],
    };
    check_width("the number of outputs", problem.out_channels)?;
    Ok(candidate::select(&CANDIDATES, props, &problem)?.expect("the F32 kernel takes every problem"))
}
