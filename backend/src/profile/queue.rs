//! A queue that times each step of another.

use super::*;

/// Runs whose times may be outstanding. A host that waits only for events never asks for them.
const MAX_PENDING: usize = 16;

pub struct TimedQueue {
    profiler: &'static Profiler,
    device: Arc<dyn Device>,
    queue: Box<dyn Queue>,
    track: usize,
    threads: Option<usize>,
    pending: VecDeque<Run>,
}

struct Run {
    /// Since the profile began.
    started: Duration,
    /// Of each step.
    rows: Vec<usize>,
    timings: Timings,
}

impl TimedQueue {
    pub(super) fn new(profiler: &'static Profiler, device: Arc<dyn Device>, queue: Box<dyn Queue>) -> Self {
        let track = profiler.record().add_track(&device.info().name);
        Self { profiler, device, queue, track, threads: None, pending: VecDeque::new() }
    }

    /// Waits for all runs but the last `kept`, and records their times.
    fn collect(&mut self, kept: usize) -> Result<(), Error> {
        for Run { started, rows, timings } in self.pending.drain(..self.pending.len().saturating_sub(kept)) {
            let times = timings()?;
            self.profiler.record().add_run(self.track, started, rows.into_iter().zip(times));
        }
        Ok(())
    }
}

impl Queue for TimedQueue {
    fn run(&mut self, steps: &[Step]) -> Result<(), Error> {
        let info = self.device.info();
        // By now the host has named its thread count.
        let measure = || (info.description.clone(), Roofline::measure(&*self.device, self.threads));
        self.profiler.record().devices.entry(info.name.clone()).or_insert_with(measure);

        let started = self.profiler.start.elapsed();
        let timings = self.queue.run_timed(steps)?;
        let mut record = self.profiler.record();
        let rows = steps.iter().map(|step| record.row(&info.name, step.plan())).collect();
        drop(record);
        self.pending.push_back(Run { started, rows, timings });
        self.collect(if info.kind == gyre_graph::DeviceKind::Cpu { 0 } else { MAX_PENDING })
    }

    fn synchronize(&mut self) -> Result<(), Error> {
        self.queue.synchronize().and(self.collect(0))
    }

    fn time(&mut self, steps: &[Step]) -> Result<Duration, Error> {
        self.queue.time(steps)
    }

    fn set_threads(&mut self, threads: usize) {
        self.threads = Some(threads);
        self.queue.set_threads(threads);
    }

    fn copy(&mut self, from: &Operand, to: &Operand, bytes: usize) -> Result<(), Error> {
        self.queue.copy(from, to, bytes)
    }

    fn record(&mut self, event: &dyn Event) -> Result<(), Error> {
        self.queue.record(event)
    }

    fn wait(&mut self, event: &dyn Event) -> Result<(), Error> {
        self.queue.wait(event)
    }
}

impl Drop for TimedQueue {
    fn drop(&mut self) {
        if let Err(error) = self.collect(0) {
            log::debug!("the profile lacks its last steps: {error}");
        }
    }
}
