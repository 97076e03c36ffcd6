//! The ggml backend. ggml's structs and numbers go no further than this module.
//!
//! Each folder imports only those above it.
//!
//! | Folder | Job |
//! |---|---|
//! | `abi` | declares ggml's C interface |
//! | `host` | finds the host's ggml, calls it, and reads its tensors and graphs |
//! | `translate` | turns one ggml node into one of gyre's ops |
//! | `memory` | implements buffers, and caches the plans that point into them |
//! | `execute` | turns a split into steps, and runs the nodes that need special handling |
//! | `support` | answers `supports_op` |
//! | `interface` | implements the registry, devices, backends and events that the host calls |

mod abi;
mod execute;
mod host;
mod interface;
mod memory;
mod support;
mod translate;

pub use host::logger;
