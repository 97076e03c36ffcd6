//! Every device against the reference: each CPU tier, simulated cards, and real cards where there are any.

mod attention_int8;
mod blas;
mod cases;
mod catalog;
mod fusion;
mod hardware;
mod hardware_record;
mod matrix_cores;
mod other_libraries;
mod router;
mod snapshots;
mod subjects;
#[path = "../vendors/toolchain.rs"]
#[allow(dead_code, reason = "the vendors' tests use the rest")]
mod toolchain;
mod updates;
mod vectors;
