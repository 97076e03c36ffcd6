//! Runs jobs on the threads of the host's OpenMP runtime.

use std::ffi::{c_uint, c_void};
use std::ptr;

use super::*;

/// OpenMP's `GOMP_parallel`: calls a function with an argument on so many threads, the caller's among them.
pub type OpenMpParallel =
    unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

pub(super) static OPENMP: OnceLock<OpenMpParallel> = OnceLock::new();

/// Makes every queue of the CPU device compute on the threads of the process's OpenMP runtime from now on.
///
/// Those threads spin for milliseconds after their last job. Where OpenMP code and gyre take turns, threads of
/// gyre's own would have to fight them for the cores.
///
/// # Safety
///
/// `parallel` must be the `GOMP_parallel` of a runtime that stays loaded.
pub unsafe fn borrow_threads(parallel: OpenMpParallel) {
    OPENMP.get_or_init(|| parallel);
}

/// An OpenMP region ends only when each of its threads has had a core. While other processes compete for the cores,
/// that takes a time slice, so the queue falls back to its own workers for a while.
#[derive(Default)]
pub(super) struct StallMonitor {
    /// By how much the time recently lost in regions exceeds the time spent working in them.
    excess: Duration,
    retry_at: Option<Instant>,
}

impl StallMonitor {
    /// Waking a thread takes less than this.
    const MIN_STALL: Duration = Duration::from_micros(500);
    const MAX_EXCESS: Duration = Duration::from_millis(10);
    /// How long it is until regions are tried again.
    const RETRY_AFTER: Duration = Duration::from_secs(1);

    pub(super) fn record(&mut self, worked: Duration, lost: Duration, now: Instant) {
        let lost = if lost < Self::MIN_STALL { Duration::ZERO } else { lost };
        self.excess = (self.excess + lost).saturating_sub(worked);
        if self.excess > Self::MAX_EXCESS {
            *self = Self { excess: Duration::ZERO, retry_at: Some(now + Self::RETRY_AFTER) };
        }
    }

    pub(super) fn is_stalled(&self, now: Instant) -> bool {
        self.retry_at.is_some_and(|end| now < end)
    }
}

/// Calls `run` on this thread, inside a parallel region whose other threads poll for its jobs.
pub(super) fn run_in_region(
    parallel: OpenMpParallel,
    threads: usize,
    run: &mut dyn FnMut(Dispatcher) -> Result<(), Error>,
) -> Result<(), Error> {
    struct Region<'a> {
        slot: JobSlot,
        caller: thread::ThreadId,
        next_index: AtomicUsize,
        is_over: AtomicBool,
        run: UnsafeCell<&'a mut dyn FnMut(&JobSlot)>,
    }

    unsafe extern "C" fn enter(region: *mut c_void) {
        // SAFETY: this is the region below, which outlives its threads. They share only what is `Sync`.
        let region = unsafe { &*region.cast::<Region>() };
        if thread::current().id() == region.caller {
            // SAFETY: only the caller's thread gets here, and once.
            unsafe { (*region.run.get())(&region.slot) };
            region.is_over.store(true, Relaxed);
        } else {
            region.slot.poll(region.next_index.fetch_add(1, Relaxed), |_| region.is_over.load(Relaxed));
        }
    }

    let mut outcome = Ok(Ok(()));
    let mut body = |slot: &JobSlot| {
        outcome = catch_unwind(AssertUnwindSafe(|| run(Dispatcher { slot: Some(slot), pool: None })));
    };
    let region = Region {
        slot: JobSlot::new(threads),
        caller: thread::current().id(),
        next_index: AtomicUsize::new(1),
        is_over: AtomicBool::new(false),
        run: UnsafeCell::new(&mut body),
    };
    // SAFETY: `borrow_threads` was promised this function, which returns when all threads have. None unwinds.
    unsafe { parallel(enter, ptr::from_ref(&region).cast_mut().cast(), threads as c_uint, 0) };
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regions_are_left_for_a_while_once_they_lose_more_time_than_they_work() {
        let (now, micros) = (Instant::now(), Duration::from_micros);
        let mut stalls = StallMonitor::default();
        for (worked, lost) in [(5, 100), (20_000, 4000)] {
            (0..1000).for_each(|_| stalls.record(micros(worked), micros(lost), now));
            assert!(!stalls.is_stalled(now));
        }
        (0..3).for_each(|_| stalls.record(micros(100), micros(4000), now));
        assert!(stalls.is_stalled(now) && !stalls.is_stalled(now + StallMonitor::RETRY_AFTER));
    }
}
