//! ggml's C interface: its structs, its functions, and the layouts of its callback tables.

pub mod extensions;
pub mod layout;
mod object;
mod signatures;
mod types;

pub use layout::{Layout, Slots};
pub use object::*;
pub use signatures::*;
pub use types::*;
