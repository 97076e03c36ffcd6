//! Threads that help the caller with one short job after another.
//!
//! The caller leads: it posts a job on a board, works on it, and then waits only for the helpers that joined in. So a
//! helper that is asleep, or that has no core to run on, holds nothing up. Helpers watch the board for a while after
//! each job, and then go back to their pool to sleep.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{hint, mem, ptr, thread};

use gyre_graph::Error;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// How long a helper waits for the next job. It spans what a host does between two tokens.
const LINGER: Duration = Duration::from_micros(500);

/// How often a waiting thread spins, for a few microseconds in all, before it starts to offer its core to others.
const SPINS: u32 = 128;

/// The parts of [`Board::door`]: how many helpers are inside, whether there is a job, and that job's number.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 16;
const NEXT_JOB: u64 = OPEN << 1;

/// OpenMP's `GOMP_parallel`: calls a function with an argument on so many threads, the caller's among them.
pub type OpenMpParallel =
    unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

static OPENMP: OnceLock<OpenMpParallel> = OnceLock::new();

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

pub(crate) fn new_pool(threads: usize) -> Result<ThreadPool, Error> {
    let builder =
        ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("gyre-cpu-{index}"));
    builder.build().map_err(|why| crate::failure(format!("cannot start {threads} threads: {why}")))
}

/// A wait for another thread, which may need this one's core to get on.
#[derive(Default)]
pub(crate) struct Backoff(u32);

impl Backoff {
    pub(crate) fn wait(&mut self) {
        if self.is_long() {
            thread::yield_now();
        } else {
            self.0 += 1;
            hint::spin_loop();
        }
    }

    fn is_long(&self) -> bool {
        self.0 == SPINS
    }
}

/// It takes the seat of the thread that calls it. The leader's is 0.
type Job<'a> = &'a (dyn Fn(usize) + Sync);

#[repr(align(128))]
struct Board {
    door: AtomicU64,
    /// The seats that the job wants.
    seats: AtomicUsize,
    /// Valid while the door is open or a helper that found it open is inside.
    job: UnsafeCell<Job<'static>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    /// By seat.
    helpers: Box<[Helper]>,
}

#[derive(Default)]
#[repr(align(128))]
struct Helper {
    /// Whether it is watching the board, or on its way there.
    is_watching: AtomicBool,
    last_job: LastJob,
}

/// The number of the last job that a helper joined. It changes often, so it is kept off the line that the leader reads.
#[derive(Default)]
#[repr(align(64))]
struct LastJob(AtomicU64);

// SAFETY: the one leader writes the job only while no helper may read it, and the door orders the two.
unsafe impl Sync for Board {}

impl Board {
    fn new(seats: usize) -> Self {
        Board {
            door: AtomicU64::new(0),
            seats: AtomicUsize::new(0),
            job: UnsafeCell::new(&|_| {}),
            panic: Mutex::default(),
            helpers: (0..seats).map(|_| Helper::default()).collect(),
        }
    }

    /// Joins each job once, until `leaves` says so. That is told when the present wait grew long.
    fn help(&self, seat: usize, leaves: impl Fn(Option<Instant>) -> bool) {
        let Helper { is_watching, last_job: LastJob(last_job) } = &self.helpers[seat];
        let is_wanted = |door: u64| {
            door & OPEN != 0 && door / NEXT_JOB != last_job.load(Relaxed) && seat < self.seats.load(Relaxed)
        };
        let (mut backoff, mut idle_since) = (Backoff::default(), None);
        loop {
            if is_wanted(self.door.load(Acquire)) {
                let door = self.door.fetch_add(1, Acquire);
                if is_wanted(door) {
                    last_job.store(door / NEXT_JOB, Relaxed);
                    // SAFETY: the door was open, so the leader keeps the job until this thread has left.
                    let job = unsafe { *self.job.get() };
                    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| job(seat))) {
                        *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
                    }
                }
                self.door.fetch_sub(1, Release);
                (backoff, idle_since) = (Backoff::default(), None);
            } else if leaves(idle_since) {
                // Either the leader sees that this helper is gone, or the helper sees a job posted meanwhile.
                is_watching.store(false, SeqCst);
                if !is_wanted(self.door.load(SeqCst)) || is_watching.swap(true, SeqCst) {
                    return;
                }
            } else {
                backoff.wait();
                idle_since = idle_since.or_else(|| backoff.is_long().then(Instant::now));
            }
        }
    }
}

/// An OpenMP region ends only when each of its threads has had a core. While other processes compete for those, that
/// takes a time slice, so the queue goes back to helpers that hold nothing up.
#[derive(Default)]
struct Stalls {
    /// By how much the time lost in regions exceeds the time worked in them, of late.
    excess: Duration,
    ends: Option<Instant>,
}

impl Stalls {
    /// Waking a thread takes less than this.
    const SHORTEST: Duration = Duration::from_micros(500);
    const MOST_EXCESS: Duration = Duration::from_millis(10);
    /// How long it is until regions are tried again.
    const RESPITE: Duration = Duration::from_secs(1);

    fn note(&mut self, worked: Duration, lost: Duration, now: Instant) {
        let lost = if lost < Self::SHORTEST { Duration::ZERO } else { lost };
        self.excess = (self.excess + lost).saturating_sub(worked);
        if self.excess > Self::MOST_EXCESS {
            *self = Self { excess: Duration::ZERO, ends: Some(now + Self::RESPITE) };
        }
    }

    fn forbid_regions(&self, now: Instant) -> bool {
        self.ends.is_some_and(|end| now < end)
    }
}

/// A queue's helpers.
#[derive(Default)]
pub(crate) struct Team {
    /// Started by the first run that needs it. It never shrinks, as hosts switch between two thread counts.
    helpers: Option<(ThreadPool, Arc<Board>)>,
    stalls: Stalls,
}

impl Team {
    /// Calls `run` on this thread, with the means to share jobs among `threads`, this one included.
    pub(crate) fn lead(
        &mut self,
        threads: usize,
        run: &mut dyn FnMut(Leader) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if threads == 1 {
            return run(Leader { board: None, pool: None });
        }
        if let Some(&parallel) = OPENMP.get()
            && let start = Instant::now()
            && !self.stalls.forbid_regions(start)
        {
            let mut worked = Duration::ZERO;
            let outcome = lead_openmp(parallel, threads, &mut |leader| {
                let start = Instant::now();
                run(leader).inspect(|()| worked = start.elapsed())
            });
            let now = Instant::now();
            self.stalls.note(worked, (now - start).saturating_sub(worked), now);
            return outcome;
        }
        let (pool, board) = match &mut self.helpers {
            Some(helpers) if helpers.1.helpers.len() >= threads => helpers,
            helpers => helpers.insert((new_pool(threads - 1)?, Arc::new(Board::new(threads)))),
        };
        run(Leader { board: Some(board), pool: Some((pool, board)) })
    }
}

fn lead_openmp(
    parallel: OpenMpParallel,
    threads: usize,
    run: &mut dyn FnMut(Leader) -> Result<(), Error>,
) -> Result<(), Error> {
    struct Region<'a> {
        board: Board,
        caller: thread::ThreadId,
        seats_taken: AtomicUsize,
        is_over: AtomicBool,
        lead: UnsafeCell<&'a mut dyn FnMut(&Board)>,
    }

    unsafe extern "C" fn enter(region: *mut c_void) {
        // SAFETY: this is the region below, which outlives its threads. They share only what is `Sync`.
        let region = unsafe { &*region.cast::<Region>() };
        if thread::current().id() == region.caller {
            // SAFETY: only the caller's thread gets here, and once.
            unsafe { (*region.lead.get())(&region.board) };
            region.is_over.store(true, Relaxed);
        } else {
            region.board.help(region.seats_taken.fetch_add(1, Relaxed), |_| region.is_over.load(Relaxed));
        }
    }

    let mut outcome = Ok(Ok(()));
    let mut lead = |board: &Board| {
        outcome = catch_unwind(AssertUnwindSafe(|| run(Leader { board: Some(board), pool: None })));
    };
    let region = Region {
        board: Board::new(threads),
        caller: thread::current().id(),
        seats_taken: AtomicUsize::new(1),
        is_over: AtomicBool::new(false),
        lead: UnsafeCell::new(&mut lead),
    };
    // SAFETY: `borrow_threads` was promised this function, which returns when all threads have. None unwinds.
    unsafe { parallel(enter, ptr::from_ref(&region).cast_mut().cast(), threads as c_uint, 0) };
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

/// The sole right to post jobs on a board.
pub(crate) struct Leader<'a> {
    board: Option<&'a Board>,
    /// Where helpers that have left the board are fetched from.
    pool: Option<(&'a ThreadPool, &'a Arc<Board>)>,
}

impl Leader<'_> {
    /// Calls `job` for seat 0, and at most once for each other of the `seats` whose helper turns up in time. A
    /// helper's panic continues here.
    pub(crate) fn share(&mut self, seats: usize, job: Job) {
        let Some(board) = self.board.filter(|_| seats > 1) else { return job(0) };
        // SAFETY: the door is shut and those who found it open have left. Below, it is shut again and they are
        // waited for, even after a panic, so the job is not used beyond its life.
        unsafe { *board.job.get() = mem::transmute::<Job, Job<'static>>(job) };
        board.seats.store(seats, Relaxed);
        board.door.fetch_add(NEXT_JOB + OPEN, SeqCst);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.fetch_helpers(seats);
            job(0);
        }));
        let (mut door, mut backoff) = (board.door.fetch_sub(OPEN, AcqRel), Backoff::default());
        while door & INSIDE != 0 {
            backoff.wait();
            door = board.door.load(Acquire);
        }
        let helpers_panic = board.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = outcome.err().or(helpers_panic) {
            resume_unwind(panic);
        }
    }

    fn fetch_helpers(&self, seats: usize) {
        let Some((pool, board)) = self.pool else { return };
        for (seat, Helper { is_watching, .. }) in board.helpers[..seats].iter().enumerate().skip(1) {
            if !is_watching.load(SeqCst) && !is_watching.swap(true, SeqCst) {
                let board = Arc::clone(board);
                pool.spawn(move || {
                    board.help(seat, |idle| idle.is_some_and(|since| since.elapsed() > LINGER))
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    /// Stands for an OpenMP runtime.
    unsafe extern "C" fn parallel(
        enter: unsafe extern "C" fn(*mut c_void),
        argument: *mut c_void,
        threads: c_uint,
        _flags: c_uint,
    ) {
        let argument = std::sync::atomic::AtomicPtr::new(argument);
        // SAFETY: the function is given its own argument.
        let call = || unsafe { enter(argument.load(Relaxed)) };
        thread::scope(|scope| {
            (1..threads).for_each(|_| drop(scope.spawn(call)));
            call();
        });
    }

    /// Many more threads than cores all meet in one job, and a panic on any seat reaches the leader alone.
    fn exercise(mut leader: Leader) -> Result<(), Error> {
        for faulty in [0, 5, 23] {
            let (everyone, calls) = (Barrier::new(24), AtomicUsize::new(0));
            let job = |seat: usize| {
                everyone.wait();
                calls.fetch_add(1_usize << seat, Relaxed);
                assert_ne!(seat, faulty);
            };
            assert!(catch_unwind(AssertUnwindSafe(|| leader.share(24, &job))).is_err());
            assert_eq!(calls.into_inner(), (1_usize << 24) - 1);
        }
        for round in 0..2000 {
            let (seats, called) = (1 + round % 7, AtomicUsize::new(0));
            leader.share(seats, &|seat| assert_eq!(called.fetch_or(1 << seat, Relaxed) >> seat & 1, 0));
            let called = called.into_inner();
            assert!(called & 1 == 1 && called >> seats == 0);
        }
        Ok(())
    }

    #[test]
    fn regions_are_left_for_a_while_once_they_lose_more_time_than_they_work() {
        let (now, micros) = (Instant::now(), Duration::from_micros);
        let mut stalls = Stalls::default();
        for (worked, lost) in [(5, 100), (20_000, 4000)] {
            (0..1000).for_each(|_| stalls.note(micros(worked), micros(lost), now));
            assert!(!stalls.forbid_regions(now));
        }
        (0..3).for_each(|_| stalls.note(micros(100), micros(4000), now));
        assert!(stalls.forbid_regions(now) && !stalls.forbid_regions(now + Stalls::RESPITE));
    }

    #[test]
    fn each_seat_is_called_at_most_once_and_panics_reach_the_leader() {
        Team::default().lead(24, &mut exercise).unwrap();
        lead_openmp(parallel, 24, &mut exercise).unwrap();
    }
}
