//! Runs gyre's ops on a device and verifies them against the reference. The tests, `gyre test-ops`, the benchmarks
//! and the tuning tool all use it.
#![forbid(unsafe_code)]

mod cases;
mod loaded;
mod problem;
pub mod random;
pub mod timing;
mod verify;

pub use cases::{Case, Size, cases};
pub use loaded::Loaded;
pub use problem::{AttentionLayer, Experts, FusedLayer, Layout, Linear, Problem, W4a8Layer};
pub use verify::{Failure, verify_result};

/// The tests run the cases with the seed that `gyre test-ops` has by default, so they see the data that users do.
pub const SEED: u64 = 7;

/// The linear layers of Z-Image at 8104 rows, as M, K and N.
pub const Z_IMAGE_SHAPES: [[usize; 3]; 4] =
    [[8104, 3840, 11520], [8104, 3840, 10240], [8104, 10240, 3840], [8104, 3840, 3840]];

/// M, K and N as `MxKxN`.
pub fn label([m, k, n]: [usize; 3]) -> String {
    format!("{m}x{k}x{n}")
}
