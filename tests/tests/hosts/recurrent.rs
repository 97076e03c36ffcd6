//! Recurrent and hybrid models, against an F32 run of the same weights on the host's own CPU backend.

use gyre_tests::sim::Simulator;

use crate::models::{Models, PHASES, Report, Subject, on_the_host};

/// An error may be this much above the host's, or else must be below the floor, which allows for F16 activations.
const MARGIN: f64 = 1.05;
const FLOOR: f64 = 1e-5;

const SEQUENCES: &str = "--sequences 2 --prompt 19";

/// Runs the model `name` in each of `types`. The reference has no drafts, so it needs no snapshots.
fn loses_no_more(
    models: &Models,
    subject: &Subject,
    name: &str,
    types: &[&str],
    options: &str,
) -> Vec<Report> {
    let without_drafts = options.split("--drafts").next().unwrap();
    models.record(&mut models.logits(&format!("{name}.f32"), without_drafts));
    let run = |kind| {
        let logits = || models.logits(&format!("{name}.{kind}"), options);
        let (ours, theirs) =
            (models.compare(subject.runs(&mut logits())), models.compare(on_the_host(&mut logits())));
        for phase in PHASES {
            let [ours, theirs] = [&ours, &theirs].map(|report| report.figure(phase, "nmse"));
            let run = format!("{name}.{kind} {options}, {phase}: {ours:.2e}, and {theirs:.2e} on the host");
            println!("{run}");
            assert!(ours <= theirs * MARGIN || ours < FLOOR, "{run}");
        }
        ours
    };
    types.iter().map(run).collect()
}

/// `op` is the recurrence's name, as the scheduler cuts it.
fn model(subject: Subject, name: &str, op: &str, has_snapshots: bool) {
    let Some(models) = Models::write(&["f32", "f16", "q4_K"].map(|kind| format!("{name}.{kind}"))) else {
        return;
    };
    let length =
        if let Subject::Cpu = subject { "--prompt 256 --singles 64" } else { "--prompt 70 --singles 8" };
    for report in loses_no_more(&models, &subject, name, &["f16", "q4_K"], length) {
        report.assert_whole_on(subject.name());
        assert_eq!(
            PHASES.map(|phase| report.count(phase, subject.name(), op)),
            [2, 2],
            "{}",
            report.0.stdout
        );
    }
    let drafts = has_snapshots.then(|| format!("{SEQUENCES} --drafts 2"));
    for options in [Some(SEQUENCES), drafts.as_deref()].into_iter().flatten() {
        loses_no_more(&models, &subject, name, &["f16"], options)[0].assert_whole_on(subject.name());
    }
}

macro_rules! on_each_device {
    ($($name:ident: $op:literal, $has_snapshots:literal;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn on_the_cpu() {
                model(Subject::Cpu, stringify!($name), $op, $has_snapshots);
            }

            #[test]
            fn on_a_gpu() {
                model(Subject::Gpu(Simulator::new("sm_86")), stringify!($name), $op, $has_snapshots);
            }
        }
    )*};
}

on_each_device! {
    qwen35: "GATED_DELT", true;
    nemotron_h: "SSM_SCAN", true;
    mamba: "SSM_SCAN", false;
}

/// Older hosts lay snapshots out in other ways, or have none. Each run gives a model, its options, and its recurrence
/// if gyre must take that.
fn in_an_older_host(tool: &str, runs: &[(&str, &str, Option<&str>)]) {
    let names: Vec<_> = runs.iter().map(|(name, ..)| format!("{name}.f32")).collect();
    let Some(models) = Models::write(&names).and_then(|models| models.in_host(tool)) else { return };
    for &(name, options, op) in runs {
        let options = format!("{SEQUENCES} {options}");
        let report = &loses_no_more(&models, &Subject::Cpu, name, &["f32"], &options)[0];
        let is_taken = |op| PHASES.iter().all(|phase| report.count(phase, "GYRE_CPU", op) == 2);
        assert!(op.is_none_or(is_taken), "{}", report.0.stdout);
    }
}

#[test]
fn build_7423_is_right() {
    in_an_older_host("llama-7423", &[("mamba", "", Some("SSM_SCAN")), ("mamba2", "", Some("SSM_SCAN"))]);
}

#[test]
fn build_9222_is_right() {
    let runs = [
        ("nemotron_h", "", Some("SSM_SCAN")),
        ("qwen35", "", Some("GATED_DELT")),
        ("qwen35", "--drafts 2", None),
    ];
    in_an_older_host("llama-9222", &runs);
}

/// Whole models on AMD's matrix cores, after the first-use checks, and not on the vector kernels that back those up.
#[test]
#[ignore = "takes minutes"]
fn llama_and_qwen35_match_the_cpu_on_rdna4() {
    // The longer batches multiply in F16, and the short one in INT8.
    let runs = ["--prompt 70 --singles 4", SEQUENCES, "--prompt 12 --singles 1"];
    for (name, own_kernel) in [("llama", "attention_mma"), ("qwen35", "chunk_scan_mma")] {
        let Some(models) = Models::write(&["f32", "q4_K"].map(|kind| format!("{name}.{kind}"))) else {
            return;
        };
        let subject = Subject::Gpu(Simulator::new("gfx1201"));
        for options in runs {
            loses_no_more(&models, &subject, name, &["q4_K"], options)[0].assert_whole_on(subject.name());
        }
        // By now the verdicts are cached, so these launches are the model's.
        let Subject::Gpu(machine) = &subject else { unreachable!() };
        let earlier = machine.launches().len();
        for options in runs {
            loses_no_more(&models, &subject, name, &["q4_K"], options);
        }
        let launches = machine.launches().split_off(earlier);
        for kernel in ["gemm_mma", "gemm_int8", "gemv_fused_dp4a", "attention_mma", own_kernel] {
            assert!(launches.contains(&format!("gyre_{kernel}")), "{name} never ran {kernel}");
        }
    }
}
