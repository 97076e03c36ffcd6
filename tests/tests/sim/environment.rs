//! What a process finds through its environment alone, as a user's would.

use std::env;
use std::process::{Child, Command, Stdio};

use gyre::Settings;
use gyre_tests::sim::{Library, Simulator};

use crate::linear::Linear;
use crate::messages::with_warnings;

/// Set in the child process, to the names of the devices that it must find.
const EXPECTED: &str = "GYRE_TEST_EXPECTED_DEVICES";

/// Starts the calling test again in a child process on `simulator`, with no home folder. There it checks the devices,
/// runs a layer on the first, prints its warnings and ends the process.
fn start_child(simulator: &Simulator, variables: &[(&str, &str)], devices: &str) -> Child {
    if let Ok(expected) = env::var(EXPECTED) {
        let devices = gyre::devices(&Settings::from_env().unwrap());
        let names: Vec<_> = devices.iter().map(|device| device.info().name.as_str()).collect();
        assert_eq!(names.join(","), expected);
        let ((), warnings) = with_warnings(|| Linear::run_once(&*devices[0]).unwrap());
        println!("ran with {warnings:?}");
        std::process::exit(0);
    }
    Command::new(env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env_clear()
        .env("PATH", env::var_os("PATH").unwrap())
        .env(EXPECTED, devices)
        .envs(simulator.environment())
        .envs(variables.iter().copied())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

/// The list of warnings of a child, which must succeed.
fn finish(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{printed}");
    printed.split_once("ran with ").expect("the child ran the layer").1.trim().to_owned()
}

fn run_in_child(simulator: &Simulator, variables: &[(&str, &str)], devices: &str) -> String {
    finish(start_child(simulator, variables, devices))
}

#[test]
fn eight_processes_fill_one_kernel_cache_at_once() {
    let simulator = Simulator::new("sm_61");
    let children = [(); 8].map(|()| start_child(&simulator, &[], "GYRE0,GYRE_CPU"));
    assert_eq!(children.map(finish), ["[]"; 8]);
    let compiles = simulator.count_calls("CompileProgram");
    run_in_child(&simulator, &[], "GYRE0,GYRE_CPU");
    assert_eq!(simulator.count_calls("CompileProgram"), compiles);
    let files = simulator.cache_dir().read_dir().unwrap().count();
    assert_eq!(9 * files, simulator.count_calls("ModuleLoad"), "one file for each kernel");
}

#[test]
fn a_user_with_no_home_is_told_once_and_compiles() {
    let warnings = run_in_child(&Simulator::new("sm_61"), &[("GYRE_CACHE_DIR", "")], "GYRE0,GYRE_CPU");
    assert!(
        warnings.matches("no home folder").count() == 1 && warnings.contains("GYRE_CACHE_DIR"),
        "{warnings}"
    );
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
    assert_eq!(simulator.launches(), ["gyre_convrot_quantize", "gyre_int8_dp4a"]);
    assert_eq!(simulator.count_calls("rocblas"), 0);
}
