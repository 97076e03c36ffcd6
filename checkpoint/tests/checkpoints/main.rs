//! Checkpoints that are written here by hand, converted, and read back with the format's own crate.

mod files;
mod floats;
mod fuzz;
mod generations;
mod scaled;
mod shards;
mod soundness;
mod support;
mod variants;
