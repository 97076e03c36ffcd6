//! gyre against the vendors' real libraries and compilers. None of this needs a GPU.

mod compiled;
mod mainloops;
mod oldest;
mod symbols;
mod toolchain;
