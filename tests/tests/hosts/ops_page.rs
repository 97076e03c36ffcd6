//! `docs/ops.md`, which is made from the gates' answers to ggml's own test cases.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::{env, fs};

use gyre_tests::sim::Simulator;
use gyre_tests::tools::repository;

use crate::backend_ops::test_backend_ops;
use crate::support::run;

const DEVICES: [&str; 2] = ["GYRE_CPU", "GYRE0"];
const REWRITE: &str = "GYRE_TEST_REWRITE=1 cargo test -p gyre-tests --test hosts ops_page";

#[derive(Default)]
struct Row {
    cases: usize,
    accepted: [usize; 2],
    /// Those that some accepted case names first: the weights, the cache or the input.
    types: [BTreeSet<String>; 2],
}

fn ask_the_gates() -> Option<BTreeMap<String, Row>> {
    let (machine, mut rows) = (Simulator::new("sm_86"), BTreeMap::<_, Row>::new());
    for (index, device) in DEVICES.into_iter().enumerate() {
        let mut suite = test_backend_ops()?;
        suite.envs(machine.environment()).env("GYRE_DEVICES", device);
        let printed = run(suite.args(["support", "--output", "csv", "-b", device]));
        for line in printed.stdout.lines().filter(|line| line.starts_with("\"GYRE")) {
            let [_, op, parameters, _, supported, ..] = line.split("\",\"").collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            let row = rows.entry(op.to_owned()).or_default();
            row.cases += usize::from(index == 0);
            if supported == "1" {
                row.accepted[index] += 1;
                let mut types = parameters.split(',').filter(|parameter| parameter.starts_with("type"));
                row.types[index].extend(types.next().and_then(|it| Some(it.split_once('=')?.1.to_owned())));
            }
        }
    }
    Some(rows)
}

fn page(rows: &BTreeMap<String, Row>) -> String {
    let mut page = format!(
        "# Ops\n\n\
         How many cases of ggml 1.0's `test-backend-ops` each device's gate accepts; `GYRE0` is a simulated sm_86 card.\n\
         The host's scheduler runs a refused node elsewhere, and `GYRE_LOG=info` says why it was refused. The types are\n\
         those that an accepted case names first: the weights, the keys or the source.\n\n\
         This page is generated, and a test fails when it is stale:\n\n    {REWRITE}\n\n\
         | Op | Cases | `GYRE_CPU` | `GYRE0` | Types |\n|---|---|---|---|---|\n"
    );
    let (some, none): (Vec<_>, Vec<_>) = rows.iter().partition(|(_, row)| row.accepted != [0, 0]);
    for (op, Row { cases, accepted: [cpu, gpu], types: [on_cpu, on_gpu] }) in some {
        let label = |kind: &String| match (on_cpu.contains(kind), on_gpu.contains(kind)) {
            (true, false) => format!("{kind} (CPU)"),
            (false, true) => format!("{kind} (GPU)"),
            _ => kind.clone(),
        };
        let types: Vec<_> = on_cpu.union(on_gpu).map(label).collect();
        writeln!(page, "| `{op}` | {cases} | {cpu} | {gpu} | {} |", types.join(", ")).unwrap();
    }
    page += "\nThe suite has no case of the two ops of stable-diffusion.cpp's fork, which both devices run: `QUANTIZE_I8_CONVROT`, and\n\
             `MUL_MAT` with I8 weights, for groups of 4, 16, 64 and 256.\n\n## No case accepted\n\n";
    let names: Vec<_> = none.iter().map(|(op, _)| format!("`{op}`")).collect();
    page + &names.chunks(6).map(|line| line.join(", ")).collect::<Vec<_>>().join(",\n") + "\n"
}

#[test]
fn the_page_says_what_the_gates_accept() {
    let Some(rows) = ask_the_gates() else { return };
    let (file, page) = (repository().join("docs/ops.md"), page(&rows));
    if env::var_os("GYRE_TEST_REWRITE").is_some() {
        fs::write(&file, &page).unwrap();
    }
    assert!(fs::read_to_string(file).unwrap() == page, "docs/ops.md is stale; run {REWRITE}");
    let core: usize = ["MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT"].map(|op| rows[op].accepted[1]).iter().sum();
    assert!(core >= 4000, "GYRE0 accepts only {core} cases of products and attention");
}
