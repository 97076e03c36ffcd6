//! The plugin inside real ggml hosts.

mod backend_ops;
mod convrot;
mod device;
mod gate;
mod gpu;
mod headers;
mod llama;
mod loading;
mod support;
