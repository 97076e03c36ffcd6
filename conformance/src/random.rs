//! Seeded data that is distributed like a model's. A card's speed depends on how many bits toggle.

use fastrand::Rng;

/// Longer data repeats after this many values. It is prime, so no two rows line up.
pub(crate) const PERIOD: usize = 1_000_003;

/// `count` draws.
pub fn values<T: Copy>(count: usize, draw: impl FnMut() -> T) -> Vec<T> {
    let mut values = Vec::with_capacity(count);
    values.extend(std::iter::repeat_with(draw).take(count.min(PERIOD)));
    while values.len() < count {
        values.extend_from_within(..PERIOD.min(count - values.len()));
    }
    values
}

/// Nearly normal, with a spread of 1.
fn normal(rng: &mut Rng) -> f32 {
    (rng.f32() + rng.f32() + rng.f32() - 1.5) * 2.0
}

/// Values with a spread of 1, and an outlier now and then.
pub fn activations(rng: &mut Rng, count: usize) -> Vec<f32> {
    values(count, || normal(rng) * if rng.u8(..) == 0 { 8.0 } else { 1.0 })
}

/// INT8 weights that reach both ends of their range.
pub fn quants(rng: &mut Rng, count: usize) -> Vec<i8> {
    values(count, || (normal(rng) * 32.0 * if rng.u8(..) == 0 { 4.0 } else { 1.0 }).round() as i8)
}

/// Positive scales near 0.01.
pub fn scales(rng: &mut Rng, count: usize) -> Vec<f32> {
    values(count, || 0.005 + 0.01 * rng.f32())
}
