//! The parallel-for. Kernels take a task and know nothing of threads.

use super::job::Backoff;
use super::*;

/// A cost is the number of bytes that one core could stream in the same time. This much, a microsecond or two, is worth
/// one more thread.
const MIN_THREAD_COST: usize = 32 << 10;

/// The least cost that two threads share.
pub(crate) const MIN_PARALLEL_COST: usize = 2 * MIN_THREAD_COST;

/// A thread's share is split no finer than this, as each task starts with cold caches.
pub(crate) const MIN_TASK_COST: usize = 256 << 10;

/// With this many tasks each, threads end close together even when one starts late.
const TASKS_PER_THREAD: usize = 8;

/// The most threads that a queue starts, whatever it is told.
pub const MAX_THREADS: usize = 512;

/// One thread's scratch, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct ThreadScratch(Mutex<Scratch>);

/// The threads of a run, each with scratch of its own.
pub(crate) struct Threads<'a> {
    dispatcher: Dispatcher<'a>,
    scratch: &'a [ThreadScratch],
}

impl<'a> Threads<'a> {
    /// `scratch` has an entry for each of the dispatcher's threads.
    pub(crate) fn new(dispatcher: Dispatcher<'a>, scratch: &'a [ThreadScratch]) -> Self {
        Threads { dispatcher, scratch }
    }

    /// How many threads share a job of this `cost`.
    pub(crate) fn thread_count(&self, cost: usize) -> usize {
        (cost / MIN_THREAD_COST).clamp(1, self.scratch.len())
    }

    /// How many tasks to split a job of this `cost` into.
    pub(crate) fn task_count(&self, cost: usize) -> usize {
        match self.thread_count(cost) {
            1 => 1,
            threads => threads * (cost / threads / MIN_TASK_COST).clamp(1, TASKS_PER_THREAD),
        }
    }

    /// Splits `0..count` into tasks. The length of all but the last is a multiple of `multiple`.
    pub(crate) fn ranges(
        &self,
        cost: usize,
        count: usize,
        multiple: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let length = count.div_ceil(self.task_count(cost)).max(1).next_multiple_of(multiple);
        (0..count).step_by(length).map(move |start| start..count.min(start + length))
    }

    /// Calls `body` on every task, in any order, with at least `scratch_bytes` of aligned scratch.
    pub(crate) fn for_each<T>(
        &mut self,
        cost: usize,
        scratch_bytes: usize,
        tasks: impl Iterator<Item = T> + Send,
        body: impl Fn(T, &mut [u8]) + Sync,
    ) -> Result<(), Error> {
        let threads = self.thread_count(cost).min(tasks.size_hint().1.unwrap_or(usize::MAX));
        let tasks = Mutex::new(tasks.fuse());
        self.on_threads(threads, scratch_bytes, &|scratch| {
            while let Some(task) = next(&tasks) {
                body(task, scratch);
            }
        })
    }

    /// Calls `body` with the index of each row of `width` values in `output`, that row, and scratch.
    pub(crate) fn for_each_row<T: Send>(
        &mut self,
        cost: usize,
        scratch_bytes: usize,
        (output, width): (&mut [T], usize),
        body: impl Fn(usize, &mut [T], &mut [u8]) + Sync,
    ) -> Result<(), Error> {
        let task_rows = (output.len() / width).div_ceil(self.task_count(cost));
        let tasks = output.chunks_mut(task_rows * width).enumerate();
        self.for_each(cost, scratch_bytes, tasks, |(task, rows), scratch| {
            for (index, row) in (task * task_rows..).zip(rows.chunks_mut(width)) {
                body(index, row, scratch);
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
        let (scratch, failure) = (self.scratch, Mutex::new(Ok(())));
        self.dispatcher.broadcast(threads, &|index| {
            // Scratch has no invariant for a panic to break.
            let mut scratch = scratch[index].0.lock().unwrap_or_else(PoisonError::into_inner);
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
