//! Tests of the GPU simulator itself, and the GPU runtime's behaviour on simulated machines.

mod blas;
mod check;
mod code;
mod diagnostics;
mod discovery;
mod driver_rules;
mod environment;
mod faults;
mod integrated;
mod linear;
mod matrix_cores;
mod memory;
mod messages;
mod planted;
mod profile;
mod raw;
mod replay;
mod tuned;
mod uploads;
