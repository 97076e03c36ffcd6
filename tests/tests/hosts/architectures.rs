//! Whole models of each architecture, against the host's own CPU backend.

use std::path::Path;

use gyre_gpu::arch::Target;
use gyre_gpu::jit::bundle;
use gyre_gpu::jit::compiler::Compiler;
use gyre_gpu::jit::sources::Sources;
use gyre_gpu::vendor::search::Search;
use gyre_tests::sim::{Library, Simulator};

use crate::models::{Models, PHASES, Report, Subject};
use crate::support::{plugin, run};

/// The largest normalized mean squared error of the logits, where only the order and width of sums differ.
pub const FLOAT_TOLERANCE: f64 = 1e-5;
/// The same where both sides round activations or the KV cache to blocks, each in its own way.
const BLOCK_TOLERANCE: f64 = 2e-3;

/// Runs a model with `options` on the host and on `subject`, and compares the logits.
pub fn matches_the_host(
    models: &Models,
    model: &str,
    options: &str,
    subject: &Subject,
    bundle: Option<&Path>,
) -> Report {
    models.record(&mut models.logits(model, options));
    let mut logits = models.logits(model, options);
    let report =
        models.compare(subject.runs(&mut logits).envs(bundle.map(|folder| ("GYRE_BUNDLE_DIR", folder))));
    let is_float = model.ends_with(".f16") && !options.contains("--cache");
    for phase in PHASES {
        let error = report.figure(phase, "nmse");
        let tolerance = if is_float { FLOAT_TOLERANCE } else { BLOCK_TOLERANCE };
        assert!(error <= tolerance, "{model} {options}: the {phase} logits are off by {error}");
    }
    report
}

fn runs_whole(models: &Models, model: &str, options: &str, subject: &Subject, bundle: Option<&Path>) {
    let report = matches_the_host(models, model, options, subject, bundle);
    report.assert_whole_on(subject.name());
    for phase in PHASES {
        let has_flash = report.count(phase, subject.name(), "FLASH_ATTN") > 0;
        assert_eq!(has_flash, !options.contains("--flash off"), "{model} {options}");
    }
}

/// With default options in F16 and in a type that such models ship in, and with flash attention off.
fn architecture(name: &str, blocks: &str, subject: Subject) {
    let [floats, blocks] = ["f16", blocks].map(|kind| format!("{name}.{kind}"));
    let Some(models) = Models::write(&[&floats, &blocks]) else { return };
    for (model, options) in [(&floats, ""), (&floats, "--flash off"), (&blocks, "")] {
        runs_whole(&models, model, options, &subject, None);
    }
}

macro_rules! architectures {
    ($subject:expr; $($test:ident: $name:literal $blocks:literal,)*) => {$(
        #[test]
        fn $test() {
            architecture($name, $blocks, $subject);
        }
    )*};
}

architectures! {
    Subject::Cpu;
    llama_on_the_cpu: "llama" "q4_K",
    qwen2_on_the_cpu: "qwen2" "q4_0",
    qwen3_on_the_cpu: "qwen3" "q6_K",
    qwen3_moe_on_the_cpu: "qwen3moe" "q4_K",
    gemma3_on_the_cpu: "gemma3" "q4_0",
    phi3_on_the_cpu: "phi3" "q8_0",
    gpt_oss_on_the_cpu: "gpt-oss" "mxfp4",
}

architectures! {
    Subject::Gpu(Simulator::new("sm_86"));
    llama_on_a_gpu: "llama" "q4_K",
    qwen3_moe_on_a_gpu: "qwen3moe" "q4_K",
}

architectures! {
    Subject::Gpu(Simulator::new("gfx1030"));
    phi3_and_its_rope_factors_on_a_gpu: "phi3" "q8_0",
}

#[test]
fn gpt_oss_runs_from_a_bundle_with_no_compiler_and_no_blas() {
    let Some(models) = Models::write(&["gpt-oss.mxfp4"]) else { return };
    let card = "gfx1030";
    let (target, builder): (Target, _) = (card.parse().unwrap(), Simulator::new(card).cards(0));
    let compiler =
        Compiler::find(&target, &Search::new(target.vendor(), Some(builder.library_dir()))).unwrap();
    let folder = models.folder().join("bundle");
    bundle::build(&compiler, Sources::embedded(), &gyre_gpu::ops::catalog(&target), &folder).unwrap();
    let bare = Simulator::new(card).without(Library::Compiler).without(Library::Comgr).without_blas();
    runs_whole(&models, "gpt-oss.mxfp4", "", &Subject::Gpu(bare), Some(&folder));
}

#[test]
fn every_cache_type_stays_on_the_device() {
    let Some(models) = Models::write(&["narrow.f16"]) else { return };
    for subject in [Subject::Cpu, Subject::Gpu(Simulator::new("gfx1030"))] {
        for cache in ["bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", "f8_e4m3"] {
            runs_whole(&models, "narrow.f16", &format!("--cache {cache}"), &subject, None);
        }
    }
}

#[test]
fn two_cards_share_the_layers_in_a_pipeline() {
    let Some(models) = Models::write(&["narrow.f16"]) else { return };
    let cards = Subject::Gpu(Simulator::new("sm_86").cards(2));
    let report = matches_the_host(&models, "narrow.f16", "", &cards, None);
    assert!(report.0.stderr.contains("pipeline parallelism enabled"), "{}", report.0.stderr);
    assert!(["GYRE0", "GYRE1"].iter().all(|card| report.count("prompt", card, "MUL_MAT") > 0));
}

/// The plugin, held to one card, plays the host's own backend. Its copy has a second card to tempt the host with.
#[test]
fn loading_gyre_beside_another_gpu_backend_moves_nothing() {
    let Some(models) = Models::write(&["qwen3moe.f16"]) else { return };
    let (gpu, copy) = (Subject::Gpu(Simulator::new("sm_86").cards(2)), models.folder().join("copy.so"));
    std::fs::copy(plugin(), &copy).unwrap();
    for options in ["--prompt 2 --singles 1", "--prompt 2 --singles 1 --on-cpu _exps"] {
        let [mut alone, mut beside] = [(); 2].map(|()| models.logits("qwen3moe.f16", options));
        let alone = run(gpu.runs(&mut alone).env("GYRE_DEVICES", "GYRE0"));
        gpu.runs(&mut beside).envs([("GYRE_DEVICES", "GYRE0"), ("GYRE_LOG", "info")]);
        let beside = run(beside.arg("--then-load").arg(&copy));
        assert!(beside.stderr.contains("offering GYRE1") && alone.stdout.contains("GYRE0 MUL_MAT"));
        assert_eq!(alone.stdout, beside.stdout);
    }
}

/// The plugin's CPU device plays the host's integrated GPU.
#[test]
fn nothing_is_offered_beside_an_integrated_gpu() {
    let Some(models) = Models::write(&["narrow.f16"]) else { return };
    let (gpu, copy) = (Subject::Gpu(Simulator::new("sm_86")), models.folder().join("copy.so"));
    std::fs::copy(plugin(), &copy).unwrap();
    let mut command = models.logits("narrow.f16", "--prompt 2 --singles 1");
    gpu.runs(&mut command).envs([("GYRE_DEVICES", "GYRE_CPU"), ("GYRE_LOG", "info")]);
    let printed = run(command.arg("--then-load").arg(&copy));
    assert!(printed.stderr.contains("nothing is offered") && !printed.stderr.contains("offering GYRE0"));
    assert!(printed.stdout.contains("GYRE_CPU MUL_MAT"));
}
