//! A memcpy on several threads, since one thread reads memory at a fraction of the speed of PCIe.
//!
//! A copy takes some tens of microseconds, and so does waking a thread. So the caller copies too and never waits for a
//! worker to wake, and workers spin for a while before they park. rayon's scopes do neither.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};
use std::{hint, mem};

/// Small enough that the threads finish together, and large enough for the processor's prefetchers.
const PIECE_BYTES: usize = 32 << 10;
/// Bridges the gaps within one upload, but gives the cores back before a host's CPU backend needs them.
const SPIN_TIME: Duration = Duration::from_micros(100);

/// One copy, which threads take a piece at a time.
struct Job {
    from: *const u8,
    to: *mut u8,
    bytes: usize,
    taken: AtomicUsize,
    copied: AtomicUsize,
    caller: Thread,
}

// SAFETY: each piece goes to one thread, and the caller lends both ranges until every piece is copied.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    /// Copies pieces until none is left to take.
    fn work(&self) {
        loop {
            let start = self.taken.fetch_add(PIECE_BYTES, Ordering::Relaxed);
            let bytes @ 1.. = self.bytes.saturating_sub(start).min(PIECE_BYTES) else { return };
            // SAFETY: the piece is in range and ours alone, and the caller waits until it is counted.
            unsafe { self.to.add(start).copy_from_nonoverlapping(self.from.add(start), bytes) };
            if self.copied.fetch_add(bytes, Ordering::Release) + bytes == self.bytes {
                self.caller.unpark();
            }
        }
    }
}

#[derive(Default)]
struct Shared {
    newest: Mutex<Option<Arc<Job>>>,
    job_count: AtomicUsize,
    is_stopping: AtomicBool,
}

impl Shared {
    fn newest(&self) -> MutexGuard<'_, Option<Arc<Job>>> {
        self.newest.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        let mut seen = 0;
        while !self.is_stopping.load(Ordering::Acquire) {
            let job = self.newest().clone();
            job.inspect(|job| job.work());
            wait_until(|| {
                let count = self.job_count.load(Ordering::Acquire);
                mem::replace(&mut seen, count) != count || self.is_stopping.load(Ordering::Acquire)
            });
        }
    }
}

/// Whoever makes `is_done` true must then unpark this thread.
fn wait_until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        if start.elapsed() < SPIN_TIME { hint::spin_loop() } else { thread::park() }
    }
}

pub(crate) struct ParallelCopy {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl ParallelCopy {
    /// `threads` counts the caller's. It does without those that the system refuses.
    pub fn new(threads: usize) -> Self {
        let shared = Arc::<Shared>::default();
        let spawn = |_| {
            let shared = shared.clone();
            thread::Builder::new().name("gyre-upload".into()).spawn(move || shared.serve()).ok()
        };
        Self { workers: (1..threads).map_while(spawn).collect(), shared }
    }

    pub fn copy(&mut self, to: &mut [u8], from: &[u8]) {
        assert_eq!(to.len(), from.len());
        let job = Arc::new(Job {
            from: from.as_ptr(),
            to: to.as_mut_ptr(),
            bytes: from.len(),
            taken: AtomicUsize::new(0),
            copied: AtomicUsize::new(0),
            caller: thread::current(),
        });
        *self.shared.newest() = Some(job.clone());
        self.shared.job_count.fetch_add(1, Ordering::Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        job.work();
        // A worker may be in a page fault, reading a mapped file from disk.
        wait_until(|| job.copied.load(Ordering::Acquire) == job.bytes);
    }
}

impl Drop for ParallelCopy {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Ordering::Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_has_arrived_when_a_copy_returns_and_no_other() {
        let from: Vec<u8> = (0..20 * PIECE_BYTES).map(|index| (index % 251) as u8 + 1).collect();
        for threads in [1, 2, 5] {
            let mut threads = ParallelCopy::new(threads);
            for round in 0..20 {
                for bytes in [0, 1, PIECE_BYTES, PIECE_BYTES + 1, from.len() - 77] {
                    let (from, mut to) = (&from[round..][..bytes], vec![0; bytes + 2]);
                    threads.copy(&mut to[1..=bytes], from);
                    assert!(to == [&[0], from, &[0]].concat(), "{bytes} bytes");
                }
                // The workers park.
                thread::sleep(2 * SPIN_TIME);
            }
        }
    }
}
