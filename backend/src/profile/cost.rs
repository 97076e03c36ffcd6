//! The least work that a device must do for a signature, as each op defines it.

pub use gyre_ops::Cost;
