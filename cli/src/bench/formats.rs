//! The narrower weights of diffusion checkpoints, each beside the wider ones whose arithmetic they share.

use gyre_ops::four_bit::{GROUP, WeightFormat};

use super::table::cells;
use super::*;

/// A text encoder's layer, and a modulation layer.
pub const SHORT_SHAPES: [[usize; 3]; 2] = [[77, 4096, 10240], [1, 3072, 18432]];

pub fn run(bench: &mut Bench, shapes: &[[usize; 3]]) -> Result<()> {
    four_bits(bench, shapes)?;
    fp8(bench, shapes)
}

fn microseconds(times: &[f64]) -> Vec<String> {
    cells(times, 1, |seconds| seconds * 1e6)
}

fn shares(baseline: f64, times: &[f64]) -> Vec<String> {
    times.iter().map(|seconds| format!("{:.0}%", 100.0 * baseline / seconds)).collect()
}

fn time(bench: &Bench, problems: &[Problem]) -> Result<Vec<f64>> {
    bench.benchmark(&problems.iter().map(|problem| (&*bench.gpu, problem)).collect::<Vec<_>>(), Vec::new())
}

fn four_bits(bench: &mut Bench, shapes: &[[usize; 3]]) -> Result<()> {
    let title = "Four-bit ConvRot linear, F32 to F32 (microseconds, and the share of INT8's speed)";
    let mut table = Table::new(title, &["INT8", "W4A4", "W4A8", "W4A4", "W4A8"]);
    for &shape in shapes.iter().filter(|shape| shape[1].is_multiple_of(GROUP)) {
        progress::show(format!("timing four bits {}", label(shape)));
        let problems = [WeightFormat::Int8, WeightFormat::Int4, WeightFormat::Codebook]
            .map(|format| Linear::new(shape, rotation(shape[1])).with_format(format).problem(&mut bench.rng));
        let times = time(bench, &problems.into_iter().collect::<Result<Vec<_>, _>>()?)?;
        table.row(&label(shape), &[microseconds(&times), shares(times[0], &times[1..])].concat());
    }
    Ok(())
}

fn fp8(bench: &mut Bench, shapes: &[[usize; 3]]) -> Result<()> {
    let title =
        "FP8 matmul, F32 to F32 (microseconds, and the share of the speed of a cast and a BF16 matmul)";
    let mut table = Table::new(title, &["cast", "BF16", "E4M3", "E5M2", "E4M3", "E5M2"]);
    for &shape @ [_, k, n] in shapes {
        progress::show(format!("timing FP8 {}", label(shape)));
        let weights = TensorDesc::contiguous(DType::F8_E4M3, &[k, n])?;
        let cast = Signature::with_outputs(Op::Copy { to: DType::BF16 }, vec![weights], &[])?;
        let mut problems = vec![Problem::filled(&mut bench.rng, cast)];
        for dtype in [DType::BF16, DType::F8_E4M3, DType::F8_E5M2] {
            problems.push(Problem::matmul(&mut bench.rng, dtype, shape)?);
        }
        let times = time(bench, &problems)?;
        table.row(&label(shape), &[microseconds(&times), shares(times[0] + times[1], &times[2..])].concat());
    }
    Ok(())
}
