//! gyre's CPU device: a team of threads, and SIMD tiers chosen at run time.

mod buffer;
mod ceiling;
mod device;
mod formats;
mod ops;
mod os;
mod queue;
mod simd;
mod threads;

use gyre_graph::Error;

pub use buffer::borrow_memory;
pub use device::{Cpu, CpuOptions};
pub use simd::Isa;
pub use threads::parallel::MAX_THREADS;
pub use threads::pool::{OpenMpParallel, borrow_threads};

const NAME: &str = "GYRE_CPU";

fn out_of_memory(bytes: usize) -> Error {
    Error::OutOfMemory { device: NAME.into(), bytes }
}

fn wrong_device() -> Error {
    Error::WrongDevice { device: NAME.into() }
}

fn failure(message: String) -> Error {
    Error::Device { device: NAME.into(), message }
}
