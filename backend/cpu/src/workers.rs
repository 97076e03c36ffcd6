//! The one parallel-for. Kernels take a piece of work and never call rayon.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use gyre_graph::Error;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::scratch::Scratch;

/// Work is counted in bytes that one core could stream in the same time. Below this much, about 20 us,
/// waking another thread costs more than it saves.
pub(crate) const PARALLEL_WORK: usize = 512 << 10;

/// With this many tasks each, threads end close together even when one starts late.
const TASKS_PER_THREAD: usize = 8;

/// The most threads that a queue starts, whatever it is told.
pub const MAX_THREADS: usize = 512;

pub(crate) fn new_pool(threads: usize) -> Result<ThreadPool, Error> {
    let builder =
        ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("gyre-cpu-{index}"));
    builder.build().map_err(|why| crate::failure(format!("cannot start {threads} threads: {why}")))
}

/// The threads of the current rayon pool, each with scratch of its own.
pub(crate) struct Workers<'a> {
    scratch: &'a mut [Scratch],
}

impl<'a> Workers<'a> {
    /// One worker per scratch. With more than one, the caller must be inside the device's pool.
    pub(crate) fn new(scratch: &'a mut [Scratch]) -> Self {
        Workers { scratch }
    }

    /// How many threads share `work`.
    pub(crate) fn threads(&self, work: usize) -> usize {
        if work < PARALLEL_WORK { 1 } else { self.scratch.len() }
    }

    /// How many tasks to cut `work` into.
    pub(crate) fn tasks(&self, work: usize) -> usize {
        match self.threads(work) {
            1 => 1,
            threads => threads * TASKS_PER_THREAD,
        }
    }

    /// Cuts `0..count` into tasks for `work`. All but the last are multiples of `granule` long.
    pub(crate) fn ranges(
        &self,
        work: usize,
        count: usize,
        granule: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let share = count.div_ceil(self.tasks(work)).max(1).next_multiple_of(granule);
        (0..count).step_by(share).map(move |start| start..count.min(start + share))
    }

    /// Calls `body` on every task, in any order, with at least `scratch_bytes` of aligned scratch.
    pub(crate) fn for_each<T>(
        &mut self,
        work: usize,
        scratch_bytes: usize,
        tasks: impl Iterator<Item = T> + Send,
        body: impl Fn(T, &mut [u8]) + Sync,
    ) -> Result<(), Error> {
        let threads = self.threads(work);
        let scratch = &mut self.scratch[..threads];
        scratch.iter_mut().try_for_each(|scratch| scratch.reserve(scratch_bytes))?;
        let tasks = Mutex::new(tasks.fuse());
        let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        let drain = |scratch: &mut Scratch| {
            while let Some(task) = next() {
                body(task, scratch.bytes());
            }
        };
        match scratch {
            [only] => drain(only),
            all => all.par_iter_mut().with_max_len(1).for_each(drain),
        }
        Ok(())
    }
}
