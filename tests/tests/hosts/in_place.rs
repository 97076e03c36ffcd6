//! Ops in place under ggml's scheduler, which would give one to a backend that cannot reach its tensor.

use std::path::PathBuf;
use std::sync::OnceLock;

use gyre_tests::sim::Simulator;
use gyre_tests::tools;

use crate::models::Subject;
use crate::sd::card;
use crate::support::{compile_host, run, with_plugin};

/// Runs a graph of `tests/hosts/in_place.cpp`, and returns where its in-place op ran and whether `ACC` used host fallback.
fn run_graph(graph: &str, subject: &Subject, precision: &str) -> Option<(String, bool)> {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let (host, source) = (tools::find("llama-1.0")?.join("bin"), tools::find("llama-1.0-source")?);
    let build =
        || compile_host("in_place", "tests/hosts", &["in_place.cpp"], &[source.join("ggml/include")], &host);
    let mut command = with_plugin(PROGRAM.get_or_init(build));
    // ggml seeks its CPU backend in the current folder.
    command.current_dir(&host).args([subject.name(), graph]).env("GYRE_PRECISION", precision);
    let printed = run(subject.runs(&mut command));
    assert_eq!(printed.lines()[1..], ["equal"], "{graph}");
    Some((printed.lines()[0].to_owned(), printed.stderr.contains("host fallback for ACC")))
}

/// On each kind of device that has buffers of its own.
fn is_right(graph: &str, uses_fallback: bool) -> Option<()> {
    for (subject, precision) in [(Subject::Gpu(Simulator::new("sm_86")), "default"), (Subject::Cpu, "int8")] {
        let backend = if uses_fallback { subject.name() } else { "CPU" };
        assert_eq!(run_graph(graph, &subject, precision)?, (format!("on {backend}"), uses_fallback));
    }
    Some(())
}

/// Each graph's in-place op runs on the backend beside it, and overwrites a tensor of the other one.
fn is_right_when_separated(graphs: &[(&str, &str)]) -> Option<()> {
    for &(graph, backend) in graphs {
        assert_eq!(run_graph(graph, &card(), "default")?.0, format!("on {backend}"), "{graph}");
        run_graph(graph, &Subject::Cpu, "int8")?;
    }
    Some(())
}

#[test]
fn a_card_overwrites_a_tensor_in_host_memory() {
    is_right_when_separated(&[
        ("input", "GYRE0"),
        ("up", "GYRE0"),
        ("up-lacking", "GYRE0"),
        ("up-twice", "GYRE0"),
        ("part-up", "GYRE0"),
    ]);
}

#[test]
fn the_host_overwrites_a_result_of_a_card() {
    is_right_when_separated(&[("down", "CPU"), ("down-twice", "CPU"), ("layers", "CPU"), ("part", "CPU")]);
}

#[test]
fn an_op_that_gyre_lacks_uses_host_fallback_over_a_result_on_the_device() {
    is_right("lacking", true);
}

#[test]
fn an_op_that_gyre_lacks_uses_host_fallback_over_a_tensor_that_lives_on_the_device() {
    is_right("state", true);
}

#[test]
fn an_op_that_gyre_has_follows_its_tensor_to_the_host() {
    is_right("after", false);
}

#[test]
fn an_op_that_gyre_lacks_stays_with_a_tensor_on_the_host() {
    is_right("both", false);
}
