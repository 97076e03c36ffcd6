//! Tests that cross gyre's crates.

pub mod tools;
