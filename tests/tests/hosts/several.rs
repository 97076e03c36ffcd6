//! One model on several devices.

use gyre_tests::sim::Simulator;

use crate::models::{Models, PHASES};
use crate::support::run;

/// The prompt is six batches, which is more than the scheduler has copies of its inputs.
const OPTIONS: &str = "--prompt 12 --batch 2 --singles 3";

/// The simulator runs queued work only when something waits for it, so a missing wait between the cards would show.
fn two_devices_match_one(machine: &Simulator, model: &str, settings: &[(&str, &str)]) -> Option<()> {
    let models = Models::write(&[model])?;
    let logits = |options: &str| {
        let mut logits = models.logits(model, &format!("{OPTIONS} {options}"));
        logits.envs(machine.environment()).envs(settings.iter().copied());
        logits
    };
    run(logits("--device GYRE0 --write").arg(models.folder().join("reference")));
    assert_eq!(machine.count_calls("PeerAsync"), 0);
    // Equal shares would leave the second device only the output. These give each a layer.
    let report = models.compare(&mut logits("--shares 1,2"));
    assert!(report.0.stderr.contains("pipeline parallelism enabled"), "{}", report.0.stderr);
    for phase in PHASES {
        assert_eq!(report.figure(phase, "nmse"), 0.0, "{phase}");
        assert!(["GYRE0", "GYRE1"].iter().all(|device| report.count(phase, device, "FLASH_ATTN") > 0));
    }
    assert_eq!(machine.count_calls("PeerAsync"), 6 + 3, "each batch crosses once");
    Some(())
}

#[test]
fn layers_on_two_cards_run_as_a_pipeline_and_match_one_card() {
    let machine = Simulator::new("sm_86").cards(2);
    if two_devices_match_one(&machine, "llama.f16", &[]).is_some() {
        assert_eq!(machine.count_calls("EnablePeerAccess"), 0);
    }
}

#[test]
fn cards_map_each_other_once_when_that_is_asked_for() {
    let machine = Simulator::new("gfx1030").cards(2);
    if two_devices_match_one(&machine, "phi3.f16", &[("GYRE_PEER_ACCESS", "on")]).is_some() {
        assert_eq!(machine.count_calls("EnablePeerAccess"), 1);
    }
}

#[test]
fn one_card_serves_as_two_devices() {
    two_devices_match_one(
        &Simulator::new("sm_86"),
        "llama.f16",
        &[("GYRE_DEVICES_PER_CARD", "2"), ("GYRE_PEER_ACCESS", "on")],
    );
}

#[test]
fn an_integrated_gpu_gets_every_layer_alone_and_none_beside_a_card() {
    let Some(models) = Models::write(&["llama.f16"]) else { return };
    for (cards, used, idle) in [(1, "GYRE0", "GYRE_CPU"), (2, "GYRE1", "GYRE0")] {
        let machine = Simulator::new("sm_86").cards(cards).integrated("sm_86");
        let mut logits = models.logits("llama.f16", "--prompt 2 --batch 2 --singles 1 --write");
        let log = run(logits.arg(models.folder().join("unused")).envs(machine.environment())).stderr;
        let has_layers = |device| log.contains(&format!("{device} model buffer size"));
        assert!(has_layers(used) && !has_layers(idle), "{log}");
    }
}

#[test]
#[ignore = "compiles kernels for the halves of each tensor"]
fn tensors_divide_between_two_cards_and_rows_do_not() {
    let Some(models) = Models::write(&["llama.f16"]) else { return };
    let machine = Simulator::new("sm_86").cards(2);
    let logits = |mode: &str| {
        let mut logits = models.logits("llama.f16", &format!("{OPTIONS} --split {mode}"));
        logits.envs(machine.environment());
        logits
    };
    models.record(&mut logits("layer"));
    let report = models.compare(&mut logits("tensor"));
    for phase in PHASES {
        assert!(report.figure(phase, "nmse") < 1e-5, "{}", report.0.stdout);
        assert_eq!(report.count(phase, "Meta(GYRE0,GYRE1)", "splits"), 1);
    }
    let refusal = logits("row").output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&refusal).contains("does not support split buffers"));
}
