//! Seeded random nodes: what the support check accepts matches ggml's CPU backend, and writes nothing outside its result.

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use gyre_tests::sim::Simulator;
use gyre_tests::tools;

use crate::models::Subject;
use crate::support::{Printed, compile_host, run, with_plugin};

fn nodes(device: &str, count: usize) -> Option<Command> {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let (host, source) = (tools::find("llama-1.0")?.join("bin"), tools::find("llama-1.0-source")?);
    let build =
        || compile_host("nodes", "tests/hosts/nodes", &["main.cpp"], &[source.join("ggml/include")], &host);
    let mut command = with_plugin(PROGRAM.get_or_init(build));
    // ggml seeks its CPU backend in the current folder.
    command.current_dir(&host).args([device, "0", &count.to_string()]).env("GYRE_THREADS", "1");
    Some(command)
}

/// The program fails on a wrong node. This checks that most nodes were put to the test.
fn most_match(command: &mut Command, count: usize) -> Printed {
    let printed = run(command);
    let tallies = printed.stdout.lines().filter_map(|line| line.split_once(" matched "));
    let matched: usize = tallies.map(|(_, nodes)| nodes.parse::<usize>().unwrap()).sum();
    assert!(2 * matched > count, "{}", printed.stdout);
    printed
}

fn are_right_on(subject: &Subject, count: usize) -> Option<Printed> {
    Some(most_match(subject.runs(&mut nodes(subject.name(), count)?), count))
}

#[test]
fn random_nodes_are_right_on_the_cpu() {
    let Some(printed) = are_right_on(&Subject::Cpu, 3000) else { return };
    for op in
        "ADD UNARY GLU RMS_NORM SOFT_MAX ROPE CPY SET SET_ROWS MUL_MAT MUL_MAT_ID FLASH_ATTN_EXT CONV_2D"
            .split(' ')
    {
        for verdict in ["matched", "refused"] {
            let start = format!("{op} {verdict} ");
            assert!(printed.lines().iter().any(|line| line.starts_with(&start)), "no {start}");
        }
    }
}

/// Few, because nearly every one compiles a kernel.
#[test]
fn a_few_random_nodes_are_right_on_a_gpu() {
    are_right_on(&Subject::Gpu(Simulator::new("gfx1030")), 24);
}

#[test]
#[ignore = "takes many minutes"]
fn many_random_nodes_are_right_on_the_cpu_and_on_simulated_cards() {
    are_right_on(&Subject::Cpu, 100_000);
    for target in ["sm_86", "gfx1030"] {
        are_right_on(&Subject::Gpu(Simulator::new(target)), 1000);
    }
}

#[test]
#[ignore = "needs a card"]
fn many_random_nodes_are_right_on_a_real_card() {
    let Some(mut nodes) = nodes("GYRE0", 50_000) else { return };
    most_match(nodes.env_remove("GYRE_GPU_LIBRARIES"), 50_000);
}
