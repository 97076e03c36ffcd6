//! `gyre report`. Its speed part takes layers that are too large to simulate.

use std::fs;

use super::*;

const CASE: &str = "matmul_int8 17x4096x20 G256";

/// Whether it succeeded, and the report.
fn report(simulator: &Simulator, options: &str) -> (bool, String) {
    let mut command = gyre(format!("report --skip speed {options}").trim_end());
    // The simulator's libraries then lie in the home folder.
    command.arg(CASE).envs(simulator.environment()).env("HOME", simulator.library_dir());
    let output =
        command.env("GYRE_INT8_GEMM", "tensor").env("ROCR_VISIBLE_DEVICES", "GPU-5ec2e7").output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no `{part}` in\n{text}"));
}

#[test]
fn a_report_has_the_libraries_the_cases_and_the_verdicts_but_no_home() {
    let simulator = Simulator::new("gfx1201").checking_kernels();
    let file = simulator.library_dir().join("report.md");
    assert_eq!(report(&simulator, &format!("--out {}", file.display())), (true, String::new()));
    let text = fs::read_to_string(file).unwrap();
    let version = concat!("gyre ", env!("CARGO_PKG_VERSION"));
    assert_has(
        &text,
        &[version, "hiprtc (~/libhiprtc", "    GYRE_INT8_GEMM=tensor", " 0 failed.", "kernels passed."],
    );
    assert!(!text.contains(simulator.library_dir().to_str().unwrap()) && !text.contains("FAILED"), "{text}");
    assert!(text.contains("ROCR_VISIBLE_DEVICES=GPU-...") && !text.contains("5ec2e7"), "{text}");
}

#[test]
fn a_kernel_that_fails_its_check_still_runs_its_cases() {
    let planted = "#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(...) \
        __builtin_shuffle(__builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(__VA_ARGS__), sim::Vector<int, 8>{1, 0, 2, 3, 4, 5, 6, 7})";
    let simulator = Simulator::new("gfx1201").checking_kernels().planting(planted);
    let (succeeded, text) = report(&simulator, "");
    assert!(!succeeded);
    assert_has(&text, &[&format!("FAILED {CASE}"), "failed its first-use check (in output 0 of"]);

    let mut test_ops = gyre("test-ops --size small");
    test_ops.arg(CASE).envs(simulator.environment()).env("GYRE_INT8_GEMM", "tensor");
    says(&mut test_ops, false, &["of the cases failed"]);
    says(gyre("devices").envs(simulator.environment()), true, &["0 passed so far; FAILED: int8_mma-"]);
}

#[test]
fn a_crash_costs_one_case() {
    let simulator = Simulator::new("gfx1201").planting("static const int planted = (__builtin_trap(), 0);");
    let (succeeded, text) = report(&simulator, "");
    assert!(!succeeded);
    assert_has(
        &text,
        &["That part ended with signal", "the process ended with signal", "Small cases: 0 passed"],
    );
}

#[test]
fn a_machine_without_a_gpu_gets_the_diagnosis() {
    let (succeeded, text) = report(&Simulator::new("gfx1201").without(Library::Driver), "");
    assert!(!succeeded);
    assert_has(&text, &["AMD driver", "Nothing was tested"]);
}
