//! The ggml backend. ggml's structs and numbers go no further than this module.
//!
//! | Module | Job |
//! |---|---|
//! | `abi`, `signatures`, `layout` | declare ggml's interface |
//! | `host`, `linked`, `logger` | find, measure and call the host |
//! | `registry`, `device`, `backend`, `event`, `memory` | the objects that the host calls, each an `object` |
//! | `tensor`, `translate`, `split` | turn the host's nodes into gyre's |
//! | `extensions` | serve the ops that newer stable-diffusion.cpp defines outside ggml |
//! | `gate_cache`, `plan_cache` | keep the verdicts on nodes, and the steps of graphs, that come again |
//! | `staging`, `host_cpu` | run a node that gyre lacks on the host's CPU backend |
//! | `in_place`, `foreign` | run an op in place that the scheduler has parted from its tensor |

mod abi;
mod backend;
mod device;
mod event;
mod extensions;
mod foreign;
mod gate_cache;
mod host;
mod host_cpu;
mod in_place;
mod layout;
mod linked;
pub mod logger;
mod memory;
mod needs;
mod object;
mod plan_cache;
mod registry;
mod signatures;
mod split;
mod staging;
mod tensor;
mod translate;
