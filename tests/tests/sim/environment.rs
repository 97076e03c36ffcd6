//! What a process finds through its environment alone, as a user's would.

use std::env;
use std::process::Command;

use gyre::Settings;
use gyre_tests::sim::{Library, Simulator};

use crate::linear::Linear;

/// Set in the child process, to the names of the devices that it must find.
const EXPECTED: &str = "GYRE_TEST_EXPECTED_DEVICES";

/// Runs the calling test again in a child process on `simulator`. There it checks the devices, runs a layer on
/// the first and ends the process.
fn run_in_child(simulator: &Simulator, variables: &[(&str, &str)], devices: &str) {
    if let Ok(expected) = env::var(EXPECTED) {
        let devices = gyre::devices(&Settings::from_env().unwrap());
        let names: Vec<_> = devices.iter().map(|device| device.info().name.as_str()).collect();
        assert_eq!(names.join(","), expected);
        Linear::run_once(&*devices[0]).unwrap();
        println!("ran on {expected}");
        std::process::exit(0);
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env_clear()
        .env("PATH", env::var_os("PATH").unwrap())
        .env(EXPECTED, devices)
        .envs(simulator.environment())
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let ran = String::from_utf8_lossy(&output.stdout).contains(&format!("ran on {devices}"));
    assert!(output.status.success() && ran, "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn no_driver_leaves_the_cpu_alone() {
    let simulator = Simulator::new("sm_86").without(Library::Driver);
    run_in_child(&simulator, &[], "GYRE_CPU");
    assert_eq!(simulator.calls(), [""; 0]);
}

#[test]
fn rdna2_multiplies_with_rocblas_by_default() {
    let simulator = Simulator::new("gfx1030");
    run_in_child(&simulator, &[], "GYRE0,GYRE_CPU");
    assert_eq!(simulator.count_calls("rocblas_gemm_ex"), 2);
    assert_eq!(simulator.count_calls("load hipBLASLt"), 0);
}

#[test]
fn ggml_s_switch_forces_our_own_kernel() {
    let simulator = Simulator::new("gfx1030");
    run_in_child(&simulator, &[("GGML_CUDA_FORCE_I8_MMQ", "1")], "GYRE0,GYRE_CPU");
    assert_eq!(simulator.launches(), ["gyre_quantize_rows", "gyre_int8_dp4a"]);
    assert_eq!(simulator.count_calls("rocblas"), 0);
}
