//! The thread pool, the parallel-for that kernels run on it, and the memory that its threads use.

mod job;
mod openmp;
mod parallel_for;
mod pool;
mod scratch;
mod shared;

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

use gyre_graph::Error;
pub use openmp::{OpenMpParallel, borrow_threads};
pub use parallel_for::MAX_THREADS;
pub(crate) use parallel_for::{MIN_PARALLEL_COST, MIN_TASK_COST, ThreadScratch, Threads};
pub(crate) use pool::{ThreadPool, new_rayon_pool};
pub(crate) use scratch::Scratch;
pub(crate) use shared::SharedOperands;

use self::job::{Dispatcher, JobSlot};
