//! Threads and their memory.

pub(crate) mod parallel;
pub(crate) mod pool;
pub(crate) mod scratch;
pub(crate) mod shared;
