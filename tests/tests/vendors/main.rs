//! gyre against the vendors' real libraries and compilers. None of this needs a GPU.

mod compiled;
#[path = "../../../ci/src/kernel_code.rs"]
mod kernel_code;
mod symbols;
