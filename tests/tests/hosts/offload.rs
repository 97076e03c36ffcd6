//! Models that keep weights in host memory, and llama.cpp's cache of experts, on the simulated GPU.

use gyre_tests::sim::Simulator;

use crate::architectures::{FLOAT_TOLERANCE, matches_the_host};
use crate::models::{Models, PHASES, Subject};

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
fn the_hosts_expert_cache_runs_on_the_gpu() {
    let Some(models) = Models::write(&[MODEL]) else { return };
    let machine = Simulator::new("sm_86");
    // The cache holds fewer experts than two tokens use, so most tokens evict some.
    let run = |tokens: &str, cache: &str| {
        let options = format!("--on-cpu _exps --prompt 1 {tokens}");
        models.record(&mut models.logits(MODEL, &options));
        let report =
            models.compare(models.logits(MODEL, &format!("{options} {cache}")).envs(machine.environment()));
        for phase in PHASES {
            assert!(report.figure(phase, "nmse") <= FLOAT_TOLERANCE, "{cache}: {}", report.0.stdout);
        }
        assert_eq!(report.0.log(), [""; 0], "a node was left to the host");
        report
    };

    let cached = run("--singles 4", "--moe-cache 4");
    let matmuls = ["GYRE0", "CPU"].map(|backend| cached.count("prompt", backend, "MUL_MAT_ID"));
    assert_eq!(matmuls, [6, 0], "{}", cached.0.stdout);

    let shared = run("--singles 4", "--moe-cache 4 --cpu-share 50");
    let matmuls = ["GYRE0", "CPU"].map(|backend| shared.count("prompt", backend, "MUL_MAT_ID"));
    assert_eq!(matmuls, [6, 6], "{}", shared.0.stdout);
    assert!(!shared.0.stderr.contains("(0 on the CPU)"), "{}", shared.0.stderr);

    // A batch of 33 tokens takes the cached experts from the card's memory, and uploads the others.
    let large = run("--singles 1 --drafts 32", "--moe-cache 4");
    assert!(large.0.stderr.contains("experts copied from the cache"), "{}", large.0.stderr);
    assert!(machine.count_calls("DtoD") > 0);
}
