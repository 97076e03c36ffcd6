//! Checkpoints that are written here by hand, converted, and read back with the format's own crate.

mod families;
mod files;
mod floats;
mod four_bit;
mod fuzz;
mod generations;
mod gguf;
mod scaled;
mod shards;
mod soundness;
mod support;
mod variants;
