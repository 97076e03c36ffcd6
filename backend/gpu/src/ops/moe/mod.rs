//! What mixtures of experts need besides their matmuls.

pub(super) mod sort;
pub(super) mod top_k;
