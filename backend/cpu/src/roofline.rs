//! The peak rate at which an ISA level multiplies INT8 exactly, with nothing to load.

use std::hint::black_box;
use std::time::{Duration, Instant};

use rayon::ThreadPool;

use crate::simd::{Int8Dot, vectorized};

/// Enough to hide the instructions' latency, and few enough for sixteen registers.
const ACCUMULATORS: usize = 12;

/// A millisecond or two, which dwarfs the time to wake the threads.
const ROUNDS: usize = 1 << 20;

/// Other programs can only slow a trial, so the best one counts.
const TRIALS: usize = 128;

/// No trial starts after this long. On the slow levels one takes many milliseconds.
const TIME_LIMIT: Duration = Duration::from_millis(250);

/// Operations per second, two to a multiply-add, on all of `pool` or else on this thread.
pub(crate) fn measure<S: Int8Dot>(simd: S, pool: Option<&ThreadPool>) -> f64 {
    let threads = pool.map_or(1, ThreadPool::current_num_threads);
    let operations = 2.0 * (threads * ACCUMULATORS * (S::BYTES / S::EXACT_PARTS)) as f64 * ROUNDS as f64;
    let trial = |_| {
        let start = Instant::now();
        match pool {
            Some(pool) => drop(pool.broadcast(|_| multiply(simd))),
            None => multiply(simd),
        }
        operations / start.elapsed().as_secs_f64()
    };
    let start = Instant::now();
    (0..TRIALS).take_while(|&done| done == 0 || start.elapsed() < TIME_LIMIT).map(trial).fold(0.0, f64::max)
}

fn multiply<S: Int8Dot>(simd: S) {
    vectorized!(simd, {
        let mut weights = simd.splat(black_box(0x5b27_c193));
        let activations = simd.splat(black_box(0x3ae9_74d5));
        let mut accumulators = [simd.zero(); ACCUMULATORS];
        for _ in 0..ROUNDS {
            for acc in &mut accumulators {
                simd.black_box(&mut weights);
                *acc = simd.dot_exact(*acc, weights, activations);
            }
        }
        let mut total = simd.zero();
        for acc in accumulators {
            total = simd.add_i32(total, acc);
        }
        black_box(total);
    });
}
