//! ggml's own conformance suite, which compares each accepted case with its CPU backend.

use std::process::Command;

use gyre_tests::tools;

use crate::support::{run, with_plugin};

pub fn test_backend_ops() -> Option<Command> {
    Some(with_plugin(tools::find("llama-1.0")?.join("bin/test-backend-ops")))
}

/// Runs the suite, which fails if any case does, and checks that each kind of case was among those accepted.
pub fn passes_with_cases_of(command: &mut Command, kinds: &[&str]) {
    let printed = run(command);
    for kind in kinds {
        let passed =
            printed.stdout.lines().any(|line| line.trim_start().starts_with(kind) && line.contains("OK"));
        assert!(passed, "no case of {kind} ran");
    }
}

#[test]
fn every_accepted_case_passes_on_the_cpu() {
    let Some(mut suite) = test_backend_ops() else { return };
    let kinds = [
        "MUL_MAT(type_a=q8_0",
        "MUL_MAT(type_a=q4_0",
        "SCALE(",
        "SWIGLU(",
        "ADD(",
        "ADD_ID(",
        "ARGSORT(",
        "CONCAT(",
        "CPY(",
        "RMS_NORM(",
        "ROPE(",
        "SET_ROWS(",
        "SOFT_MAX(",
    ];
    passes_with_cases_of(suite.args(["test", "-b", "GYRE_CPU"]), &kinds);
}
