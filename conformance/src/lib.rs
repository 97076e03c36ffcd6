//! Runs gyre's ops on a device and judges them by the reference. The tests, `gyre test-ops`, the benchmarks
//! and the tuning tool all use it.
#![forbid(unsafe_code)]

mod attention;
mod cases;
mod filled;
mod linear;
mod loaded;
mod matmul;
mod problem;
pub mod random;
pub mod timing;
mod verify;

pub use attention::AttentionLayer;
pub use cases::{Case, Size, cases};
pub use linear::FusedLayer;
pub use loaded::Loaded;
pub use matmul::View;
pub use problem::{Experts, Linear, Problem, W4a8Layer};
pub use verify::{Failure, verify_result};

/// The linear layers of Z-Image at 8104 rows, as rows, inputs and outputs.
pub const Z_IMAGE_SHAPES: [[usize; 3]; 4] =
    [[8104, 3840, 11520], [8104, 3840, 10240], [8104, 10240, 3840], [8104, 3840, 3840]];
