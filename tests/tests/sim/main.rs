//! The GPU simulator's own proof, and the GPU runtime's behaviour on simulated machines.

mod discovery;
mod driver_rules;
mod messages;
mod planted;
mod raw;
