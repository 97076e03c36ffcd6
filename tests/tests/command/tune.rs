//! `gyre tune`. Which kernel wins on a simulated card depends on timing, so no test relies on that.

use gyre_gpu::GpuOptions;
use gyre_gpu::arch::tuned::{GgufKernel, Tuned};
use gyre_ops::DType;

use super::*;

fn on(simulator: &Simulator, arguments: &str) -> Command {
    let mut command = gyre(arguments);
    command.envs(simulator.environment());
    command
}

#[test]
fn what_fits_the_time_limit_is_kept_until_it_is_forgotten() {
    let simulator = Simulator::new("sm_86");
    let gpu = simulator.device(GpuOptions::default());
    let mut earlier = Tuned::default();
    earlier.set_gguf_kernel(DType::Q5_K, 1..=1, Some(GgufKernel::GemmF16));
    earlier.set_gguf_kernel(DType::Q5_K, 2..=4, Some(GgufKernel::Simt));
    gpu.write_tuned(&earlier).unwrap();

    let report = ["Measured 1 of ", "no time for these", "q4_K: 65+ rows, 2-4 rows", "  int8: ", ".tuned"];
    says(&mut on(&simulator, "tune --layer 256x16 --seconds 0"), true, &report);
    let tuned = gpu.read_tuned().unwrap().unwrap();
    assert_ne!(tuned.gguf_kernel(DType::Q5_K, 1), Some(GgufKernel::GemmF16), "it was measured again");
    assert_eq!(tuned.gguf_kernel(DType::Q5_K, 2), Some(GgufKernel::Simt), "it was not reached");
    for family in ["gyre_gemv_mma", "gyre_gemv_dp4a"] {
        assert!(simulator.launches().iter().any(|entry| entry == family), "{family} was not timed");
    }

    says(&mut on(&simulator, "devices"), true, &["tuned            yes"]);
    says(&mut on(&simulator, "tune --forget"), true, &["is no longer tuned"]);
    says(&mut on(&simulator, "devices"), true, &["tuned            no"]);
}

#[test]
fn a_tiling_with_a_wrong_result_fails_the_command_and_is_not_kept() {
    let simulator = Simulator::new("gfx1030").planting("#define __syncthreads()");
    let mut command = on(&simulator, "tune int8 --layer 256x8 --seconds 0");
    says(&mut command, false, &["int8, tilings failed", "does not match the reference"]);
    assert_eq!(simulator.device(GpuOptions::default()).read_tuned(), Ok(None));
}

#[test]
fn a_kernel_that_fails_its_first_use_check_is_not_timed() {
    let simulator = Simulator::new("gfx1201").checking_kernels().planting("#error planted");
    let output = on(&simulator, "tune int8 --layer 256x8 --seconds 3600").output().unwrap();
    let progress = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && progress.matches(": not timed, as a kernel").count() == 2,
        "{progress}"
    );
    assert_eq!(simulator.device(GpuOptions::default()).read_tuned(), Ok(Some(Tuned::default())));
}

#[test]
#[ignore = "takes minutes"]
fn every_measurement_runs_on_cards_of_each_kind() {
    for (target, weights) in [
        ("sm_86", ""),
        ("sm_75", "q4_K int8 "),
        ("sm_61", "int8 "),
        ("gfx1030", ""),
        ("gfx1201", "q4_K int8 "),
    ] {
        let simulator = Simulator::new(target).lean();
        let output =
            on(&simulator, &format!("tune {weights}--layer 256x16 --seconds 3600")).output().unwrap();
        let [report, progress] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(output.status.success() && !report.contains("no time"), "{target}\n{report}\n{progress}");
        assert!(progress.contains("int8, tilings: int8_") && progress.contains("at 2048 rows"), "{progress}");
        let tuned = simulator.device(GpuOptions::default()).props().tuned.clone();
        assert_eq!(report.contains("Winner"), tuned != Tuned::default(), "{report}\n{tuned}");
    }
}

#[test]
fn mistakes_are_named() {
    says(&mut on_cpu("tune"), false, &["names no GPU"]);
    says(&mut on(&Simulator::new("sm_86").without(Library::Driver), "tune"), false, &["no GPU to tune"]);
    says(&mut on_cpu("tune q9"), false, &["q4_K", "int8"]);
    says(&mut on_cpu("tune --layer 100x8"), false, &["a multiple of 256"]);
}
