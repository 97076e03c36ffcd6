//! The GPU simulator's own proof, and the GPU runtime's behaviour on simulated machines.

mod blas;
mod code;
mod discovery;
mod driver_rules;
mod environment;
mod faults;
mod integrated;
mod linear;
mod memory;
mod messages;
mod planted;
mod profile;
mod raw;
mod replay;
mod survey;
