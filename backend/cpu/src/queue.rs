//! A synchronous queue: it runs steps to completion on the calling thread and a thread pool.

use std::any::Any;
use std::time::{Duration, Instant};

use gyre_graph::{Error, Queue, Step};

use crate::buffer::{Locks, Operands};
use crate::error::wrong_device;
use crate::ops::{CpuPlan, Workspace};
use crate::threads::{MAX_THREADS, MIN_PARALLEL_COST, ThreadPool, ThreadScratch, Threads};

#[derive(Default)]
pub(crate) struct CpuQueue {
    threads: usize,
    pool: ThreadPool,
    /// One for each thread.
    scratch: Vec<ThreadScratch>,
    workspace: Workspace,
}

impl CpuQueue {
    pub(crate) fn new(threads: usize) -> Self {
        CpuQueue { threads, ..Self::default() }
    }
}

fn plan_of(step: &Step) -> Result<&CpuPlan, Error> {
    (step.plan() as &dyn Any).downcast_ref().ok_or_else(wrong_device)
}

impl Queue for CpuQueue {
    fn run(&mut self, steps: &[Step]) -> Result<(), Error> {
        let largest =
            steps.iter().try_fold(0, |cost, step| plan_of(step).map(|plan| plan.cost().max(cost)))?;
        let threads = if largest < MIN_PARALLEL_COST { 1 } else { self.threads };
        self.scratch.resize_with(self.scratch.len().max(threads), ThreadScratch::default);

        let _locks = Locks::take(steps)?;
        self.pool.run(threads, &mut |dispatcher| {
            let mut threads = Threads::new(dispatcher, &self.scratch[..threads]);
            steps.iter().try_for_each(|step| {
                let plan = plan_of(step)?;
                let run = |operands: Operands| plan.run(operands, &mut threads, &mut self.workspace);
                // SAFETY: the locks are held until all steps end, one step runs at a time, and the plan is the step's.
                unsafe { Operands::with(step, plan.spans(), run) }
            })
        })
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
