//! Norms, and the other reductions that rescale or sum their input.

pub(super) mod group;
pub(super) mod rows;
