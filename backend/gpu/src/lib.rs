//! gyre's CUDA and HIP device.

#[doc(hidden)]
pub mod os;
#[doc(hidden)]
pub mod target;
#[doc(hidden)]
pub mod vendor;
