//! What gyre's ops mean: tensor types, block formats, parameters, shape rules and a scalar reference.
#![forbid(unsafe_code)]

pub mod attention;
pub mod convolution;
pub mod convrot;
mod dtype;
pub mod elementwise;
pub mod formats;
mod fp8;
mod image;
#[doc(hidden)]
pub mod int8_epilogue;
#[doc(hidden)]
pub mod linear;
mod map;
pub mod matmul;
mod moe_top_k;
mod moves;
mod op;
#[doc(hidden)]
pub mod pointwise;
pub mod reference;
mod refusal;
mod rope;
#[doc(hidden)]
pub mod rope_cache;
mod rows;
mod signature;
mod tensor;
pub mod w4a8;

pub use attention::Attention;
pub use convolution::{Convolution, Space, Unfold, Window};
pub use convrot::Group;
pub use dtype::DType;
pub use image::{GroupNorm, Resize, Sampling, Timesteps};
#[doc(hidden)]
pub use int8_epilogue::Int8Epilogue;
#[doc(hidden)]
pub use linear::Linear;
pub use map::{Function, Unary};
#[doc(hidden)]
pub use moe_top_k::MoeTopK;
pub use op::Op;
#[doc(hidden)]
pub use pointwise::Pointwise;
pub use refusal::Refusal;
pub use rope::{Rope, RopeMode, Yarn};
#[doc(hidden)]
pub use rope_cache::RopeCache;
pub use rows::{Reduction, SoftMax, sort_key};
pub use signature::Signature;
pub use tensor::TensorDesc;
pub use w4a8::W4a8;
