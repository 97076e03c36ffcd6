//! gyre's ggml plugin: one library that any supported host loads through `GGML_BACKEND_PATH`.

mod ggml;
mod guard;
mod os;
