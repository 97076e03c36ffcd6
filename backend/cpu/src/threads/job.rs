//! Hands one short job after another to worker threads.
//!
//! The calling thread publishes a job in a slot, runs it too, and then waits only for the workers that joined. So a
//! worker that is asleep, or that has no core, delays nothing. Workers poll the slot for a while after each job, and
//! then go back to sleep in their pool.

use std::any::Any;
use std::{hint, mem};

use super::*;

/// How long a worker polls for the next job before it sleeps. This covers what a host does between two tokens.
const POLL_TIME: Duration = Duration::from_micros(500);

/// How often a waiting thread spins, for a few microseconds in all, before it starts to yield its core.
const SPINS: u32 = 128;

/// The fields of [`JobSlot::state`]: the number of active workers, whether a job is open, and that job's number.
const ACTIVE_WORKERS: u64 = OPEN - 1;
const OPEN: u64 = 1 << 16;
const NEXT_JOB: u64 = OPEN << 1;

/// Spins and then yields, since the thread that is waited for may need this one's core.
#[derive(Default)]
pub(super) struct Backoff(u32);

impl Backoff {
    pub(super) fn wait(&mut self) {
        if self.is_yielding() {
            thread::yield_now();
        } else {
            self.0 += 1;
            hint::spin_loop();
        }
    }

    fn is_yielding(&self) -> bool {
        self.0 == SPINS
    }
}

/// It is called with the index of the thread that runs it. The dispatching thread has index 0.
type Job<'a> = &'a (dyn Fn(usize) + Sync);

#[repr(align(128))]
pub(super) struct JobSlot {
    state: AtomicU64,
    /// How many threads the job wants.
    threads: AtomicUsize,
    /// Valid while the job is open, or a worker that found it open is active.
    job: UnsafeCell<Job<'static>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    /// By thread index.
    workers: Box<[Worker]>,
}

#[derive(Default)]
#[repr(align(128))]
struct Worker {
    /// Whether it is polling the slot, or has been woken to do so.
    is_polling: AtomicBool,
    last_job: LastJob,
}

/// The number of the last job that a worker joined. It changes often, so it is not on the cache line that the
/// dispatcher reads.
#[derive(Default)]
#[repr(align(64))]
struct LastJob(AtomicU64);

// SAFETY: the one dispatcher writes the job only while no worker may read it, and `state` orders the two.
unsafe impl Sync for JobSlot {}

impl JobSlot {
    pub(super) fn new(threads: usize) -> Self {
        JobSlot {
            state: AtomicU64::new(0),
            threads: AtomicUsize::new(0),
            job: UnsafeCell::new(&|_| {}),
            panic: Mutex::default(),
            workers: (0..threads).map(|_| Worker::default()).collect(),
        }
    }

    /// Joins each job once, until `should_stop` says so. Its argument is the time at which this worker began to yield.
    pub(super) fn poll(&self, index: usize, should_stop: impl Fn(Option<Instant>) -> bool) {
        let Worker { is_polling, last_job: LastJob(last_job) } = &self.workers[index];
        let is_wanted = |state: u64| {
            state & OPEN != 0
                && state / NEXT_JOB != last_job.load(Relaxed)
                && index < self.threads.load(Relaxed)
        };
        let (mut backoff, mut idle_since) = (Backoff::default(), None);
        loop {
            if is_wanted(self.state.load(Acquire)) {
                let state = self.state.fetch_add(1, Acquire);
                if is_wanted(state) {
                    last_job.store(state / NEXT_JOB, Relaxed);
                    // SAFETY: the job was open, so the dispatcher keeps it alive until this thread has left.
                    let job = unsafe { *self.job.get() };
                    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| job(index))) {
                        *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
                    }
                }
                self.state.fetch_sub(1, Release);
                (backoff, idle_since) = (Backoff::default(), None);
            } else if should_stop(idle_since) {
                // Either the dispatcher sees that this worker has stopped, or the worker sees a job published
                // meanwhile.
                is_polling.store(false, SeqCst);
                if !is_wanted(self.state.load(SeqCst)) || is_polling.swap(true, SeqCst) {
                    return;
                }
            } else {
                backoff.wait();
                idle_since = idle_since.or_else(|| backoff.is_yielding().then(Instant::now));
            }
        }
    }
}

/// The exclusive right to publish jobs in a slot.
pub(crate) struct Dispatcher<'a> {
    pub(super) slot: Option<&'a JobSlot>,
    /// The pool in which workers sleep when they do not poll.
    pub(super) pool: Option<(&'a rayon::ThreadPool, &'a Arc<JobSlot>)>,
}

impl Dispatcher<'_> {
    /// Calls `job` on this thread with index 0, and at most once for each other index below `threads` whose worker
    /// joins in time. A worker's panic is resumed here.
    pub(super) fn broadcast(&mut self, threads: usize, job: Job) {
        let Some(slot) = self.slot.filter(|_| threads > 1) else { return job(0) };
        // SAFETY: the last job is closed and its workers have left. This one is closed below and its workers are waited
        // for, even after a panic, so it is not used beyond its lifetime.
        unsafe { *slot.job.get() = mem::transmute::<Job, Job<'static>>(job) };
        slot.threads.store(threads, Relaxed);
        slot.state.fetch_add(NEXT_JOB + OPEN, SeqCst);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.wake_workers(threads);
            job(0);
        }));
        let (mut state, mut backoff) = (slot.state.fetch_sub(OPEN, AcqRel), Backoff::default());
        while state & ACTIVE_WORKERS != 0 {
            backoff.wait();
            state = slot.state.load(Acquire);
        }
        let worker_panic = slot.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = outcome.err().or(worker_panic) {
            resume_unwind(panic);
        }
    }

    fn wake_workers(&self, threads: usize) {
        let Some((pool, slot)) = self.pool else { return };
        for (index, Worker { is_polling, .. }) in slot.workers[..threads].iter().enumerate().skip(1) {
            if !is_polling.load(SeqCst) && !is_polling.swap(true, SeqCst) {
                let slot = Arc::clone(slot);
                pool.spawn(move || {
                    slot.poll(index, |idle| idle.is_some_and(|since| since.elapsed() > POLL_TIME))
                });
            }
        }
    }
}
