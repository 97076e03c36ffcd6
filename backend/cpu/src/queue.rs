//! Runs steps to their end with the help of a team.

use std::any::Any;
use std::time::{Duration, Instant};

use gyre_graph::{Error, Queue, Step};

use crate::buffer::{Locks, Operands};
use crate::ops::matmul::Staging;
use crate::ops::plan::CpuPlan;
use crate::threads::parallel::{MAX_THREADS, PARALLEL_WORK, Seat, Workers};
use crate::threads::pool::Team;

pub(crate) struct CpuQueue {
    threads: usize,
    team: Team,
    /// One for each thread.
    seats: Vec<Seat>,
    staging: Staging,
}

impl CpuQueue {
    pub(crate) fn new(threads: usize) -> Self {
        CpuQueue { threads, team: Team::default(), seats: Vec::new(), staging: Staging::default() }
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
        self.seats.resize_with(self.seats.len().max(threads), Seat::default);

        let _locks = Locks::take(steps)?;
        self.team.lead(threads, &mut |leader| {
            let mut workers = Workers::new(leader, &self.seats[..threads]);
            steps.iter().try_for_each(|step| {
                let plan = plan_of(step)?;
                // SAFETY: the locks are held until all steps end, one step runs at a time, and the plan is its own.
                let operands = unsafe { Operands::of(step, plan.spans()) }?;
                plan.run(operands, &mut workers, &mut self.staging)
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
