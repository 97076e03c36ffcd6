//! The ggml backend. ggml's structs and numbers go no further than this module.
//!
//! | Module | Job |
//! |---|---|
//! | `abi`, `signatures`, `layout` | declare ggml's interface |
//! | `host`, `logger` | find, measure and call the host |
//! | `registry`, `device`, `backend`, `memory` | the objects that the host calls, each an `object` |
//! | `tensor`, `translate`, `split` | turn the host's nodes into gyre's |

mod abi;
mod backend;
mod device;
mod host;
mod layout;
mod logger;
mod memory;
mod object;
mod registry;
mod signatures;
mod split;
mod tensor;
mod translate;
