//! The ops that select the keys of sparse attention.

pub(super) mod lightning_indexer;
pub(super) mod top_k_mask;
