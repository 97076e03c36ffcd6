//! ggml's C interface: its structs, its functions, and the layouts of its callback tables.

pub mod extensions;
pub mod layout;
pub mod object;
pub mod signatures;
mod types;

pub use types::*;
