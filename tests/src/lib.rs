//! Tests that cross gyre's crates.
