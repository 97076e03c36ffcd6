//! Runs a split: the part of a graph that ggml's scheduler assigns to one backend.

pub mod cross_device;
pub mod host_fallback;
pub mod in_place;
pub mod split;
