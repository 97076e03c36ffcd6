//! Runs steps to their end on a private pool.

use std::any::Any;
use std::time::{Duration, Instant};

use gyre_graph::{Error, Queue, Step};
use rayon::ThreadPool;

use crate::buffer::{Locks, Operands};
use crate::matmul::Staging;
use crate::plan::CpuPlan;
use crate::scratch::Scratch;
use crate::workers::{MAX_THREADS, PARALLEL_WORK, Workers, new_pool};

pub(crate) struct CpuQueue {
    threads: usize,
    /// Started by the first run that needs it. It never shrinks, as hosts switch between two thread counts.
    pool: Option<ThreadPool>,
    /// One for each thread.
    scratch: Vec<Scratch>,
    staging: Staging,
}

impl CpuQueue {
    pub(crate) fn new(threads: usize) -> Self {
        CpuQueue { threads, pool: None, scratch: Vec::new(), staging: Staging::default() }
    }
}

fn plan_of(step: &Step) -> Result<&CpuPlan, Error> {
    (step.plan() as &dyn Any).downcast_ref().ok_or_else(crate::wrong_device)
}

impl Queue for CpuQueue {
    fn run(&mut self, steps: &[Step]) -> Result<(), Error> {
        let largest =
            steps.iter().try_fold(0, |work, step| plan_of(step).map(|plan| plan.work().max(work)))?;
        let threads = if largest < PARALLEL_WORK { 1 } else { self.threads };
        if threads > self.pool.as_ref().map_or(1, ThreadPool::current_num_threads) {
            self.pool = Some(new_pool(threads)?);
        }
        self.scratch.resize_with(self.scratch.len().max(threads), Scratch::default);

        let _locks = Locks::take(steps)?;
        let mut run_steps = || {
            let mut workers = Workers::new(&mut self.scratch[..threads]);
            steps.iter().try_for_each(|step| {
                // SAFETY: the locks are held until all steps end, and one step runs at a time.
                let operands = unsafe { Operands::of(step) }?;
                plan_of(step)?.run(operands, &mut workers, &mut self.staging)
            })
        };
        match &self.pool {
            Some(pool) if threads > 1 => pool.install(run_steps),
            _ => run_steps(),
        }
    }

    fn synchronize(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn time(&mut self, steps: &[Step]) -> Result<Duration, Error> {
        let start = Instant::now();
        self.run(steps)?;
        Ok(start.elapsed())
    }

    fn set_threads(&mut self, threads: usize) {
        self.threads = threads.clamp(1, MAX_THREADS);
    }
}
