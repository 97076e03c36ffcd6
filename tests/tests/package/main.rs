//! gyre as it is installed: the C API, a host that links it in, the archive, the crates, and released examples.

mod archive;
mod c_api;
mod crates;
mod install;
mod linked;
mod released;
mod support;
