//! Tests that cross gyre's crates.

pub mod sim;
pub mod tools;
