//! gyre's CPU device.
