//! gyre's CUDA and HIP device.
