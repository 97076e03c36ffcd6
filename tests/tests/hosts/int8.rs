//! `GYRE_PRECISION=int8`: weights that are converted behind the host's back.

use std::process::Command;

use gyre_gpu::GpuOptions;
use gyre_tests::sim::Simulator;
use gyre_tests::tools;

use crate::models::{Models, PHASES, Subject};
use crate::sd::Generation;
use crate::support::{Printed, harness, run};

/// Eight bits for weights and activations cost about 1e-4, and each trip back through the host's type adds to it.
const MOST_NMSE: f64 = 4e-4;
/// No rounding to eight bits costs less.
const LEAST_NMSE: f64 = 1e-6;
/// Between two devices. Their INT8 layers are exact, but a last bit that differs before one can move a code.
const DEVICES_NMSE: f64 = 5e-4;
/// From the host's CPU backend, as for any quantized model.
const MODEL_NMSE: f64 = 2e-3;

pub fn in_int8(command: &mut Command) -> &mut Command {
    command.env("GYRE_PRECISION", "int8")
}

/// Checks that gyre's one line is that it converted `layers` layers.
#[track_caller]
pub fn assert_converted(printed: &Printed, layers: usize) {
    let expected = format!("converted {layers} linear layers");
    assert!(matches!(printed.log()[..], [line] if line.contains(&expected)), "{:#?}", printed.log());
}

fn weights_behave(subject: &Subject, layer: &str, facts: usize, converted: &str) {
    let Some(mut harness) = harness() else { return };
    let printed =
        run(in_int8(subject.runs(&mut harness)).args(["weights", subject.name()]).args(layer.split(' ')));
    for line in printed.lines() {
        let error: f64 = line.rsplit(' ').next().unwrap().parse().unwrap();
        let allowed = match line.split(':').next() {
            Some("exact") => 0.0..=0.0,
            Some("rounded") => LEAST_NMSE..=MOST_NMSE,
            _ => 0.0..=MOST_NMSE,
        };
        assert!(allowed.contains(&error), "{layer}: {line}");
    }
    assert_eq!(printed.lines().len(), facts, "{}", printed.stdout);
    assert!(printed.log()[0].ends_with(converted), "{:#?}", printed.log());
}

#[test]
fn converted_weights_can_be_read_written_and_looked_up() {
    for subject in [Subject::Cpu, Subject::Gpu(Simulator::new("sm_86"))] {
        weights_behave(&subject, "f16 192 40 all", 27, "1 f16 in groups of 64");
        weights_behave(&subject, "q8_0 256 21 all", 27, "1 q8_0 in groups of 256");
        weights_behave(&subject, "bf16 48 40 reads", 6, "1 bf16 in groups of 16");
    }
}

#[test]
#[ignore = "its attention takes the simulator long"]
fn only_long_attention_in_this_mode_runs_on_eight_bits() {
    let card = Subject::Gpu(Simulator::new("sm_86"));
    for (precision, tokens, is_expected) in
        [("int8", 1024, true), ("int8", 512, false), ("default", 1024, false)]
    {
        let Some(mut host) = Generation::Older.on(&card) else { return };
        host.envs([("GYRE_PRECISION", precision), ("GYRE_LOG", "debug")]);
        let printed = run(host.args(["bits", card.name(), "z_image", "1", "256", &tokens.to_string()]));
        let has_it = printed.log().iter().any(|line| line.contains("runs attention_int8("));
        assert_eq!(has_it, is_expected, "{precision} with {tokens} tokens");
    }
}

#[test]
fn a_large_matrix_is_converted_in_place_chunk_by_chunk() {
    weights_behave(&Subject::Cpu, "q8_0 4096 1030 reads", 6, "1 q8_0 in groups of 256");
}

/// Each of `models` has a number of layers to convert. Enough single tokens run for their graph to be replayed.
fn matches_the_cpu(models: &[(&str, usize)], on_card: impl Fn(&mut Command) -> &mut Command) {
    let Some(files) = Models::write(&models.iter().map(|model| model.0).collect::<Vec<_>>()) else { return };
    for &(name, layers) in models {
        let reference = files.folder().join("reference");
        assert_converted(&run(in_int8(&mut files.logits(name, "--write")).arg(reference)), layers);
        let report = files.compare(on_card(in_int8(&mut files.logits(name, ""))));
        report.assert_whole_on("GYRE0");
        assert!(report.0.stderr.contains(&format!("GYRE0 converted {layers} ")), "{:#?}", report.0.log());
        for phase in PHASES {
            let error = report.figure(phase, "nmse");
            println!("{name}: the {phase} logits are off by {error:.1e}");
            assert!(error <= DEVICES_NMSE);
        }
    }
}

#[test]
fn a_simulated_card_matches_the_cpu_and_replays_its_tokens() {
    let machine = Simulator::new("sm_86");
    matches_the_cpu(&[("narrow.q8_0", 14)], |command| command.envs(machine.environment()));
    assert!(machine.calls().is_empty() || machine.count_calls("cuGraphLaunch") == 2);
}

#[test]
fn converted_experts_stay_near_the_hosts_and_match_on_a_simulated_card() {
    let (name, machine) = ("qwen3moe.f16", Simulator::new("sm_86"));
    let Some(files) = Models::write(&[name]) else { return };
    let logits = || files.logits(name, "--prompt 12 --singles 2");
    files.record(&mut logits());
    let report = files.compare(in_int8(&mut logits()));
    report.assert_whole_on(Subject::Cpu.name());
    assert_converted(&report.0, 14);
    assert!(PHASES.iter().all(|phase| report.figure(phase, "nmse") <= MODEL_NMSE), "{}", report.0.stdout);

    run(in_int8(&mut logits()).arg("--write").arg(files.folder().join("reference")));
    let report = files.compare(in_int8(logits().envs(machine.environment())));
    report.assert_whole_on("GYRE0");
    assert!(report.0.stderr.contains("GYRE0 converted 14 "), "{:#?}", report.0.log());
    assert!(PHASES.iter().all(|phase| report.figure(phase, "nmse") <= DEVICES_NMSE), "{}", report.0.stdout);
}

#[test]
fn a_real_card_matches_the_cpu() {
    if gyre_gpu::discover(&GpuOptions::default()).is_empty() {
        return tools::skip("this machine has no GPU");
    }
    let models = [("outliers.f16", 14), ("qwen2.bf16", 14), ("llama.q8_0", 14), ("qwen3moe.q8_0", 14)];
    matches_the_cpu(&models, |command| command.env_remove("GYRE_GPU_LIBRARIES"));
}
