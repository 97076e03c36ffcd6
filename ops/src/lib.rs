//! What gyre's ops mean: tensor types, block formats, parameters, shape rules and a scalar reference.
#![forbid(unsafe_code)]

pub mod attention;
pub mod blocks;
pub mod convolution;
pub mod convrot;
mod dtype;
mod elementwise;
#[doc(hidden)]
pub mod epilogue;
#[doc(hidden)]
pub mod formula;
mod fp8;
mod image;
#[doc(hidden)]
pub mod linear;
pub mod matmul;
mod moves;
mod op;
pub mod reference;
mod refusal;
mod rope;
#[doc(hidden)]
pub mod rope_cache;
mod routing;
mod rows;
mod signature;
pub mod sweep;
mod tensor;
pub mod w4a8;

pub use attention::Attention;
pub use convolution::{Convolution, Space, Unfold, Window};
pub use convrot::Group;
pub use dtype::DType;
pub use elementwise::{Function, Unary};
#[doc(hidden)]
pub use epilogue::Epilogue;
#[doc(hidden)]
pub use formula::Formula;
pub use image::{GroupNorm, Resize, Sampling, Timesteps};
#[doc(hidden)]
pub use linear::Linear;
pub use op::Op;
pub use refusal::Refusal;
pub use rope::{Rope, RopeMode, Yarn};
#[doc(hidden)]
pub use rope_cache::RopeCache;
#[doc(hidden)]
pub use routing::Routing;
pub use rows::{Reduction, SoftMax, sort_key};
pub use signature::Signature;
pub use tensor::TensorDesc;
pub use w4a8::W4a8;
