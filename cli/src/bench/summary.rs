//! The speeds in `gyre report`: a card's ceilings, and a few common ops as shares of them.

use gyre::DType::{Q4_K, Q6_K, Q8_0};
use gyre_gpu::ops::Peak;
use gyre_ops::Cost;
use gyre_ops::linear::Epilogue;

use super::peaks::peak_timer;
use super::table::cells;
use super::*;
use crate::output;

const ROUNDS: usize = 3;
/// The inputs and outputs of Llama-3-8B's widest matrices.
const K: usize = 4096;
const N: usize = 14336;

type Generate = Box<dyn Fn(&mut Rng) -> Result<Problem, gyre::Refusal>>;

fn rows(routes: &[Arc<Gpu>]) -> Vec<(String, &Gpu, Generate)> {
    let mut rows = Vec::<(_, _, Generate)>::new();
    let gpu = &*routes[0];
    for (dtype, m) in [(Q4_K, 1), (Q6_K, 1), (Q8_0, 1), (Q4_K, 16), (Q4_K, 512), (Q6_K, 512), (Q8_0, 512)] {
        let name = format!("{} {dtype}", label([m, K, N]));
        rows.push((name, gpu, Box::new(move |rng| Problem::matmul(rng, dtype, [m, K, N]))));
    }
    let gated = |m, k, n| FusedLayer::new(m, k, &[(Q4_K, n); 2], Epilogue::Gated(gyre::Unary::Silu));
    let experts = Some(Experts { count: 128, used: 8, share_input: true });
    for (name, layer) in [
        ("SwiGLU q4_K x 1", gated(1, K, N)),
        ("experts q4_K x 512", FusedLayer { experts, ..gated(512, 2048, 768) }),
    ] {
        rows.push((name.into(), gpu, Box::new(move |rng| layer.problem(rng))));
    }
    for gpu in routes {
        let name = format!("ConvRot {}", gpu.props().int8_route);
        rows.push((name, gpu, Box::new(|rng| Linear::new([4096, 3840, 3840], 256).problem(rng))));
    }
    for (queries, keys) in [(1, 16384), (512, 4096)] {
        let layer = AttentionLayer::new(128, [32, 8], queries, keys);
        rows.push((
            format!("attention {queries}x{keys}"),
            gpu,
            Box::new(move |rng| layer.host_problem(rng, 0)),
        ));
    }
    rows
}

/// A measurement that fails is named, and the others still run.
pub fn run(settings: &Settings) -> Result<()> {
    let routes = gpu::routes(settings, &devices::first_gpu(settings)?.info().name)?;
    let mut bench = Bench { gpu: routes[0].clone(), rounds: ROUNDS, rng: Rng::with_seed(1) };
    let mut failures = 0;
    let mut or_nan = |name: &str, figure: Result<f64>| {
        figure.unwrap_or_else(|error| {
            output::complain(format_args!("{name} failed: {error:#}"));
            failures += 1;
            f64::NAN
        })
    };

    let title = "Ceilings: a kernel that only reads, and loops that only multiply registers";
    let mut table = Table::new(title, &["GB/s", "TOPS"]);
    let bandwidth = or_nan("bandwidth", bench.bandwidth());
    table.row("bandwidth", &cells(&[bandwidth, f64::NAN], 0, |rate| rate / 1e9));
    let (mut headings, mut peaks) =
        (["us", "GB/s", "of bandwidth", "TOPS"].map(String::from).to_vec(), Vec::new());
    for peak in Peak::available(&bench.gpu.props().target) {
        let seconds =
            peak_timer(&bench.gpu, peak).and_then(|timer| Ok(bench.benchmark(&[], vec![timer])?[0]));
        let (name, rate) = (peak.to_string(), seconds.map(|it| peak.operations(bench.gpu.props()) / it));
        peaks.push(or_nan(&name, rate));
        table.row(&name, &cells(&[f64::NAN, peaks[peaks.len() - 1]], 1, |rate| rate / 1e12));
        headings.push(format!("of {}", name.split(',').next().unwrap_or_default()));
    }

    headings.push("kernels".into());
    let title =
        "Ops from F32 to F32, each verified. ConvRot is 4096x3840x3840, and attention has Llama 3's heads";
    let mut table = Table::new(title, &headings);
    for (name, gpu, generate) in rows(&routes) {
        let problem = generate(&mut bench.rng)?;
        let plan = gpu.plan(&problem.signature);
        let seconds = match plan {
            Ok(_) => or_nan(&name, bench.benchmark(&[(gpu, &problem)], Vec::new()).map(|times| times[0])),
            Err(_) => f64::NAN,
        };
        let Cost { bytes, operations, .. } = Cost::of(&problem.signature);
        let share = |work: f64, peak: f64| {
            let percent = 100.0 * work / seconds / peak;
            if percent.is_nan() { "-".into() } else { format!("{percent:.0}%") }
        };
        let mut row = cells(&[seconds * 1e6, bytes / seconds / 1e9, operations / seconds / 1e12], 1, |it| it);
        row.insert(2, share(bytes, bandwidth));
        row.extend(peaks.iter().map(|&peak| share(operations, peak)));
        row.push(plan.map_or_else(|why| format!("refused: {why}"), |plan| plan.route()));
        table.row(&name, &row);
    }
    // A route that names the BLAS does not show that the library took the work.
    let counts = routes.iter().flat_map(|gpu| gpu.details()).filter(|(label, _)| *label == "BLAS GEMMs");
    counts.for_each(|(label, text)| println!("{label}: {text}"));
    ensure!(failures == 0, "{failures} of the measurements failed");
    Ok(())
}
