//! `GYRE0` inside a host, on the simulated GPU.

use std::process::Command;

use gyre_tests::sim::Simulator;

use crate::backend_ops::{passes_with_cases_of, test_backend_ops};
use crate::convrot::matches_the_fork;
use crate::support::{self, run};
use crate::support_check::failures_are_statuses;

fn machine() -> Simulator {
    Simulator::new("sm_86")
}

fn harness(machine: &Simulator, devices: Option<&str>) -> Option<Command> {
    let mut harness = support::harness()?;
    harness.envs(machine.environment()).envs(devices.map(|names| ("GYRE_DEVICES", names)));
    Some(harness)
}

fn offered(machine: &Simulator, devices: Option<&str>) -> Option<Vec<String>> {
    let printed = run(harness(machine, devices)?.arg("devices"));
    Some(printed.stdout.lines().filter(|line| line.starts_with("GYRE")).map(str::to_owned).collect())
}

#[test]
fn a_host_built_like_stable_diffusion_is_offered_the_cards_or_what_is_named() {
    let machine = machine().cards(2);
    let (gpu, cpu) = ("GYRE1: GPU of GYRE, own memory", "GYRE_CPU: IGPU of GYRE, host memory");
    let Some(by_default) = offered(&machine, None) else { return };
    assert_eq!(by_default, ["GYRE0: GPU of GYRE, own memory", gpu]);
    assert_eq!(offered(&machine, Some("GYRE1")).unwrap(), [gpu]);
    assert_eq!(offered(&machine, Some("GYRE1,GYRE_CPU")).unwrap(), [gpu, cpu]);
}

#[test]
fn an_integrated_gpu_yields_to_a_card_and_not_to_the_cpu() {
    let beside = Simulator::new("gfx1100").cards(2).integrated("gfx1036");
    let (integrated, card) = ("GYRE0: IGPU of GYRE, own memory", "GYRE1: GPU of GYRE, own memory");
    let Some(by_default) = offered(&beside, None) else { return };
    assert_eq!(by_default, [card, integrated]);
    assert_eq!(offered(&beside, Some("GYRE0,GYRE1")).unwrap(), [integrated, card]);
    let alone = Simulator::new("sm_121").integrated("sm_121");
    assert_eq!(offered(&alone, None).unwrap(), [integrated]);
    assert_eq!(offered(&alone, Some("GYRE0")).unwrap(), [integrated]);
    assert_eq!(offered(&alone, Some("GYRE0,GYRE_CPU")).unwrap()[0], "GYRE0: GPU of GYRE, own memory");
}

#[test]
fn the_cpu_is_not_offered_beside_another_backends_gpu() {
    let machine = machine();
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("copy.so");
    std::fs::copy(support::plugin(), &copy).unwrap();
    // The plugin itself plays the other backend, and its copy is the one that must stand back.
    let Some(mut harness) = harness(&machine, Some("GYRE0")) else { return };
    assert_eq!(run(harness.arg("copy").arg(copy)).lines(), ["GYRE0"]);
}

#[test]
fn loading_makes_no_gpu_context() {
    let machine = machine();
    let has_context = || machine.calls().iter().any(|call| call.contains("Ctx"));
    let Some(mut on_the_cpu) = harness(&machine, Some("GYRE0,GYRE_CPU")) else { return };
    run(on_the_cpu.args(["unmarked", "GYRE_CPU"]));
    assert!(!machine.calls().is_empty() && !has_context(), "{:?}", machine.calls());
    run(harness(&machine, Some("GYRE0")).unwrap().args(["transfers", "GYRE0"]));
    assert!(has_context());
}

#[test]
fn partial_transfers_and_views_reach_the_right_bytes() {
    let machine = machine();
    let Some(mut harness) = harness(&machine, Some("GYRE0")) else { return };
    assert_eq!(run(harness.args(["transfers", "GYRE0"])).stdout, "9 1 2 3 9 9 7 7 9 1 2 9 ");
}

#[test]
fn failures_on_a_gpu_are_statuses() {
    let machine = machine();
    let Some(mut harness) = harness(&machine, Some("GYRE0")) else { return };
    let printed = failures_are_statuses(&mut harness, "GYRE0");
    let [.., allocation, stranded] = printed.log()[..] else { panic!("{}", printed.stderr) };
    assert!(allocation.contains("out of memory"), "{allocation}");
    assert!(stranded.starts_with("[error]") && stranded.contains("--no-kv-offload"), "{stranded}");
}

#[test]
fn convrot_on_a_gpu_gives_the_forks_bits() {
    let machine = machine();
    for form in ["f32", "packed"] {
        let Some(mut harness) = harness(&machine, Some("GYRE0")) else { return };
        matches_the_fork(&mut harness, form, "GYRE0");
    }
    assert!(!machine.launches().is_empty());
}

#[test]
fn activations_packed_on_one_device_multiply_on_another() {
    let machine = machine();
    for (packer, multiplier) in [("GYRE_CPU", "GYRE0"), ("GYRE0", "GYRE_CPU")] {
        let Some(mut harness) = harness(&machine, Some("GYRE0,GYRE_CPU")) else { return };
        let printed = matches_the_fork(&mut harness, packer, multiplier);
        // The scheduler's copy of the packed tensor has no op.
        assert_eq!(printed.lines(), [&format!("{multiplier} multiplied the result of NONE"); 6]);
    }
}

#[test]
#[ignore = "takes over a minute"]
fn ggmls_small_matmuls_of_every_type_pass_in_device_buffers() {
    let machine = machine();
    let Some(mut suite) = test_backend_ops() else { return };
    suite.envs(machine.environment()).env("GYRE_DEVICES", "GYRE0");
    let small = "m=16,n=(1|16),k=256,bs=.(1,1|3,1).,|type_a=q4_K.*n_mats=4,n_used=2,|n=256,m=5,r=4,be1=1,";
    suite.args(["test", "-b", "GYRE0", "-o", "MUL_MAT,MUL_MAT_ID,GET_ROWS", "-p", small]);
    passes_with_cases_of(
        &mut suite,
        &["MUL_MAT(type_a=q6_K", "MUL_MAT(type_a=f16", "MUL_MAT_ID(", "GET_ROWS("],
    );
}
