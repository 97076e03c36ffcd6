//! Timing on a card, for every suite.

use gyre_gpu::ops::read_memory;
use gyre_graph::{Error, Step};

use super::*;

const BANDWIDTH_BYTES: usize = 1 << 30;

pub struct Bench {
    pub gpu: Arc<Gpu>,
    pub rounds: usize,
    pub rng: Rng,
}

impl Bench {
    /// The seconds that each of `entries` takes, and then each of `baselines`. Each entry's result is checked.
    pub fn benchmark(&self, entries: &[(&Gpu, &Problem)], baselines: Vec<Timer<'_>>) -> Result<Vec<f64>> {
        let loaded: Vec<Vec<Loaded>> =
            entries.iter().map(|&(gpu, problem)| load_copies(gpu, problem)).collect::<Result<_, _>>()?;
        let ours = entries.iter().zip(&loaded).map(|(&(gpu, _), copies)| timer(gpu, copies));
        let mut candidates = ours.collect::<Result<Vec<_>, _>>()?;
        for baseline in baselines {
            candidates.push(baseline);
        }
        let times = median_times(&mut candidates, self.rounds)?;
        entries.iter().zip(&loaded).try_for_each(|((_, problem), copies)| copies[0].verify(problem))?;
        Ok(times.iter().map(|time| time.as_secs_f64()).collect())
    }

    /// A kernel that only reads.
    fn reader(&mut self) -> Result<Timer<'static>> {
        let buffer = self.gpu.allocate(BANDWIDTH_BYTES)?;
        buffer.write(0, bytemuck::cast_slice(&random::quants(&mut self.rng, BANDWIDTH_BYTES)))?;
        let mut stream = self.gpu.open_stream()?;
        Ok(Box::new(move |runs| -> Result<_, Error> {
            let address = buffer.address() as u64;
            Ok(stream
                .time(|stream| (0..runs).try_for_each(|_| read_memory(stream, address, BANDWIDTH_BYTES)))?
                / runs)
        }))
    }

    /// That kernel's bytes a second.
    pub fn bandwidth(&mut self) -> Result<f64> {
        let reader = self.reader()?;
        Ok(BANDWIDTH_BYTES as f64 / self.benchmark(&[], vec![reader])?[0])
    }

    /// Times `problem` beside that kernel. Returns its seconds, and the kernel's bytes a second.
    pub fn beside_bandwidth(&mut self, problem: &Problem) -> Result<(f64, f64)> {
        let reader = self.reader()?;
        let times = self.benchmark(&[(&self.gpu, problem)], vec![reader])?;
        Ok((times[0], BANDWIDTH_BYTES as f64 / times[1]))
    }
}

/// Replays `layers` steps, which are `copies` in turn, as a host does. A run is one of those steps.
pub fn replayer<'a>(device: &dyn Device, copies: &[Loaded], layers: usize) -> Result<Timer<'a>> {
    let steps: Arc<[Step]> = copies.iter().cycle().take(layers).map(|copy| copy.step.clone()).collect();
    let mut queue = device.open_queue()?;
    Ok(Box::new(move |runs| {
        let (replays, start) = (runs.div_ceil(layers as u32), Instant::now());
        (0..replays).try_for_each(|_| queue.replay(&steps))?;
        queue.synchronize()?;
        Ok(start.elapsed() / (replays * layers as u32))
    }))
}
