//! The plugin inside real ggml hosts.

mod accuracy;
mod architectures;
mod backend_ops;
mod convrot;
mod device;
mod diffusion;
mod endurance;
mod every_architecture;
mod extensions;
mod gpu;
mod headers;
mod in_place;
mod int8;
mod llama;
mod loading;
mod models;
mod nodes;
mod ops_page;
mod recurrent;
mod rpc;
mod sd;
mod server;
mod several;
mod support;
mod support_check;
mod whisper;
