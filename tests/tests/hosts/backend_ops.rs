//! ggml's own conformance suite, which compares each accepted case with its CPU backend.

use std::collections::BTreeMap;
use std::process::Command;

use gyre_tests::sim::Simulator;
use gyre_tests::tools;

use crate::models::Subject;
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

/// One of the suite's cases.
pub struct Case {
    pub op: String,
    pub parameters: String,
    /// Whether the support check accepts its last node, which is all that the suite asks without running it.
    pub is_accepted: bool,
}

impl Case {
    /// The value of a parameter that is no list.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.split(',').find_map(|parameter| parameter.strip_prefix(name)?.strip_prefix('='))
    }

    /// The product of its integers, which orders one op's cases roughly by their cost.
    fn size(&self) -> u64 {
        let integers =
            self.parameters.split([',', '=', '[', ']']).filter_map(|word| word.parse::<u64>().ok());
        integers.fold(1, |size, integer| size.saturating_mul(integer.max(1)))
    }
}

/// Every case, with the support check's answer.
pub fn cases(subject: &Subject) -> Option<Vec<Case>> {
    let printed = run(subject.runs(&mut test_backend_ops()?).args([
        "support",
        "--output",
        "csv",
        "-b",
        subject.name(),
    ]));
    let read = |line: &str| match line.split("\",\"").collect::<Vec<_>>()[..] {
        [_, op, parameters, _, supported, ..] => {
            Case { op: op.into(), parameters: parameters.into(), is_accepted: supported == "1" }
        }
        _ => panic!("{line}"),
    };
    Some(printed.stdout.lines().filter(|line| line.starts_with("\"GYRE")).map(read).collect())
}

/// Runs about `each` cases of every accepted op, evenly spaced among the smallest `percent` of them.
fn a_sample_passes(subject: Subject, each: usize, percent: usize) {
    /// They go in one argument, which the system limits to 128 KiB.
    const CASES_IN_A_RUN: usize = 400;
    let Some(mut cases) = cases(&subject) else { return };
    cases.sort_by_cached_key(Case::size);
    let mut by_op = BTreeMap::<_, Vec<_>>::new();
    for case in cases.iter().filter(|case| case.is_accepted) {
        by_op.entry(&case.op).or_default().push(format!("{}({})", case.op, case.parameters));
    }
    let sample = by_op.values().flat_map(|cases| {
        let small = &cases[..cases.len() * percent / 100];
        // An odd step does not keep to one side of the suite's two-way loops.
        small.iter().step_by((small.len() / each) | 1).map(String::as_str)
    });
    let mut passed = String::new();
    for part in sample.collect::<Vec<_>>().chunks(CASES_IN_A_RUN) {
        let mut suite = test_backend_ops().unwrap();
        let printed =
            run(subject.runs(&mut suite).args(["test", "-b", subject.name(), "-o", &part.join(",")]));
        passed.extend(printed.stdout.lines().filter(|line| line.contains("OK")));
    }
    for op in "MUL_MAT MUL_MAT_ID GET_ROWS FLASH_ATTN_EXT ADD ADD_ID ARGSORT CPY RMS_NORM ROPE SET_ROWS SOFT_MAX SWIGLU".split(' ') {
        assert!(passed.contains(&format!(" {op}(")), "no case of {op} ran");
    }
}

#[test]
fn a_sample_of_every_op_passes_on_the_cpu() {
    a_sample_passes(Subject::Cpu, 12, 50);
}

#[test]
fn a_sample_of_every_op_passes_on_a_gpu() {
    a_sample_passes(Subject::Gpu(Simulator::new("gfx1030")), 3, 30);
}

#[test]
#[ignore = "takes many minutes"]
fn every_accepted_case_passes_on_the_cpu() {
    let Some(mut suite) = test_backend_ops() else { return };
    passes_with_cases_of(suite.args(["test", "-b", "GYRE_CPU"]), &["MUL_MAT(", "FLASH_ATTN_EXT("]);
}
