//! gyre's CUDA and HIP device.
//!
//! [`discover`] finds the cards. Planners in `plan` turn a node into launches of the kernels under `kernels/`,
//! which `code` compiles for the card at hand and a `stream` starts. `vendor` declares what is taken from the
//! vendors' libraries, all of which are loaded at run time.
//!
//! The hidden modules are public for the command, the tests and the tuning tool, and may change in any release.

mod blas;
#[doc(hidden)]
pub mod code;
mod context;
mod device;
mod discover;
mod driver;
mod event;
mod functions;
mod hazards;
mod host_memory;
#[doc(hidden)]
pub mod kernel;
mod laps;
mod live_streams;
#[doc(hidden)]
pub mod machine;
mod memory;
#[doc(hidden)]
pub mod os;
mod peers;
#[doc(hidden)]
pub mod plan;
#[doc(hidden)]
pub mod profile;
mod queue;
mod recording;
mod replay;
#[doc(hidden)]
pub mod route;
#[doc(hidden)]
pub mod stream;
#[doc(hidden)]
pub mod survey;
#[doc(hidden)]
pub mod target;
mod uploads;
#[doc(hidden)]
pub mod vendor;

pub use blas::VendorGemm;
pub use device::Gpu;
#[doc(hidden)]
pub use discover::discover_divided;
pub use discover::{GpuOptions, discover};
pub use host_memory::borrow_host_memory;
pub use memory::borrow_device_memory;
pub use route::Int8Preference;
