//! Elementwise ops, alone or fused.

pub(super) mod elementwise;
pub(super) mod fused;
