//! `GYRE0` inside a host, on the simulated GPU.

use std::process::Command;

use gyre_tests::sim::Simulator;

use crate::support::{self, run};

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
fn a_gpu_is_offered_only_by_name() {
    let machine = machine().cards(2);
    let (gpu, cpu) = ("GYRE1: GPU of GYRE, own memory", "GYRE_CPU: IGPU of GYRE, host memory");
    let Some(by_default) = offered(&machine, None) else { return };
    assert_eq!(by_default, [cpu]);
    assert_eq!(machine.calls(), [""; 0], "the driver was used");
    assert_eq!(offered(&machine, Some("GYRE1")).unwrap(), [gpu]);
    assert_eq!(offered(&machine, Some("GYRE1,GYRE_CPU")).unwrap(), [gpu, cpu]);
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
