//! Choosing among an op's kernels. Selection and the catalog read one list, so they cannot disagree.

use std::collections::HashSet;

use super::*;
use crate::arch::Caps;

/// What a candidate says to a problem: its plan, None to leave it to the next, or a refusal that ends the search.
pub(super) type Planned<T> = Result<Option<T>, Refusal>;

/// One way to compute problems `P`, by a plan `T`. An op lists its candidates best first.
pub(super) struct Candidate<P, T> {
    /// Whether a card can run it.
    pub requires: fn(&Caps) -> bool,
    /// Every configuration that its plans may launch on a target that can run it.
    pub kernels: fn(&Target) -> Vec<Kernel>,
    pub plan: fn(&DeviceProps, &P) -> Planned<T>,
}

/// The plan of the first candidate that the card can run and that takes the problem.
pub(super) fn select<P, T>(candidates: &[Candidate<P, T>], props: &DeviceProps, problem: &P) -> Planned<T> {
    let caps = props.target.caps();
    let usable = candidates.iter().filter(|candidate| (candidate.requires)(&caps));
    usable.map(|candidate| (candidate.plan)(props, problem)).find_map(Result::transpose).transpose()
}

/// The kernels of every candidate that `target` can run, once each.
pub(super) fn kernels<P, T>(candidates: &[Candidate<P, T>], target: &Target) -> Vec<Kernel> {
    let usable = candidates.iter().filter(|candidate| (candidate.requires)(&target.caps()));
    let mut seen = HashSet::new();
    usable
        .flat_map(|candidate| (candidate.kernels)(target))
        .filter(|kernel| seen.insert(kernel.clone()))
        .collect()
}
