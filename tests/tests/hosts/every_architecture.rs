//! llama.cpp's own test of all its architectures, on `GYRE_CPU`. `tests/hosts/placement.cpp` says where the host's
//! scheduler put the nodes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use gyre_tests::tools;

use crate::support::{compile_host, run, with_plugin};

/// The one fact about graphs that `GYRE_CPU` ran whole.
const WHOLE: &str = "splits 1";

/// How many the pinned test runs, counting the dense and the MoE form of an architecture apart.
const MODELS: usize = 157;

fn program(host: &Path) -> Option<&'static Path> {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let source = tools::find("llama-1.0-source")?;
    let headers = ["include", "ggml/include", "common", "vendor"].map(|folder| source.join(folder));
    // It uses little of llama.cpp's common library, which takes minutes to build. The linker drops the rest.
    let sources = ["tests/test-llama-archs.cpp", "common/common.cpp", "common/log.cpp", "common/json.cpp"]
        .map(|file| source.join(file).display().to_string());
    let mut arguments =
        vec!["placement.cpp", "-w", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"];
    arguments.extend(sources.iter().map(String::as_str).chain(["-lllama"]));
    Some(PROGRAM.get_or_init(|| compile_host("test-llama-archs", "tests/hosts", &arguments, &headers, host)))
}

/// Tests the architectures that match `pattern`, which must all be right. Returns how many models ran, and the facts
/// about their placement.
fn test(pattern: &str, refused_op: Option<&str>) -> Option<(usize, BTreeSet<String>)> {
    let (host, scratch) = (tools::find("llama-1.0")?.join("bin"), tempfile::tempdir().unwrap());
    let printed = run(with_plugin(program(&host)?)
        .args(["-s", "1", "-b", "GYRE_CPU", "-a", pattern])
        .envs(refused_op.map(|op| ("REFUSED_OP", op)))
        // Every process gives its temporary models the same names.
        .env("TMPDIR", scratch.path())
        // The program asks for four threads, and ggml's spin while they wait for a core.
        .env("OMP_THREAD_LIMIT", "1")
        .current_dir(&host));
    let summary = printed.stdout.lines().find_map(|line| line.strip_prefix("Summary: all "));
    let models = summary.and_then(|it| it.split(' ').next()?.parse().ok()).expect(&printed.stdout);
    let facts = printed.stderr.lines().filter_map(|line| line.strip_prefix("placement GYRE_CPU "));
    Some((models, facts.map(str::to_owned).collect()))
}

#[test]
fn all_are_right_and_whole() {
    let halves = std::thread::scope(|scope| {
        ["^[a-k]", "^[^a-k]"].map(|half| scope.spawn(|| test(half, None))).map(|it| it.join().unwrap())
    });
    let [Some((first, mut facts)), Some((second, more))] = halves else { return };
    facts.extend(more);
    assert!(facts.iter().eq([WHOLE]), "{facts:#?}");
    assert_eq!(first + second, MODELS);
}

/// llama.cpp gives a refused scan to its CPU backend. A refused delta net it spells out in other ops, which the device
/// may then run whole.
#[test]
fn a_planted_refusal_is_caught() {
    for (architecture, op) in [("mamba2", "SSM_SCAN"), ("qwen35", "GATED_DELTA_NET")] {
        let Some((_, facts)) = test(architecture, Some(op)) else { return };
        assert!(facts.iter().any(|fact| fact.starts_with(&format!("refused {op} "))), "{facts:#?}");
        assert!(facts.iter().any(|fact| fact.starts_with("splits") && fact != WHOLE), "{facts:#?}");
    }
}
