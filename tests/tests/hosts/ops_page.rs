//! `docs/reference/ops.md`, which is made from the gates' answers to ggml's own test cases.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::{env, fs};

use gyre_tests::sim::Simulator;
use gyre_tests::tools::repository;

use crate::backend_ops::cases;
use crate::models::Subject;

const REWRITE: &str = "GYRE_TEST_REWRITE=1 cargo test -p gyre-tests --test hosts ops_page";

/// The ops whose types are listed: which operand's, and the suite's name for that type.
const TYPED: [(&str, &str, &str); 6] = [
    ("MUL_MAT", "weights", "type_a"),
    ("MUL_MAT_ID", "weights", "type_a"),
    ("GET_ROWS", "table", "type"),
    ("FLASH_ATTN_EXT", "keys", "type_K"),
    ("SET_ROWS", "destination", "type_dst"),
    ("CPY", "destination", "type_dst"),
];

/// Each pair is the CPU's and the GPU's.
#[derive(Default)]
struct Row {
    cases: usize,
    accepted: [usize; 2],
    types: [BTreeSet<String>; 2],
}

fn ask_the_gates() -> Option<BTreeMap<String, Row>> {
    let mut rows = BTreeMap::<_, Row>::new();
    for (index, subject) in [Subject::Cpu, Subject::Gpu(Simulator::new("sm_86"))].iter().enumerate() {
        for case in cases(subject)? {
            let row = rows.entry(case.op.clone()).or_default();
            row.cases += usize::from(index == 0);
            if case.is_accepted {
                row.accepted[index] += 1;
                let typed = TYPED.iter().find(|(op, ..)| *op == case.op);
                row.types[index].extend(typed.and_then(|(.., name)| case.parameter(name)).map(str::to_owned));
            }
        }
    }
    Some(rows)
}

fn page(rows: &BTreeMap<String, Row>) -> String {
    let mut page = format!(
        "# Ops\n\n\
         What each device's gate says to the cases of ggml 1.0's `test-backend-ops`; `GYRE0` is a simulated sm_86 card.\n\
         The host's scheduler runs a refused node elsewhere, unless it is [staged](plugin.md#ops-in-place), and `GYRE_LOG=info` says why it was refused.\n\n\
         This page is generated, and a test fails when it is stale:\n\n    {REWRITE}\n\n\
         ## Types\n\n| Op | Operand | Types |\n|---|---|---|\n"
    );
    for (op, operand, _) in TYPED {
        let [on_cpu, on_gpu] = &rows[op].types;
        let label = |kind: &String| match (on_cpu.contains(kind), on_gpu.contains(kind)) {
            (true, false) => format!("{kind} (CPU)"),
            (false, true) => format!("{kind} (GPU)"),
            _ => kind.clone(),
        };
        let types: Vec<_> = on_cpu.union(on_gpu).map(label).collect();
        writeln!(page, "| `{op}` | {operand} | {} |", types.join(", ")).unwrap();
    }
    page += "\n## Accepted cases\n\nThe suite asks about a case's last node alone, so `CONV_1D_DW`, which is several, may still fall back in part.\n\n\
             | Op | Cases | `GYRE_CPU` | `GYRE0` |\n|---|---|---|---|\n";
    let (some, none): (Vec<_>, Vec<_>) = rows.iter().partition(|(_, row)| row.accepted != [0, 0]);
    for (op, Row { cases, accepted: [cpu, gpu], .. }) in some {
        writeln!(page, "| `{op}` | {cases} | {cpu} | {gpu} |").unwrap();
    }
    page += "\nThe suite has no case of the ops that only stable-diffusion.cpp's ggml has. Both devices run its\n\
             [INT8 ops](stable-diffusion.md#two-generations) for groups of 1, 4, 16, 64 and 256, its GLU `SITU`, and casts from `f8_e5m2`.\n\n## No case accepted\n\n";
    let names: Vec<_> = none.iter().map(|(op, _)| format!("`{op}`")).collect();
    page + &names.chunks(6).map(|line| line.join(", ")).collect::<Vec<_>>().join(",\n") + "\n"
}

#[test]
fn the_page_says_what_the_gates_accept() {
    let Some(rows) = ask_the_gates() else { return };
    let (file, page) = (repository().join("docs/reference/ops.md"), page(&rows));
    if env::var_os("GYRE_TEST_REWRITE").is_some() {
        fs::write(&file, &page).unwrap();
    }
    assert!(fs::read_to_string(file).unwrap() == page, "docs/reference/ops.md is stale; run {REWRITE}");
    let core: usize = ["MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT"].map(|op| rows[op].accepted[1]).iter().sum();
    assert!(core >= 4000, "GYRE0 accepts only {core} cases of products and attention");
}
