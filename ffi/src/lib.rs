//! gyre's two C interfaces, in one library.
//!
//! `ggml` is the backend, which a host loads through `GGML_BACKEND_PATH` or links in through `ggml-gyre.h`.
//! `api` is the C API of `gyre.h`.

mod api;
mod ggml;
mod guard;
mod os;
mod sync;
