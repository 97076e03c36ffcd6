//! gyre's ggml plugin.
