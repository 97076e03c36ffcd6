//! gyre's CPU device: a thread pool, and SIMD kernels whose ISA level is chosen at run time.

mod buffer;
mod device;
mod error;
mod formats;
mod ops;
mod os;
mod queue;
mod roofline;
mod simd;
mod threads;

pub use buffer::borrow_memory;
pub use device::{Cpu, CpuOptions};
pub use simd::Isa;
pub use threads::{MAX_THREADS, OpenMpParallel, borrow_threads};
