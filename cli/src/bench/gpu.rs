//! The benchmarks of a card. Every timed result of ours is also checked.

use gyre_gpu::arch::route::Int8Route;
use gyre_gpu::ops::Peak;
use half::bf16;

use super::peaks::{Rates, peak_of, peak_timer, print_peaks, print_shares};
use super::table::cells;
use super::*;

/// About as many values at each width, on both sides of what registers and shared memory hold.
const QUANTIZE_SHAPES: [[usize; 3]; 6] = [
    [16384, 3840, 1],
    [6144, 10240, 1],
    [3840, 16384, 1],
    [3780, 16640, 1],
    [1904, 33024, 1],
    [1056, 65536, 1],
];

/// The card as the settings have it, and then on each other INT8 route unless they name one.
pub fn routes(settings: &Settings, name: &str) -> Result<Vec<Arc<Gpu>>> {
    let options = &settings.gpu;
    let open = |int8_gemm, isa_cap| {
        // A bundle serves one feature level, and is stale at any other.
        let bundle_dir = options.bundle_dir.clone().filter(|_| isa_cap == options.isa_cap);
        devices::reopen(name, &GpuOptions { int8_gemm, isa_cap, bundle_dir, ..options.clone() }, settings)
    };
    let gpu = open(options.int8_gemm, options.isa_cap).context("the card is gone")?;
    let mut variants = vec![Arc::clone(&gpu)];
    if options.int8_gemm == Int8Preference::Auto {
        // Hopper runs the mma.sync kernel of older cards when it is held to their features.
        let older = gpu.props().target.caps().wgmma.then_some((Int8Preference::Tensor, Some(80)));
        let tensor = gpu.props().target.caps().mma.map(|_| Int8Preference::Tensor);
        let forced = tensor.into_iter().chain([Int8Preference::Blas, Int8Preference::Dp4a]);
        let forced = forced.map(|route| (route, options.isa_cap));
        // Without a compiler, the card does not open at another level.
        for other in older.into_iter().chain(forced).filter_map(|(route, isa_cap)| open(route, isa_cap)) {
            if variants.iter().all(|known| known.props().int8_route != other.props().int8_route) {
                variants.push(other);
            }
        }
    }
    Ok(variants)
}

pub fn run(args: &Args, settings: &Settings, name: &str) -> Result<()> {
    let variants = routes(settings, name)?;
    let mut bench = Bench { gpu: variants[0].clone(), rounds: args.rounds.into(), rng: Rng::with_seed(1) };
    // A language model's suites come first. They have their own layers, and take no shapes.
    if args.wants(Suite::Blocks) && args.shapes.is_empty() {
        super::layers::run_decode(&mut bench)?;
    }
    if args.wants(Suite::Prompts) && args.shapes.is_empty() {
        super::layers::run_prefill(&mut bench)?;
    }
    if args.wants(Suite::Attention) && args.shapes.is_empty() {
        super::attention::run(&mut bench, &args.layer)?;
    }
    bench.linear(&variants, &args.shapes(Suite::Linear, &Z_IMAGE_SHAPES))?;
    bench.decode(&args.shapes(Suite::Decode, &[[1, 4096, 14336]]))?;
    bench.quantize(&args.shapes(Suite::Quantize, &QUANTIZE_SHAPES))?;
    let shapes = [&Z_IMAGE_SHAPES[..], &super::formats::SHORT_SHAPES].concat();
    super::formats::run(&mut bench, &args.shapes(Suite::Formats, &shapes))?;
    bench.w4a8(&args.shapes(Suite::W4a8, &[[4096, 4096, 14336]]))?;
    Ok(())
}

/// Sets of weights, activations and output.
type VendorOperands = Vec<[Arc<dyn Buffer>; 3]>;

impl Bench {
    fn linear(&mut self, variants: &[Arc<Gpu>], shapes: &[[usize; 3]]) -> Result<()> {
        let route = |gpu: &Arc<Gpu>| gpu.props().int8_route;
        let mut headings: Vec<String> =
            variants.iter().map(route).map(|route: Int8Route| route.to_string()).collect();
        headings.extend([format!("{} G64", headings[0]), "bare BF16".into(), "bare INT8".into()]);
        let title = "ConvRot linear, F32 to F32, by kernel, beside the vendor's GEMMs alone (microseconds)";
        let mut table = Table::new(title, &headings);
        let mut log_times = vec![0.0; headings.len()];
        let peaks = Peak::available(&self.gpu.props().target);
        let (mut peak_rates, mut rates) = (vec![Vec::new(); peaks.len()], Vec::new());
        for &shape in shapes {
            progress::show(format!("timing ConvRot {}", label(shape)));
            let largest = rotation(shape[1]);
            let [usual, small] =
                [largest, largest.min(64)].map(|group| Linear::new(shape, group).problem(&mut self.rng));
            let (usual, small) = (usual?, small?);
            let packed = Linear { packed: true, ..Linear::new(shape, largest) }.problem(&mut self.rng).ok();
            let packed = packed.filter(|problem| self.gpu.plan(&problem.signature).is_ok());
            let kinds = [VendorGemm::Bf16, VendorGemm::Int8];
            let operands = [self.vendor_operands(kinds[0], shape)?, self.vendor_operands(kinds[1], shape)?];
            let baselines = [0, 1].map(|index| self.vendor_benchmark(kinds[index], shape, &operands[index]));
            let present = baselines.each_ref().map(Option::is_some);

            let layers = variants.iter().map(|gpu| (&**gpu, &usual)).chain([(&*variants[0], &small)]);
            let bounded = variants.iter().filter(|gpu| peak_of(gpu).is_some());
            let gemms: Vec<_> = bounded.filter_map(|gpu| Some((&**gpu, packed.as_ref()?))).collect();
            let entries: Vec<_> = gemms.iter().copied().chain(layers.clone()).collect();
            let loops = peaks.iter().map(|&peak| peak_timer(&self.gpu, peak));
            let others = baselines.into_iter().flatten().map(Ok).chain(loops).collect::<Result<_>>()?;
            let mut timed = self.benchmark(&entries, others)?.into_iter();
            let mut gemm_times = timed.by_ref().take(gemms.len()).collect::<Vec<_>>().into_iter();
            let ran = layers.map(|_| true).chain(present);
            let times: Vec<f64> =
                ran.map(|ran| if ran { timed.next() } else { None }.unwrap_or(f64::NAN)).collect();
            table.row(&label(shape), &cells(&times, 1, |seconds| seconds * 1e6));

            for ((&peak, samples), seconds) in peaks.iter().zip(&mut peak_rates).zip(timed) {
                samples.push(peak.operations(self.gpu.props()) / seconds);
            }
            for (gpu, layer) in variants.iter().zip(&times) {
                let samples = peaks.iter().zip(&peak_rates).find(|&(&peak, _)| Some(peak) == peak_of(gpu));
                let Some(&peak) = samples.and_then(|(_, samples)| samples.last()) else { continue };
                let gemm = gemm_times.next().unwrap_or(f64::NAN);
                let [layer, gemm] = [*layer, gemm].map(|seconds| operations(shape) / seconds);
                rates.push(Rates { route: route(gpu), shape, layer, gemm, peak });
            }
            log_times.iter_mut().zip(times).for_each(|(sum, time)| *sum += time.ln());
        }
        if !shapes.is_empty() {
            let mean = |sum: f64| (sum / shapes.len() as f64).exp();
            let work = mean(shapes.iter().map(|&shape| operations(shape).ln()).sum());
            let means: Vec<f64> = log_times.into_iter().map(mean).collect();
            table.row("TOPS, geometric mean", &cells(&means, 0, |seconds| work / seconds / 1e12));
            table.row("times bare BF16", &cells(&means, 2, |seconds| means[variants.len() + 1] / seconds));
        }
        print_peaks(&peaks, &peak_rates);
        variants.iter().for_each(|gpu| print_shares(route(gpu), &rates));
        Ok(())
    }

    fn vendor_operands(&mut self, kind: VendorGemm, [m, k, n]: [usize; 3]) -> Result<VendorOperands> {
        let mut draw = |count| -> Vec<u8> {
            match kind {
                VendorGemm::Int8 => bytemuck::cast_vec(random::quants(&mut self.rng, count)),
                VendorGemm::Bf16 => random::activations(&mut self.rng, count)
                    .into_iter()
                    .flat_map(|x| bf16::from_f32(x).to_ne_bytes())
                    .collect(),
            }
        };
        let (weights, activations) = (draw(n * k), draw(m * k));
        let upload = |data: &[u8]| {
            self.gpu.allocate(data.len()).and_then(|buffer| buffer.write(0, data).map(|()| buffer))
        };
        let set = |_| Ok([upload(&weights)?, upload(&activations)?, self.gpu.allocate(4 * m * n)?]);
        (0..copies(weights.len() + activations.len())).map(set).collect()
    }

    /// None if the library is missing or declines the shape.
    fn vendor_benchmark<'a>(
        &'a self,
        kind: VendorGemm,
        shape: [usize; 3],
        operands: &'a VendorOperands,
    ) -> Option<Timer<'a>> {
        let sets: Vec<[&dyn Buffer; 3]> =
            operands.iter().map(|set| set.each_ref().map(|buffer| &**buffer)).collect();
        let time = move |runs| self.gpu.time_vendor_gemm(kind, shape[0], shape[1], shape[2], &sets, runs);
        time(1).inspect_err(|why| log::warn!("no {kind:?} baseline for {}: {why}", label(shape))).ok()?;
        Some(Box::new(time))
    }

    fn stream(&mut self, table: &mut Table, name: &str, problem: &Problem, bytes: usize) -> Result<()> {
        progress::show(format!("timing {name}"));
        let (seconds, bandwidth) = self.beside_bandwidth(problem)?;
        table.row(name, &streaming_cells(seconds, bytes, bandwidth));
        Ok(())
    }

    fn decode(&mut self, shapes: &[[usize; 3]]) -> Result<()> {
        let mut table = streaming_table("Weights streamed from memory, F32 to F32");
        for &[_, k, n] in shapes {
            let shape = [1, k, n];
            let problem = Linear::new(shape, rotation(k)).problem(&mut self.rng)?;
            self.stream(&mut table, &format!("{} INT8", label(shape)), &problem, k * n)?;
            for group in w4a8_groups(k) {
                let problem = W4a8Layer::new(shape, group).problem(&mut self.rng)?;
                // Quants, scales and zero points.
                let bytes = problem.inputs.iter().map(Vec::len).sum::<usize>() - 4 * k;
                self.stream(&mut table, &format!("{} W4 G{group}", label(shape)), &problem, bytes)?;
            }
        }
        Ok(())
    }

    fn quantize(&mut self, shapes: &[[usize; 3]]) -> Result<()> {
        let mut table = streaming_table("Rotate and quantize, counting 5 bytes a value");
        for &[m, k, _] in shapes.iter().filter(|shape| rotation(shape[1]) > 0) {
            let problem = Problem::quantize(&mut self.rng, m, k, rotation(k))?;
            self.stream(&mut table, &format!("{m}x{k}"), &problem, 5 * m * k)?;
        }
        Ok(())
    }

    fn w4a8(&mut self, shapes: &[[usize; 3]]) -> Result<()> {
        let mut table = Table::new("W4A8, F32 to F32", &["us", "TOPS"]);
        for &shape in shapes {
            for group in w4a8_groups(shape[1]) {
                progress::show(format!("timing W4A8 {} G{group}", label(shape)));
                let problem = W4a8Layer::new(shape, group).problem(&mut self.rng)?;
                let seconds = self.benchmark(&[(&self.gpu, &problem)], Vec::new())?[0];
                let row = cells(&[seconds * 1e6, operations(shape) / seconds / 1e12], 1, |figure| figure);
                table.row(&format!("{} G{group}", label(shape)), &row);
            }
        }
        Ok(())
    }
}
