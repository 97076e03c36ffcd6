//! Models that keep weights in host memory, and llama.cpp's cache of experts, on the simulated GPU.

use std::path::PathBuf;
use std::sync::OnceLock;

use gyre_tests::sim::Simulator;
use gyre_tests::tools;

use crate::architectures::{FLOAT_TOLERANCE, matches_the_host};
use crate::models::{Models, PHASES, Subject};
use crate::support::{compile_host, run, with_plugin};

/// Two layers of eight experts, of 384 KiB each.
const MODEL: &str = "qwen3moe.f16";

#[test]
fn weights_left_on_the_cpu_go_to_the_gpu_for_prompts_alone() {
    let Some(models) = Models::write(&[MODEL]) else { return };
    let gpu = Subject::Gpu(Simulator::new("sm_86"));
    // One of two layers, and then the experts of both, stay behind.
    for (options, left) in [("--layers 2", 3), ("--on-cpu _exps", 6)] {
        let report = matches_the_host(&models, MODEL, options, &gpu, None);
        let on_the_cpu = |phase| report.count(phase, "CPU", "MUL_MAT_ID");
        assert_eq!(PHASES.map(on_the_cpu), [0, left], "{}", report.0.stdout);
        assert_eq!(report.count("prompt", "CPU", "MUL_MAT"), 0);
    }
}

#[test]
fn one_kernel_picks_a_tokens_experts_for_the_cpu() {
    let Some(models) = Models::write(&[MODEL]) else { return };
    let mut logits = models.logits(MODEL, "--on-cpu _exps --prompt 1 --singles 0");
    let machine = Simulator::new("sm_86");
    run(logits.envs(machine.environment()));
    let launches = |name| machine.launches().iter().filter(|launch| launch.contains(name)).count();
    assert_eq!([launches("moe_top_k"), launches("argsort")], [2, 0]);
}

/// The results of four experts for eight tokens are 32 KiB.
#[test]
fn the_card_fetches_the_cpus_results_with_no_wait_before_its_graph() {
    let Some(models) = Models::write(&[MODEL]) else { return };
    let gpu = Subject::Gpu(Simulator::new("sm_86"));
    matches_the_host(&models, MODEL, "--on-cpu _exps --prompt 8 --singles 1 --drafts 7", &gpu, None);
    let Subject::Gpu(machine) = gpu else { unreachable!() };
    let mut calls = machine.calls();
    calls.retain(|call| ["HtoD", "Launch", "Synchronize"].iter().any(|part| call.contains(part)));
    calls.dedup();
    let is_direct =
        |calls: &&[String]| calls == &["cuMemcpyHtoDAsync_v2", "cuLaunchKernel", "cuEventSynchronize"];
    // The split before the last has another input, for which the scheduler itself waits.
    assert_eq!(calls.windows(3).filter(is_direct).count(), 2, "the last split of each batch: {calls:?}");
}

#[test]
fn the_hosts_expert_cache_runs_on_the_gpu() {
    let Some(models) = Models::write(&[MODEL]) else { return };
    let machine = Simulator::new("sm_86");
    // The cache holds fewer experts than two tokens use, so most tokens evict some.
    let cache = |tokens: &str, cache_options: &str| {
        let options = format!("--on-cpu _exps --prompt 1 {tokens}");
        models.record(&mut models.logits(MODEL, &options));
        let report = models
            .compare(models.logits(MODEL, &format!("{options} {cache_options}")).envs(machine.environment()));
        for phase in PHASES {
            assert!(report.figure(phase, "nmse") <= FLOAT_TOLERANCE, "{cache_options}: {}", report.0.stdout);
        }
        assert_eq!(report.0.log(), [""; 0], "a node was left to the host");
        report
    };

    let cached = cache("--singles 4", "--moe-cache 4");
    let matmuls = ["GYRE0", "CPU"].map(|backend| cached.count("prompt", backend, "MUL_MAT_ID"));
    assert_eq!(matmuls, [6, 0], "{}", cached.0.stdout);

    let shared = cache("--singles 4", "--moe-cache 4 --cpu-share 50");
    let matmuls = ["GYRE0", "CPU"].map(|backend| shared.count("prompt", backend, "MUL_MAT_ID"));
    assert_eq!(matmuls, [6, 6], "{}", shared.0.stdout);
    assert!(!shared.0.stderr.contains("(0 on the CPU)"), "{}", shared.0.stderr);

    // A batch of 33 tokens takes the cached experts from the card's memory, and uploads the others.
    let large = cache("--singles 1 --drafts 32", "--moe-cache 4");
    assert!(large.0.stderr.contains("experts copied from the cache"), "{}", large.0.stderr);
    assert!(machine.count_calls("DtoD") > 0);
}

/// The outcome of each run of `tests/hosts/prefetch.cpp`, and how many copies came from prefetched bytes.
fn prefetch(machine: &Simulator, arguments: &str, setting: &str) -> Option<(Vec<String>, usize)> {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let (host, source) = (tools::find("llama-1.0")?.join("bin"), tools::find("llama-1.0-source")?);
    let build =
        || compile_host("prefetch", "tests/hosts", &["prefetch.cpp"], &[source.join("ggml/include")], &host);
    let mut command = with_plugin(PROGRAM.get_or_init(build));
    // ggml seeks its CPU backend in the current folder.
    command.current_dir(&host).args(arguments.split(' ')).envs(machine.environment());
    let before = machine.count_calls("DtoD");
    let printed = run(command.env("GYRE_PREFETCH", setting));
    Some((printed.stdout.lines().map(str::to_owned).collect(), machine.count_calls("DtoD") - before))
}

#[test]
fn prefetched_weights_are_never_older_than_the_run() {
    // Beside its reserve, the smaller card has room for only a part of a matrix.
    for (card, mebibytes, scenario) in
        [("sm_86", 1024, "experts pinned"), ("sm_86", 520, "whole"), ("gfx1030", 520, "experts")]
    {
        let machine = Simulator::new(card).without_blas().memory(mebibytes << 20);
        let Some((outcomes, copies)) = prefetch(&machine, scenario, "on") else { return };
        assert_eq!(outcomes, ["right"; 3], "{card} {scenario}");
        // The third and the fourth layer of each run.
        assert!(copies >= 3 * 2, "{card} {scenario}: {copies}");
    }
}

#[test]
fn an_abort_or_an_eval_callback_may_change_weights_in_mid_graph() {
    let machine = Simulator::new("sm_86").without_blas();
    let Some((aborted, _)) = prefetch(&machine, "abort", "on") else { return };
    assert_eq!(aborted, ["right", "failed", "right", "right"]);
    assert_eq!(prefetch(&machine, "callback", "on").unwrap().0, ["right"; 3]);
}

#[test]
fn by_default_only_weights_that_the_host_cannot_change_are_prefetched() {
    let machine = Simulator::new("sm_86").without_blas();
    let Some(rewritten) = prefetch(&machine, "rewrite", "") else { return };
    assert_eq!(rewritten, (vec!["right".to_owned(); 3], 0));
    let (outcomes, copies) = prefetch(&machine, "read-only", "").unwrap();
    assert_eq!(outcomes, ["right"; 2]);
    assert!(copies > 0);
}

#[test]
fn nothing_is_prefetched_on_a_full_card_for_few_experts_or_against_the_setting() {
    for (mebibytes, scenario, setting) in
        [(500, "experts", "on"), (1024, "sparse", "on"), (1024, "experts", "off")]
    {
        let machine = Simulator::new("sm_86").without_blas().memory(mebibytes << 20);
        let Some((outcomes, copies)) = prefetch(&machine, scenario, setting) else { return };
        assert_eq!(
            (outcomes, copies),
            (vec!["right".to_owned(); 3], 0),
            "{mebibytes} MiB, {scenario}, {setting}"
        );
    }
}

#[test]
#[ignore = "runs the graph once for each call to the driver"]
fn no_failure_of_the_driver_gives_wrong_weights() {
    let machine = Simulator::new("sm_86").without_blas().lean();
    let Some((outcomes, _)) = prefetch(&machine, "faults", "on") else { return };
    assert!(!outcomes.iter().any(|outcome| outcome == "wrong"), "{outcomes:?}");
    assert!(outcomes.ends_with(&["right".to_owned(), "right".to_owned()]), "{outcomes:?}");
    for part in ["EventQuery", "DtoD", "StreamWaitEvent", "HtoD"] {
        assert!(machine.injected().iter().any(|call| call.contains(part)), "no {part} failed");
    }
}
