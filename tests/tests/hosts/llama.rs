//! Unmodified llama.cpp, with default options, on a real model.

use std::process::Command;

use gyre_tests::tools;

use crate::models::Models;
use crate::support::{Printed, run, with_plugin};

const LAYERS: usize = 30;
const MATMULS_PER_LAYER: usize = 7;

fn generate(host: &str, weights: &str, prompt: &str, tokens: usize, log: Option<&str>) -> Option<Printed> {
    let mut command = with_plugin(tools::find(host)?.join("bin/llama-simple"));
    command.arg("-m").arg(tools::find("smollm2")?.join(format!("{weights}.gguf")));
    Some(run(command.args(["-n", &tokens.to_string(), prompt]).envs(log.map(|level| ("GYRE_LOG", level)))))
}

/// How many matmuls ran on `GYRE_CPU` with this type of weights, and activations whose shape ends so.
fn matmuls(printed: &Printed, weights: &str, shape_end: &str) -> usize {
    let (start, end) = (format!("GYRE_CPU runs matmul({weights}["), format!("{shape_end}) ->"));
    printed.log().iter().filter(|line| line.contains(&start) && line.contains(&end)).count()
}

fn continues(host: &str, weights: &str, prompt: &str, sequel: &str) {
    let Some(printed) = generate(host, weights, prompt, 4, Some("debug")) else { return };
    assert!(printed.stdout.starts_with(&format!("{prompt} {sequel}")), "{}", printed.stdout);
    assert!(matmuls(&printed, weights, "]") >= LAYERS * MATMULS_PER_LAYER, "gyre took little part");
}

/// conda-forge's builds have a BLAS backend that would like these matmuls, but only from 32 rows on.
fn runs_a_long_prompt_on_gyre(host: &str) {
    let Some(printed) = generate(host, "q8_0", &" word".repeat(128), 1, Some("debug")) else { return };
    // The last layer's three feed-forward matmuls see only the final token.
    assert_eq!(matmuls(&printed, "q8_0", ", 128]"), LAYERS * MATMULS_PER_LAYER - 3);
}

macro_rules! in_each_host {
    ($($name:ident: $host:literal,)*) => {$(
        mod $name {
            #[test]
            fn knows_the_capital_of_france_at_q8_0() {
                super::continues($host, "q8_0", "The capital of France is", "Paris");
            }

            #[test]
            fn counts_at_q4_0() {
                super::continues($host, "q4_0", "One, two, three, four,", "five, six");
            }

            #[test]
            fn runs_a_long_prompt_on_gyre() {
                super::runs_a_long_prompt_on_gyre($host);
            }
        }
    )*};
}

in_each_host! {
    build_7423: "llama-7423",
    build_9222: "llama-9222",
    release_1_0: "llama-1.0",
}

#[test]
fn weights_stay_mapped_and_the_default_log_is_silent() {
    let Some(printed) = generate("llama-1.0", "q8_0", "Hello", 2, None) else { return };
    assert_eq!(printed.log(), [""; 0]);
    assert!(printed.stderr.contains("using device GYRE_CPU"));
    let buffers: Vec<_> = printed.stderr.lines().filter(|line| line.contains("model buffer size")).collect();
    assert!(!buffers.is_empty() && buffers.iter().all(|line| line.contains("CPU_Mapped")), "{buffers:#?}");
}

/// This build's tools, unlike its `llama-simple`, look for plugins only when an option names a device.
#[test]
fn naming_the_device_loads_the_plugin_into_the_command_line_tools() {
    let (Some(host), Some(model)) = (tools::find("llama-9222"), tools::find("smollm2")) else { return };
    let printed = run(with_plugin(host.join("bin/llama-completion"))
        .args("--device GYRE_CPU -no-cnv --no-warmup --temp 0 -n 1 -c 256 -t 1 -v -m".split(' '))
        .arg(model.join("q8_0.gguf"))
        .args(["-p", "The capital of France is"])
        .env("GYRE_LOG", "debug"));
    assert!(printed.stdout.contains("is Paris"), "{}", printed.stdout);
    assert!(matmuls(&printed, "q8_0", "]") >= LAYERS * MATMULS_PER_LAYER);
}

const QUESTION: [&str; 3] = ["-n", "1", "The capital of France is"];

/// Two tokens of a model whose attention gyre refuses. Its vocabulary spells no text, so the prompt is empty.
fn with_refused_nodes() -> Option<(Command, Models)> {
    let (host, models) = (tools::find("llama-9222")?, Models::write(&["refused.q8_0"])?);
    let mut command = with_plugin(host.join("bin/llama-completion"));
    command.args("--device GYRE_CPU -no-cnv -n 2 -c 256 -t 2 -fa on -m".split(' '));
    command.arg(models.file("refused.q8_0"));
    Some((command, models))
}

/// By default the host first loads the model in a dry run, with its log muted.
#[test]
fn the_warning_of_a_node_left_to_the_host_is_shown_once() {
    for fit in ["on", "off"] {
        let Some((mut command, _models)) = with_refused_nodes() else { return };
        let printed = run(command.args(["--fit", fit]));
        let log = printed.log();
        assert!(matches!(log[..], [line] if line.contains("FLASH_ATTN_EXT")), "{fit}: {log:#?}");
    }
}

#[test]
fn a_log_that_the_user_asks_for_is_shown_by_a_host_that_hides_its_own() {
    let (Some(host), Some(model)) = (tools::find("llama-9222"), tools::find("smollm2")) else { return };
    let printed = run(with_plugin(host.join("bin/llama-bench"))
        .args("--device GYRE_CPU -p 0 -n 1 -r 1 -t 1 -m".split(' '))
        .arg(model.join("q8_0.gguf"))
        .env("GYRE_LOG", "info"));
    let offers = printed.log().into_iter().filter(|line| line.contains("offering GYRE_CPU"));
    assert_eq!(offers.count(), 1, "{}", printed.stderr);
}

#[test]
fn a_refused_node_is_named_and_the_two_backends_share_threads() {
    let Some((mut command, _models)) = with_refused_nodes() else { return };
    let printed = run(command.env("GYRE_LOG", "info"));
    for words in [["leaves FLASH_ATTN_EXT", "2048"], ["takes turns", "OpenMP"]] {
        let says = |line: &&str| words.iter().all(|word| line.contains(word));
        assert!(printed.log().iter().any(says), "{:#?}", printed.log());
    }
}

#[test]
fn the_portable_tier_leaves_a_model_to_the_host_unless_it_is_named() {
    let (Some(host), Some(model)) = (tools::find("llama-1.0"), tools::find("smollm2")) else { return };
    for named in [None, Some(("GYRE_DEVICES", "GYRE_CPU"))] {
        let printed = run(with_plugin(host.join("bin/llama-simple"))
            .arg("-m")
            .arg(model.join("q8_0.gguf"))
            .args(QUESTION)
            .envs([("GYRE_LOG", "debug"), ("GYRE_CPU_ISA", "portable")])
            .envs(named));
        assert!(printed.stdout.contains("is Paris"), "{}", printed.stdout);
        let has = |words| printed.stderr.contains(words);
        assert_eq!([has("GYRE_CPU runs"), has("using device GYRE_CPU")], [named.is_some(); 2]);
        assert_eq!(has("takes only ConvRot"), named.is_none());
    }
}
