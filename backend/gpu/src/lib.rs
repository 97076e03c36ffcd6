//! gyre's CUDA and HIP device.
//!
//! Each module imports only those before it. `arch` describes cards, and `os` and `vendor` bind the system and the
//! vendors' libraries, which are all loaded at run time. `jit` compiles the kernels under `kernels/`, `runtime` drives
//! a card, and `blas` calls the vendor's GEMMs. `ops` plans a node as launches, and `device` finds cards and runs plans.
//!
//! The hidden modules are public for the command, the tests and the tuning tool, and may change in any release.

#[doc(hidden)]
pub mod arch;
mod blas;
#[doc(hidden)]
pub mod device;
#[doc(hidden)]
pub mod jit;
#[doc(hidden)]
pub mod ops;
#[doc(hidden)]
pub mod os;
#[doc(hidden)]
pub mod runtime;
#[doc(hidden)]
pub mod vendor;

pub use arch::route::Int8Preference;
pub use blas::VendorGemm;
#[doc(hidden)]
pub use device::check::AmdKernels;
#[doc(hidden)]
pub use device::discover::discover_partitioned;
pub use device::discover::{GpuOptions, discover};
pub use device::{Gpu, borrow_device_memory};
#[doc(hidden)]
pub use runtime::event::is_reached;
pub use runtime::host_memory::borrow_host_memory;
