//! Checks and times kernel configurations on the first GPU, shipped or not.
//!
//! Each line of standard input is `SHAPE: VARIANT; VARIANT; ...`, and the variants of a line are timed in alternation.
//! `ci/tune/sweep.txt` shows every form.

mod variant;

use std::io;

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use gyre::Settings;
use gyre_conformance::timing::{Timer, load_copies, median_times};
use gyre_conformance::{Experts, Linear, Loaded, Problem, W4a8Layer};
use gyre_gpu::Gpu;
use gyre_gpu::ops::Addresses;
use gyre_graph::Device;
use variant::{Variant, numbers};

const ROUNDS: usize = 3;

fn main() -> Result<()> {
    let gpu = gyre_gpu::discover(&Settings::from_env()?.gpu).into_iter().next().context("there is no GPU")?;
    println!("{}", gpu.info().description);
    for line in io::stdin().lines() {
        let line = line?;
        if let Some((shape, variants)) = line.split_once(':').filter(|_| !line.starts_with('#')) {
            sweep(&gpu, shape, variants).with_context(|| format!("in the line for {shape}"))?;
        }
    }
    Ok(())
}

/// The problem, with its count of operations.
fn problem(text: &str) -> Result<(Problem, usize)> {
    let rng = &mut Rng::with_seed(1);
    let (kind, sizes) = text.trim().split_once(' ').context("a shape starts with its kind")?;
    let (problem, multiply_adds) = match (kind, numbers(sizes)?.as_slice()) {
        ("quantize", &[m, k]) => (Problem::quantize(rng, m, k, 256)?, 0),
        ("linear" | "packed", &[m, k, n]) => {
            let layer = Linear { packed: kind == "packed", ..Linear::new([m, k, n], 256) };
            (layer.problem(rng)?, m * k * n)
        }
        ("w4a8", &[m, k, n, group]) => (W4a8Layer::new([m, k, n], group).problem(rng)?, m * k * n),
        ("w4a8", &[m, k, n, group, count, used]) => {
            let experts = Some(Experts { count, used, share_input: true });
            let layer = W4a8Layer { experts, ..W4a8Layer::new([m, k, n], group) };
            (layer.problem(rng)?, m * used * k * n)
        }
        _ => return Err(anyhow!("unknown shape")),
    };
    Ok((problem, 2 * multiply_adds))
}

fn sweep(gpu: &Gpu, shape: &str, variants: &str) -> Result<()> {
    let (problem, operations) = problem(shape)?;
    let copies = load_copies(gpu, &problem)?;
    let variants: Vec<Variant> = variants
        .split(';')
        .map(|text| Variant::parse(gpu.props(), &problem.signature, text))
        .collect::<Result<_>>()?;
    let kernels: Vec<_> = variants.iter().flat_map(|variant| variant.launcher.kernels()).collect();
    gpu.open_stream()?.prepare(&kernels)?;
    ensure!(variants.iter().all(|it| it.launcher.zeroed_bytes() == 0), "a variant needs zeroed memory");
    let scratch =
        gpu.allocate(variants.iter().map(|variant| variant.launcher.scratch_bytes()).max().unwrap_or(0))?;

    let (mut timers, mut verdicts) = (Vec::new(), Vec::new());
    for variant in &variants {
        let mut timer = timer(gpu, variant, &copies, scratch.address() as u64)?;
        copies[0].poison()?;
        timer(1).with_context(|| variant.text.clone())?;
        verdicts
            .push(copies[0].verify(&problem).err().map(|why| format!("  WRONG: {why}")).unwrap_or_default());
        timers.push(timer);
    }
    let bytes = problem.inputs.iter().map(Vec::len).sum::<usize>() + problem.signature.output().span();
    println!("{shape}");
    for ((variant, time), verdict) in variants.iter().zip(median_times(&mut timers, ROUNDS)?).zip(verdicts) {
        let micros = time.as_secs_f64() * 1e6;
        let (tops, gigabytes) = (operations as f64 / micros / 1e6, bytes as f64 / micros / 1e3);
        println!("{micros:8.1} us {tops:5.0} TOPS {gigabytes:5.0} GB/s {}{verdict}", variant.text);
    }
    Ok(())
}

fn timer<'a>(gpu: &Gpu, variant: &'a Variant, copies: &'a [Loaded], scratch: u64) -> Result<Timer<'a>> {
    let mut stream = gpu.open_stream()?;
    let mut turns = copies.iter().cycle().map(|copy| {
        let inputs: Vec<u64> = copy.step.inputs().iter().map(|input| input.address() as u64).collect();
        (inputs, copy.step.output().address() as u64)
    });
    Ok(Box::new(move |runs| {
        let batch: Vec<_> = turns.by_ref().take(runs as usize).collect();
        let time = stream.time(|stream| {
            batch.iter().try_for_each(|(inputs, output)| {
                variant.launcher.launch(
                    stream,
                    &Addresses {
                        inputs,
                        outputs: &[*output],
                        scratch,
                        zeroed: 0,
                        neighbours: Default::default(),
                    },
                )
            })
        })?;
        Ok(time / runs)
    }))
}
