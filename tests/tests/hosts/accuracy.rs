//! Quantized models lose no more on gyre than on the host's own CPU backend.

use std::os::unix::fs::symlink;
use std::process::Command;

use gyre_tests::sim::Simulator;
use gyre_tests::tools::{self, repository};

use crate::models::{Models, Report, Subject, on_the_host};
use crate::support::run;

const TYPES: [&str; 16] = [
    "f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K",
    "iq4_nl", "iq4_xs", "mxfp4",
];

/// A divergence may be this much above the host's, or else must be below the floor.
const MARGIN: f64 = 1.05;
const FLOOR: f64 = 1e-4;

/// Compares the two runs' mean KL divergence from the reference, over a prompt and the single tokens after it.
fn loses_no_more(
    models: &Models,
    subject: &Subject,
    name: &str,
    tokens: [usize; 2],
    logits: impl Fn() -> Command,
) {
    let divergence = |report: &Report| {
        let [prompt, singles] = tokens.map(|count| count as f64);
        (prompt * report.figure("prompt", "kl") + singles * report.figure("single", "kl"))
            / (prompt + singles)
    };
    let report = models.compare(subject.runs(&mut logits()));
    report.assert_whole_on(subject.name());
    let (ours, theirs) = (divergence(&report), divergence(&models.compare(on_the_host(&mut logits()))));
    println!("{name}: {ours:.3e} on {}, {theirs:.3e} on the host", subject.name());
    assert!(ours <= theirs * MARGIN || ours < FLOOR, "{name}: {ours} against the host's {theirs}");
}

fn every_type(subject: Subject, tokens @ [prompt, singles]: [usize; 2]) {
    let names = TYPES.map(|kind| format!("outliers.{kind}"));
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
fn every_type_on_a_gpu() {
    every_type(Subject::Gpu(Simulator::new("gfx1030")), [40, 8]);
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
    for name in ["f16", "q8_0", "q4_k_m"] {
        loses_no_more(&models, &Subject::Cpu, name, tokens, || logits(name));
    }
}
