//! A memcpy on several threads, since one thread reads memory at a fraction of the speed of PCIe.
//!
//! A copy takes some tens of microseconds, and so does waking a thread. So the caller copies too and never waits for a
//! worker to wake, and workers spin for a while before they park. rayon's scopes do neither.

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

const PAGE_BYTES: usize = 4096;
/// Small enough that the threads finish together, and large enough that they seldom contend for the next.
const PIECE_BYTES: usize = 8 * PAGE_BYTES;
/// Bridges the matmul between two uploads of experts.
const SPIN_TIME: Duration = Duration::from_micros(400);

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
        let mut copied = 0;
        loop {
            let start = self.taken.fetch_add(PIECE_BYTES, Ordering::Relaxed);
            let bytes @ 1.. = self.bytes.saturating_sub(start).min(PIECE_BYTES) else { break };
            // SAFETY: the piece is in range and ours alone, and the caller waits until it is counted.
            unsafe { copy_piece(self.to.add(start), self.from.add(start), bytes) };
            copied += bytes;
        }
        if copied > 0 && self.copied.fetch_add(copied, Ordering::Release) + copied == self.bytes {
            self.caller.unpark();
        }
    }
}

/// Only the card reads the copy, so the stores bypass the cache, which saves fetching each line from its last owner.
/// The piece's pages are read side by side, since a hardware prefetcher starts over at each page.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
unsafe fn copy_piece(to: *mut u8, from: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    if bytes == PIECE_BYTES && to.addr().is_multiple_of(16) {
        use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};
        type Line = [__m128i; 4];
        for line in (0..PAGE_BYTES).step_by(size_of::<Line>()) {
            for at in (line..PIECE_BYTES).step_by(PAGE_BYTES) {
                // SAFETY: the caller's promise, the destination is aligned, and every x86-64 processor has SSE2.
                unsafe {
                    let (to, [a, b, c, d]) =
                        (to.add(at).cast::<__m128i>(), from.add(at).cast::<Line>().read_unaligned());
                    _mm_stream_si128(to, a);
                    _mm_stream_si128(to.add(1), b);
                    _mm_stream_si128(to.add(2), c);
                    _mm_stream_si128(to.add(3), d);
                }
            }
        }
        // SAFETY: it needs only SSE. No release store orders streaming stores, but this does.
        return unsafe { _mm_sfence() };
    }
    // SAFETY: the caller's promise.
    unsafe { to.copy_from_nonoverlapping(from, bytes) }
}

#[derive(Default)]
struct Shared {
    newest: RwLock<Option<Arc<Job>>>,
    job_count: AtomicUsize,
    is_stopping: AtomicBool,
}

impl Shared {
    fn serve(&self) {
        let mut seen = 0;
        while !self.is_stopping.load(Ordering::Acquire) {
            let job = self.newest.read().unwrap_or_else(PoisonError::into_inner).clone();
            job.inspect(|job| job.work());
            wait_until(|| {
                let count = self.job_count.load(Ordering::Acquire);
                mem::replace(&mut seen, count) != count || self.is_stopping.load(Ordering::Acquire)
            });
        }
    }
}

/// Whoever makes `is_done` true must then unpark this thread. The spin yields, since a host's CPU backend may need
/// every core.
fn wait_until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        if start.elapsed() < SPIN_TIME { thread::yield_now() } else { thread::park() }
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
        *self.shared.newest.write().unwrap_or_else(PoisonError::into_inner) = Some(job.clone());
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
                    // Both ends take every alignment.
                    let (from, margin) = (&from[2 * round..][..bytes], &[0; 20][..=round]);
                    let mut to = vec![0; bytes + 2 * margin.len()];
                    threads.copy(&mut to[margin.len()..][..bytes], from);
                    assert!(to == [margin, from, margin].concat(), "{bytes} bytes");
                }
                // The workers park.
                thread::sleep(2 * SPIN_TIME);
            }
        }
    }
}
