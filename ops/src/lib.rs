//! What gyre's ops mean: tensor types, block formats, parameters, shape rules and a scalar reference.
#![forbid(unsafe_code)]

pub mod formats;
mod op;
mod tensor;

pub use formats::DType;
pub use op::*;
pub use tensor::{Refusal, TensorDesc};
