//! The objects that the host calls, with their C callbacks.

mod backend;
mod device;
mod event;
mod extension_kernels;
mod linked;
mod registry;
