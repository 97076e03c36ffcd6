//! The `gyre` command, as a user runs it.

mod checkpoints;
mod compare;
mod damage;
mod hosts;
mod models;
mod profiles;
mod report;
mod stable_diffusion;
mod terminal;
mod test_ops;
mod tune;

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use gyre_tests::sim::{Blas, Library, Simulator};
use gyre_tests::tools;
use serde_json::Value;

/// The command with none of the settings of whoever runs the tests.
fn gyre(arguments: &str) -> Command {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| tools::release("gyre-cli").join("gyre"));
    let mut command = Command::new(&*PROGRAM);
    command.args(arguments.split(' '));
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("GYRE_")) {
        command.env_remove(name);
    }
    command
}

fn on_cpu(arguments: &str) -> Command {
    let mut command = gyre(arguments);
    command.env("GYRE_DEVICES", "GYRE_CPU");
    command
}

/// A file of `tests/data/written-by-0.1/`, which holds what release 0.1 wrote. Never write these files again.
fn written_by_release(name: &str) -> PathBuf {
    tools::repository().join("tests/data/written-by-0.1").join(name)
}

/// Checks that `command` succeeds or fails as expected, and says each of `parts` on the stream that goes with that.
#[track_caller]
fn says(command: &mut Command, succeeds: bool, parts: &[&str]) {
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert_eq!(output.status.success(), succeeds, "{command:?}\n{stdout}\n{stderr}");
    for part in parts {
        assert!(
            if succeeds { &stdout } else { &stderr }.contains(part),
            "no `{part}` from {command:?}\n{stdout}\n{stderr}"
        );
    }
}

fn document(command: &mut Command) -> Value {
    serde_json::from_slice(&command.output().unwrap().stdout).unwrap()
}

#[test]
fn the_long_version_names_the_commit_of_a_checkout() {
    let printed = |option| String::from_utf8(gyre(option).output().unwrap().stdout).unwrap();
    let version = concat!("gyre ", env!("CARGO_PKG_VERSION"));
    assert_eq!(printed("-V").trim(), version);
    let long = printed("--version");
    let commit = long.trim().strip_prefix(version).unwrap().trim_matches([' ', '(', ')']);
    if tools::repository().join(".git").exists() {
        let mut git = Command::new("git");
        says(git.args(["cat-file", "-t", commit]).current_dir(tools::repository()), true, &["commit"]);
    } else {
        assert_eq!(commit, "");
    }
}

#[test]
fn bash_completes_subcommands_and_their_options() {
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(gyre doc) COMP_CWORD=1; _gyre gyre doc gyre; echo "${COMPREPLY[*]}"
        COMP_WORDS=(gyre test-ops --mat) COMP_CWORD=2; _gyre gyre --mat test-ops; echo "${COMPREPLY[*]}""#;
    says(
        Command::new("bash").args(["-c", script]).arg(gyre("").get_program()),
        true,
        &["doctor\n--matrix\n"],
    );
}

#[test]
fn devices_are_listed_as_json() {
    let simulator = Simulator::new("gfx1030");
    let list = document(gyre("devices --json").envs(simulator.environment()));
    let [card, cpu] = &list["devices"].as_array().unwrap()[..] else { panic!("{list:#}") };
    assert_eq!(
        [&card["name"], &card["kind"], &cpu["name"], &cpu["kind"]],
        ["GYRE0", "gpu", "GYRE_CPU", "cpu"]
    );
    assert!(
        card["memory"]["total"].as_u64() > Some(0) && cpu["details"]["SIMD tier"].is_string(),
        "{list:#}"
    );
}

#[test]
fn bench_starts_with_gguf_weights_and_takes_the_types_that_fit_the_shape() {
    let output = on_cpu("bench linear gguf --shape 2x8x8 --rounds 1").output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    let rows: Vec<_> =
        report.lines().filter_map(|line| line.strip_prefix("2x8x8")?.split_whitespace().next()).collect();
    assert!(output.status.success() && rows[0] == "f16" && rows.contains(&"portable"), "{report}");
    says(&mut on_cpu("bench gguf --shape 1x32x8 --rounds 1"), true, &["1x32x8 q8_0", "1x32x8 q4_0"]);
}

#[test]
fn the_demo_shows_each_node_and_checks_it() {
    says(
        &mut on_cpu("demo --rows 5"),
        true,
        &["w2                   GYRE_CPU", "whole block", "Every node matches the reference"],
    );
}

#[test]
fn devices_lists_cards_before_the_cpu() {
    let simulator = Simulator::new("gfx1030");
    says(
        gyre("devices").envs(simulator.environment()),
        true,
        &["GYRE0: ", "gfx1030", "rocBLAS", "\nGYRE_CPU: "],
    );
}

#[test]
fn a_hip_runtime_that_is_already_loaded_is_used_with_its_neighbours() {
    let simulator = Simulator::new("gfx1031");
    // A real library is known to the loader by its soname. Stand-ins have none, so that several can share a process.
    let named = simulator.library_dir().join("named.so");
    let mut link = Command::new("g++");
    link.args(["-shared", "-Wl,-soname,libamdhip64.so.6,--no-as-needed", "-o"]).arg(&named);
    says(link.arg(simulator.library_dir().join("libamdhip64.so.6")), true, &[]);
    let mut command = gyre("devices");
    command.env("LD_PRELOAD", named);
    says(&mut command, true, &["gfx1031", &simulator.library_dir().join("libhiprtc").display().to_string()]);
}

#[test]
fn bench_times_each_cpu_tier() {
    says(&mut on_cpu("bench linear --shape 4x64x8 --rounds 1"), true, &["4x64x8", "portable", "INT8 peak"]);
}

#[test]
fn a_report_says_whether_the_blas_really_ran() {
    for (blas, matmuls) in [(Blas::Works, "2 run, 0 left"), (Blas::Refuses { after: 1 }, "0 run, 2 left")] {
        let simulator = Simulator::new("gfx1030").blas(blas);
        says(
            gyre("test-ops 17x4096x20 --skip epilogue").envs(simulator.environment()),
            true,
            &[matmuls, "GYRE0: 2 passed"],
        );
    }
}

#[test]
fn a_report_shows_a_missing_card_and_fails_on_a_wrong_result() {
    let no_card = Simulator::new("sm_86").without(Library::Driver);
    says(
        gyre("test-ops 17x4096x20 --skip epilogue").envs(no_card.environment()),
        true,
        &["No GPU was tested"],
    );
    let broken = Simulator::new("gfx1030").planting("#define fabsf(x) (x)");
    says(
        gyre("test-ops 17x4096x20 --skip epilogue").envs(broken.environment()),
        false,
        &["1 of the cases failed"],
    );
}

#[test]
fn a_built_bundle_runs_with_no_compiler() {
    let (builder, bundle) = (Simulator::new("gfx1030"), tempfile::tempdir().unwrap());
    says(
        gyre("kernels build --arch gfx1030 --out").arg(bundle.path()).envs(builder.environment()),
        true,
        &["gfx1030: "],
    );
    let user = Simulator::new("gfx1030").without(Library::Compiler);
    says(
        gyre("test-ops 17x4096x20 --skip epilogue")
            .envs(user.environment())
            .env("GYRE_BUNDLE_DIR", bundle.path()),
        true,
        &["GYRE0: 2 passed"],
    );
}

#[test]
fn mistakes_are_named() {
    says(gyre("devices").env("GYRE_INT8_GEMM", "fast"), false, &["auto, tensor, blas, dp4a"]);
    says(gyre("demo").env("GYRE_DEVICES", "GYRE99"), false, &["names GYRE99", "no device"]);
    says(&mut on_cpu("bench --shape 1x2"), false, &["three positive numbers"]);
    says(
        &mut on_cpu("bench w4a8 --shape 4x64x8 --shape 4x100x8"),
        false,
        &["4x100x8: W4A8 needs a multiple"],
    );
    says(&mut on_cpu("bench attention --shape 4x64x8"), false, &["take no --shape"]);
    let no_compiler = Simulator::new("sm_86").without(Library::Compiler);
    let mut build = gyre("kernels build --arch sm_86 --out unused");
    says(build.envs(no_compiler.environment()), false, &["no compiler for sm_86", "name its folder"]);
    says(&mut on_cpu("test-ops nonsense"), false, &["`nonsense`"]);
}
