//! Tests that cross gyre's crates.

pub mod launches;
pub mod models;
pub mod sim;
pub mod tools;
