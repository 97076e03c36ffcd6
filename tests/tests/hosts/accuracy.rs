//! Quantized models lose no more on gyre than on the host's own CPU backend.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use gyre::DType;
use gyre_tests::sim::Simulator;
use gyre_tests::tools::{self, repository};

use crate::int8::{assert_converted, in_int8};
use crate::models::{Models, Report, Subject, on_the_host};
use crate::support::run;

/// A divergence may be this much above the host's, or else must be below the floor.
const MARGIN: f64 = 1.05;
const FLOOR: f64 = 1e-4;

/// What `GYRE_PRECISION=int8` may lose from the F16 file, as a multiple of what the host loses on Q8_0.
const INT8_MARGIN: f64 = 1.3;

/// The mean KL divergence from the reference, over a prompt and the single tokens after it.
fn divergence(report: &Report, tokens: [usize; 2]) -> f64 {
    let [prompt, singles] = tokens.map(|count| count as f64);
    (prompt * report.figure("prompt", "kl") + singles * report.figure("single", "kl")) / (prompt + singles)
}

/// Compares the divergence of two runs, and returns the host's.
fn loses_no_more(
    models: &Models,
    subject: &Subject,
    name: &str,
    tokens: [usize; 2],
    logits: impl Fn() -> Command,
) -> f64 {
    let divergence = |report: &Report| divergence(report, tokens);
    let report = models.compare(subject.runs(&mut logits()));
    report.assert_whole_on(subject.name());
    let (ours, theirs) = (divergence(&report), divergence(&models.compare(on_the_host(&mut logits()))));
    println!("{name}: {ours:.3e} on {}, {theirs:.3e} on the host", subject.name());
    assert!(ours <= theirs * MARGIN || ours < FLOOR, "{name}: {ours} against the host's {theirs}");
    theirs
}

fn every_type(subject: Subject, tokens @ [prompt, singles]: [usize; 2]) {
    let types = DType::FLOATS.iter().chain(DType::BLOCKS);
    let names: Vec<String> = types.map(|dtype| format!("outliers.{dtype}")).collect();
    let Some(models) = Models::write(&names) else { return };
    let options = format!("--prompt {prompt} --singles {singles}");
    models.record(&mut models.logits("outliers.f32", &options));
    for name in &names {
        loses_no_more(&models, &subject, name, tokens, || models.logits(name, &options));
    }
}

#[test]
fn every_type_on_the_cpu() {
    every_type(Subject::Cpu, [256, 128]);
}

#[test]
#[ignore = "takes a minute"]
fn every_type_on_a_gpu() {
    every_type(Subject::Gpu(Simulator::new("gfx1030")), [40, 8]);
}

/// A script in `tests/hosts/` whose first argument is the host's library.
fn script(name: &str) -> Option<Command> {
    let mut command = Command::new(tools::find("python")?.join("bin/python"));
    command.arg(repository().join("tests/hosts").join(name));
    // The released package lacks the newest types.
    command.env("PYTHONPATH", tools::find("llama-1.0-source")?.join("gguf-py"));
    command.arg(tools::find("llama-1.0")?.join("bin/libggml-base.so"));
    Some(command)
}

/// The blocks are so many that they name every entry of the largest codebook some sixteen times.
#[test]
fn random_blocks_of_every_type_decode_as_the_host_decodes_them() {
    const VALUES: usize = 1 << 18;
    let (mut rng, file) = (fastrand::Rng::with_seed(1), tempfile::NamedTempFile::new().unwrap());
    for &dtype in DType::BLOCKS.iter().chain(&[DType::F8_E4M3]) {
        let Some(mut dequantize) = script("dequantize.py") else { return };
        let mut blocks = vec![0; VALUES / dtype.block_values() * dtype.block_bytes()];
        rng.fill(&mut blocks);
        fs::write(&file, &blocks).unwrap();
        run(dequantize.args([dtype.name(), &VALUES.to_string()]).arg(file.path()));
        let (mut ours, theirs) =
            (vec![0.0; VALUES], bytemuck::pod_collect_to_vec::<_, f32>(&fs::read(&file).unwrap()));
        dtype.decode(&blocks, &mut ours);
        let differs = |&at: &usize| ours[at] != theirs[at] && !(ours[at].is_nan() && theirs[at].is_nan());
        assert_eq!((0..VALUES).find(differs).map(|at| (at, ours[at], theirs[at])), None, "{dtype}");
    }
}

/// So much is lost in storing most of these that it would hide a poor kernel from [`every_type`].
const NARROW_TYPES: &str = "f8_e4m3 nvfp4 iq3_xxs iq2_s iq2_xs iq2_xxs iq1_m iq1_s q2_0 q1_0 tq2_0 tq1_0";

/// Quantizes the first `layers` of `source`, and takes an F32 run of the quantized weights as the reference.
fn near_an_f32_run_of_the_same_weights(
    models: &Models,
    source: &Path,
    layers: usize,
    tokens: [usize; 2],
    logits: impl Fn(&str) -> Command,
) {
    for name in NARROW_TYPES.split(' ') {
        for (from, to) in [(source, name), (&models.file(name), "f32")] {
            let Some(mut requantize) = script("requantize.py") else { return };
            run(requantize.arg(from).arg(models.file(to)).args([to, "--layers", &layers.to_string()]));
        }
        models.record(&mut logits("f32"));
        loses_no_more(models, &Subject::Cpu, name, tokens, || logits(name));
        fs::remove_file(models.file(name)).unwrap();
    }
}

#[test]
#[ignore = "takes a minute"]
fn narrow_types_are_near_an_f32_run_of_the_same_weights() {
    let Some(models) = Models::write(&["outliers.f32"]) else { return };
    let logits = |name: &str| models.logits(name, "--prompt 256 --singles 128");
    near_an_f32_run_of_the_same_weights(&models, &models.file("outliers.f32"), 2, [256, 128], logits);
}

#[test]
#[ignore = "quantizing takes minutes"]
fn real_weights_of_narrow_types_are_near_an_f32_run_of_them() {
    let (Some(smollm2), Some(models)) = (tools::find("smollm2"), Models::write(&[""; 0])) else { return };
    let logits = |name: &str| {
        let mut command = models.logits(name, "--prompt 352 --singles 32");
        command.arg("--text").arg(repository().join("tests/data/prose.txt"));
        command
    };
    near_an_f32_run_of_the_same_weights(&models, &smollm2.join("f16.gguf"), 6, [352, 32], logits);
}

#[test]
fn a_real_model_on_the_cpu() {
    let (Some(smollm2), Some(host)) = (tools::find("smollm2"), tools::find("llama-9222")) else { return };
    let Some(models) = Models::write(&[""; 0]) else { return };
    for name in ["f16", "q8_0"] {
        symlink(smollm2.join(format!("{name}.gguf")), models.file(name)).unwrap();
    }
    run(Command::new(host.join("bin/llama-quantize"))
        .args(["f16", "q4_k_m"].map(|name| models.file(name)))
        .arg("Q4_K_M"));

    let tokens @ [prompt, singles] = [352, 32];
    let logits = |name| {
        let mut command = models.logits(name, &format!("--prompt {prompt} --singles {singles}"));
        command.arg("--text").arg(repository().join("tests/data/prose.txt"));
        command
    };
    models.record(&mut logits("f16"));
    let [_, of_q8_0, _] = ["f16", "q8_0", "q4_k_m"]
        .map(|name| loses_no_more(&models, &Subject::Cpu, name, tokens, || logits(name)));
    // From the Q8_0 file the weights are rounded twice, and the two losses add up.
    for (name, margin) in [("f16", INT8_MARGIN), ("q8_0", INT8_MARGIN + 1.0)] {
        let report = models.compare(in_int8(&mut logits(name)));
        report.assert_whole_on(Subject::Cpu.name());
        assert_converted(&report.0, 210);
        let ours = divergence(&report, tokens);
        println!("{name} as INT8: {ours:.3e}, which is {:.2} times the host's on Q8_0", ours / of_q8_0);
        assert!(ours <= margin * of_q8_0);
    }
}
