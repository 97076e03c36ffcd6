//! A queue's threads: its own, or those of the host's OpenMP runtime.

use super::openmp::{OPENMP, StallMonitor, run_in_region};
use super::*;
use crate::error::failure;

pub(crate) fn new_rayon_pool(threads: usize) -> Result<rayon::ThreadPool, Error> {
    let builder =
        rayon::ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("gyre-cpu-{index}"));
    builder.build().map_err(|why| failure(format!("cannot start {threads} threads: {why}")))
}

#[derive(Default)]
pub(crate) struct ThreadPool {
    /// Started by the first run that needs it. It never shrinks, as hosts switch between two thread counts.
    workers: Option<(rayon::ThreadPool, Arc<JobSlot>)>,
    stalls: StallMonitor,
}

impl ThreadPool {
    /// Calls `run` on this thread, with a dispatcher that shares jobs among `threads`, this one included.
    pub(crate) fn run(
        &mut self,
        threads: usize,
        run: &mut dyn FnMut(Dispatcher) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if threads == 1 {
            return run(Dispatcher { slot: None, pool: None });
        }
        if let Some(&parallel) = OPENMP.get()
            && let start = Instant::now()
            && !self.stalls.is_stalled(start)
        {
            let mut worked = Duration::ZERO;
            let outcome = run_in_region(parallel, threads, &mut |dispatcher| {
                let start = Instant::now();
                run(dispatcher).inspect(|()| worked = start.elapsed())
            });
            let now = Instant::now();
            self.stalls.record(worked, (now - start).saturating_sub(worked), now);
            return outcome;
        }
        let (pool, slot) = match &mut self.workers {
            Some(workers) if workers.0.current_num_threads() >= threads - 1 => workers,
            workers => workers.insert((new_rayon_pool(threads - 1)?, Arc::new(JobSlot::new(threads)))),
        };
        run(Dispatcher { slot: Some(slot), pool: Some((pool, slot)) })
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::{c_uint, c_void};
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Barrier;
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::atomic::{AtomicPtr, AtomicUsize};
    use std::thread;

    use super::*;

    /// Stands for an OpenMP runtime.
    unsafe extern "C" fn parallel(
        enter: unsafe extern "C" fn(*mut c_void),
        argument: *mut c_void,
        threads: c_uint,
        _flags: c_uint,
    ) {
        let argument = AtomicPtr::new(argument);
        // SAFETY: the function is given its own argument.
        let call = || unsafe { enter(argument.load(Relaxed)) };
        thread::scope(|scope| {
            (1..threads).for_each(|_| drop(scope.spawn(call)));
            call();
        });
    }

    /// Many more threads than cores all meet in one job, and a panic on any of them reaches only the caller.
    fn exercise(mut dispatcher: Dispatcher) -> Result<(), Error> {
        for faulty in [0, 5, 23] {
            let (everyone, calls) = (Barrier::new(24), AtomicUsize::new(0));
            let job = |index: usize| {
                everyone.wait();
                calls.fetch_add(1_usize << index, Relaxed);
                assert_ne!(index, faulty);
            };
            assert!(catch_unwind(AssertUnwindSafe(|| dispatcher.broadcast(24, &job))).is_err());
            assert_eq!(calls.into_inner(), (1_usize << 24) - 1);
        }
        for round in 0..2000 {
            let (threads, called) = (1 + round % 7, AtomicUsize::new(0));
            dispatcher.broadcast(threads, &|index| {
                assert_eq!(called.fetch_or(1 << index, Relaxed) >> index & 1, 0)
            });
            let called = called.into_inner();
            assert!(called & 1 == 1 && called >> threads == 0);
        }
        Ok(())
    }

    #[test]
    fn each_thread_is_called_at_most_once_and_panics_reach_the_caller() {
        ThreadPool::default().run(24, &mut exercise).unwrap();
        run_in_region(parallel, 24, &mut exercise).unwrap();
    }
}
