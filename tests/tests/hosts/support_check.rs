//! Odd nodes and failing requests get an answer and a reason, and the host lives on.

use std::process::Command;

use crate::support::{Printed, harness, run};

/// Each of the harness's bad nodes, and what the log must say of it.
const REFUSED: [(&str, &str); 10] = [
    ("unknown source", "src[4]"),
    ("unknown parameter", "op_params[9] = 1"),
    ("no weight scales", "the weight scale"),
    ("group 1024", "4, 16, 64 or 256, not 1024"),
    ("activations that must stay F32", "the precision of the activations"),
    ("block weights with a group", "op_params[2] = 256"),
    ("block weights with scales", "src[2]"),
    ("unknown type", "q8_K"),
    ("view offset by one byte", "aligned"),
    ("unknown op", "SILU_BACK"),
];

#[test]
fn whatever_is_unknown_is_refused_and_logged_once() {
    let Some(mut harness) = harness() else { return };
    let printed = run(harness.args(["supports", "GYRE_CPU"]).env("GYRE_LOG", "info"));
    let accepted = ["linear", "linear with F32 sums", "view of an unknown type", "a placeholder address"]
        .map(|node| format!("{node}: accepted"));
    let refused = REFUSED.map(|(node, _)| format!("{node}: refused"));
    assert_eq!(printed.lines(), [&accepted[..], &refused].concat());

    let reasons: Vec<_> = printed.log().into_iter().filter(|line| line.contains("to the host")).collect();
    assert_eq!(reasons.len(), REFUSED.len(), "{reasons:#?}");
    for (index, (line, (_, reason))) in reasons.iter().zip(REFUSED).enumerate() {
        let level = if index == 0 { "warn" } else { "info" };
        assert!(line.starts_with(&format!("[{level}] gyre: GYRE_CPU leaves")), "{line}");
        assert!(line.contains(reason), "{line}");
    }
}

#[test]
fn only_the_first_refusal_is_told_unasked() {
    let Some(mut harness) = harness() else { return };
    let printed = run(harness.args(["supports", "GYRE_CPU"]));
    let is_first = |line: &str| line.contains(REFUSED[0].1) && line.contains("GYRE_LOG=info");
    assert!(matches!(printed.log()[..], [line] if is_first(line)), "{:#?}", printed.log());
}

pub fn failures_are_statuses(harness: &mut Command, device: &str) -> Printed {
    let printed = run(harness.args(["failures", device]));
    let expected = [
        "tensors without memory: -1",
        "a refused node: -1",
        "an exabyte: null",
        "a good graph afterwards: 0",
    ];
    assert_eq!(printed.lines(), expected);
    let log = printed.log();
    assert!(log[0].starts_with("[error]") && log[0].contains("has no memory"), "{log:#?}");
    assert!(log[1].starts_with("[error]") && log[1].contains("MUL_MAT `odd` cannot run"), "{log:#?}");
    printed
}

#[test]
fn failures_on_the_cpu_are_statuses() {
    let Some(mut harness) = harness() else { return };
    let printed = failures_are_statuses(&mut harness, "GYRE_CPU");
    assert!(matches!(printed.log()[2..], [line] if line.contains("leaves MUL_MAT")), "{:#?}", printed.log());
}

#[test]
fn a_node_that_the_host_did_not_mark_is_skipped() {
    let Some(mut harness) = harness() else { return };
    assert_eq!(run(harness.args(["unmarked", "GYRE_CPU"])).lines(), ["0", "15"]);
}
