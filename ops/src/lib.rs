//! What gyre's ops mean: tensor types, block formats, parameters, shape rules and a scalar reference.
#![forbid(unsafe_code)]

pub mod attention;
pub mod blocks;
pub mod convrot;
mod dtype;
mod elementwise;
pub mod matmul;
mod op;
pub mod reference;
mod refusal;
mod tensor;
pub mod w4a8;

pub use attention::Attention;
pub use convrot::Group;
pub use dtype::DType;
pub use op::{Op, Signature};
pub use refusal::Refusal;
pub use tensor::TensorDesc;
pub use w4a8::W4a8;
