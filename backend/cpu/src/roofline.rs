//! How fast a tier multiplies INT8 exactly when nothing has to be loaded.

use std::hint::black_box;
use std::time::{Duration, Instant};

use rayon::ThreadPool;

use crate::simd::Simd;

/// Independent sums: enough to hide the instructions' latency, and few enough for sixteen registers.
const SUMS: usize = 12;

/// A millisecond or two, which dwarfs the time to wake the threads.
const ROUNDS: usize = 1 << 20;

/// Other programs can only slow a trial, so the best one counts.
const TRIALS: usize = 128;

/// No trial starts after this long. Those of the slow tiers take many times a millisecond.
const PATIENCE: Duration = Duration::from_millis(250);

/// Operations per second, two to a multiply-add, on all of `pool` or else on this thread.
pub(crate) fn measure<S: Simd>(simd: S, pool: Option<&ThreadPool>) -> f64 {
    let threads = pool.map_or(1, ThreadPool::current_num_threads);
    let operations = 2.0 * (threads * SUMS * (S::BYTES / S::EXACT_PARTS)) as f64 * ROUNDS as f64;
    let trial = |_| {
        let start = Instant::now();
        match pool {
            Some(pool) => drop(pool.broadcast(|_| multiply(simd))),
            None => multiply(simd),
        }
        operations / start.elapsed().as_secs_f64()
    };
    let start = Instant::now();
    (0..TRIALS).take_while(|&done| done == 0 || start.elapsed() < PATIENCE).map(trial).fold(0.0, f64::max)
}

fn multiply<S: Simd>(simd: S) {
    simd.enter(
        #[inline(always)]
        || {
            let mut weights = simd.splat(black_box(0x5b27_c193));
            let codes = simd.splat(black_box(0x3ae9_74d5));
            let mut sums = [simd.zero(); SUMS];
            for _ in 0..ROUNDS {
                for sum in &mut sums {
                    simd.conceal(&mut weights);
                    *sum = simd.dot_exact(*sum, weights, codes);
                }
            }
            let mut total = simd.zero();
            for sum in sums {
                total = simd.add_i32(total, sum);
            }
            black_box(total);
        },
    );
}
