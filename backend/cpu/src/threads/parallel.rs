//! The one parallel-for. Kernels take a piece of work and know nothing of threads.

use std::ops::Range;
use std::sync::{Mutex, PoisonError, TryLockError};

use gyre_graph::Error;

use crate::threads::pool::{Backoff, Leader};
use crate::threads::scratch::Scratch;

/// Work is counted in bytes that one core could stream in the same time. A thread is worth asking for this much,
/// which is a microsecond or two.
const THREAD_WORK: usize = 32 << 10;

/// The least work that two threads share.
pub(crate) const PARALLEL_WORK: usize = 2 * THREAD_WORK;

/// A thread's share is cut no finer than this, as each piece starts with cold caches.
pub(crate) const TASK_WORK: usize = 256 << 10;

/// With this many tasks each, threads end close together even when one starts late.
const TASKS_PER_THREAD: usize = 8;

/// The most threads that a queue starts, whatever it is told.
pub const MAX_THREADS: usize = 512;

/// One thread's scratch, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Seat(Mutex<Scratch>);

/// The threads of a run, each with scratch of its own.
pub(crate) struct Workers<'a> {
    leader: Leader<'a>,
    seats: &'a [Seat],
}

impl<'a> Workers<'a> {
    /// There is a seat for each of the leader's threads.
    pub(crate) fn new(leader: Leader<'a>, seats: &'a [Seat]) -> Self {
        Workers { leader, seats }
    }

    /// How many threads share `work`.
    pub(crate) fn threads(&self, work: usize) -> usize {
        (work / THREAD_WORK).clamp(1, self.seats.len())
    }

    /// How many tasks to cut `work` into.
    pub(crate) fn tasks(&self, work: usize) -> usize {
        match self.threads(work) {
            1 => 1,
            threads => threads * (work / threads / TASK_WORK).clamp(1, TASKS_PER_THREAD),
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
        let threads = self.threads(work).min(tasks.size_hint().1.unwrap_or(usize::MAX));
        let tasks = Mutex::new(tasks.fuse());
        self.on_threads(threads, scratch_bytes, &|scratch| {
            while let Some(task) = next(&tasks) {
                body(task, scratch);
            }
        })
    }

    /// Calls `drain` on this thread and on any of the others.
    fn on_threads(
        &mut self,
        threads: usize,
        scratch_bytes: usize,
        drain: &(dyn Fn(&mut [u8]) + Sync),
    ) -> Result<(), Error> {
        let (seats, failure) = (self.seats, Mutex::new(Ok(())));
        self.leader.share(threads, &|seat| {
            // Scratch has no invariant for a panic to break.
            let mut scratch = seats[seat].0.lock().unwrap_or_else(PoisonError::into_inner);
            match scratch.reserve(scratch_bytes) {
                Ok(()) => drain(scratch.bytes()),
                failed => *failure.lock().unwrap_or_else(PoisonError::into_inner) = failed,
            }
        });
        failure.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Never sleeps on the lock: it is held for nanoseconds, and all threads want it at the start of a job.
fn next<T>(tasks: &Mutex<impl Iterator<Item = T>>) -> Option<T> {
    let mut backoff = Backoff::default();
    loop {
        match tasks.try_lock() {
            Ok(mut tasks) => return tasks.next(),
            Err(TryLockError::WouldBlock) => backoff.wait(),
            Err(TryLockError::Poisoned(_)) => return None,
        }
    }
}
