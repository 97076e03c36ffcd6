//! Quantizing a rotated row to four bits. Both quantizers search for the scales with the least squared error.

use std::array;
use std::sync::LazyLock;

use gyre_ops::formats::E4m3;

use super::codec::{QuantizedRow, SMALLEST_SCALE, round_within};
use crate::format::SCALE_GROUP;

/// comfy-kitchen's usual levels for W4A8, which some of its kernels have built in. They fit normal values that are
/// divided by the largest of their group.
pub const CODEBOOK: [f32; 16] = [
    -0.980602, -0.794529, -0.638165, -0.500986, -0.377321, -0.263187, -0.15521, -0.05072, 0.052541, 0.156985,
    0.265284, 0.379533, 0.502636, 0.638953, 0.794876, 0.980671,
];
/// 128 in E4M3, the largest group scale at which no level passes 127. Not every reader clamps them.
const LARGEST_GROUP_SCALE: u8 = 0x70;
/// The largest level at that scale.
const LARGEST_LEVEL: f32 = 126.0;
/// The group scales that are tried, in E4M3's steps from the one that fits the group's largest value.
const GROUP_SCALE_STEPS: [i8; 5] = [0, -1, 1, 2, 3];
/// Levels are whole numbers, so the nearest one changes only at multiples of a half. These span -128..128.
const HALVES: usize = 512;

/// W4A4's quants are symmetric, and leave out -8.
const LARGEST_QUANT: f32 = 7.0;
/// The shares of a row's largest magnitude at which W4A4 tries to clip. Normal values do best near two thirds.
const CLIPS: [f32; 9] = [1.0, 0.9, 0.8, 0.72, 0.65, 0.58, 0.5, 0.4, 0.3];
/// Independent sums, so that a loop is vectorized and still gives the same bits everywhere.
const LANES: usize = 16;

/// For each group scale and each half, the nearest level's code and its value on the INT8 grid.
static NEAREST: LazyLock<Vec<[(u8, i8); HALVES]>> = LazyLock::new(|| {
    let table = |scale: u8| {
        let levels = CODEBOOK.map(|level| round_within(level * f32::from(E4m3(scale)), 127.0));
        array::from_fn(|half| {
            let middle = (half as f32 - (HALVES / 2) as f32 + 0.5) / 2.0;
            let code = levels.windows(2).filter(|pair| pair[0] + pair[1] < 2.0 * middle).count();
            (code as u8, levels[code] as i8)
        })
    };
    (0..=LARGEST_GROUP_SCALE).map(table).collect()
});

/// `largest` is the row's largest magnitude.
pub fn w4a8(row: &[f32], largest: f32, packed: &mut [u8]) -> QuantizedRow {
    let scale = (largest / LARGEST_LEVEL).max(SMALLEST_SCALE);
    let mut quantized = QuantizedRow { scale, ..QuantizedRow::default() };
    let nearest = &*NEAREST;
    for (group, packed) in row.as_chunks::<SCALE_GROUP>().0.iter().zip(packed.chunks_mut(SCALE_GROUP / 2)) {
        let exact = group.map(|value| value / scale);
        let halves = exact.map(|value| (2.0 * value + (HALVES / 2) as f32) as u32 as usize % HALVES);
        let reach = exact.iter().fold(0.0_f32, |reach, value| reach.max(value.abs()));
        let fitting = E4m3::from_f32(reach / CODEBOOK[15]).0;
        let (mut least, mut best) = (f32::INFINITY, 0);
        for step in GROUP_SCALE_STEPS {
            let candidate = fitting.saturating_add_signed(step).clamp(1, LARGEST_GROUP_SCALE);
            let table = &nearest[usize::from(candidate)];
            let mut error = 0.0;
            for at in 0..SCALE_GROUP {
                let difference = exact[at] - f32::from(table[halves[at]].1);
                error += difference * difference;
            }
            if error < least {
                (least, best) = (error, candidate);
            }
        }
        let code = |at: usize| nearest[usize::from(best)][halves[at]].0;
        packed
            .iter_mut()
            .enumerate()
            .for_each(|(pair, byte)| *byte = code(2 * pair) | code(2 * pair + 1) << 4);
        quantized.group_scales.push(best);
        quantized.error += f64::from(least);
        quantized.weights += f64::from(exact.iter().map(|value| value * value).sum::<f32>());
    }
    quantized
}

/// `largest` is the row's largest magnitude.
pub fn w4a4(row: &[f32], largest: f32, packed: &mut [u8]) -> QuantizedRow {
    // In these units no square overflows or vanishes.
    let unit = (largest / LARGEST_QUANT).max(SMALLEST_SCALE);
    let row: Vec<_> = row.iter().map(|value| value / unit).collect();
    let fits = CLIPS.map(|clip| Fit::of(&row, clip));
    let best = fits.iter().max_by(|a, b| a.gain.total_cmp(&b.gain)).expect("there are clips");
    let step = Fit::of(&row, best.step).step;

    let mut quantized = QuantizedRow { scale: unit * step, ..QuantizedRow::default() };
    for (pair, byte) in row.as_chunks::<2>().0.iter().zip(packed) {
        let exact = pair.map(|value| value / step);
        let quants = exact.map(|value| round_within(value, LARGEST_QUANT));
        *byte = quants[0] as i8 as u8 & 15 | (quants[1] as i8 as u8) << 4;
        quantized.error += f64::from((exact[0] - quants[0]).powi(2) + (exact[1] - quants[1]).powi(2));
        quantized.weights += f64::from(exact[0].powi(2) + exact[1].powi(2));
    }
    quantized
}

/// The least-squares step for the quants that a trial step gives.
struct Fit {
    step: f32,
    /// How much of the row's sum of squares those quants then account for.
    gain: f32,
}

impl Fit {
    fn of(row: &[f32], trial: f32) -> Self {
        let (inverse, mut products, mut squares) = (trial.recip(), [0.0; LANES], [0.0; LANES]);
        for values in row.as_chunks::<LANES>().0 {
            for lane in 0..LANES {
                let quant = round_within(values[lane] * inverse, LARGEST_QUANT);
                products[lane] += quant * values[lane];
                squares[lane] += quant * quant;
            }
        }
        let [product, square] = [products, squares].map(|sums| sums.iter().sum::<f32>());
        let step = if square > 0.0 { product / square } else { 1.0 };
        Self { step, gain: step * product }
    }
}
