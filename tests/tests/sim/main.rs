//! The GPU simulator's own proof, and the GPU runtime's behaviour on simulated machines.

mod driver_rules;
mod planted;
mod raw;
