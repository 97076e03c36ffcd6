//! `gyre run` and `gyre doctor` with each generation of stable-diffusion.cpp.

use std::path::Path;
use std::process::Command;

use crate::hosts::{finds_fault, gyre, stand_in};
use crate::says;

const OLDER_HELP: &str = "  --fa            use flash attention\n  --diffusion-fa  in one model";
const NEWER_HELP: &str = "  --flash-attn    a mode for each module\n  --fa            an old spelling";
const OFFERS: &str = "gyre: offering GYRE_CPU (a processor)";
const SERVES: &str = "gyre: the host has operator extensions, which gyre serves";
const DOES_NOT_KNOW: &str = "gyre: this host's operator extensions are of a revision that gyre does not know, \
    so its INT8 layers stay on the CPU";

/// `gyre ARGUMENTS` on a host that has `help`, logs `lines` as it lists its devices, and else echoes its arguments.
fn on_host(folder: &Path, arguments: &str, help: &str, lines: &[&str]) -> Command {
    let script = r#"case "$*" in
        --help) echo "$HELP" ;;
        --list-devices) echo "$LOG" >&2; printf 'CPU\ta processor\nGYRE_CPU\ta processor\n' ;;
        *) echo "$*" ;;
    esac"#;
    for name in ["sd-cli", "sd-server"] {
        stand_in(folder, name, script);
    }
    let mut command = gyre(arguments);
    command.current_dir(folder).env("HELP", help).env("LOG", lines.join("\n"));
    command
}

/// What a host with `help` is started with, when the user gives it `arguments`.
fn received(help: &str, arguments: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let output = on_host(folder.path(), &format!("run -- ./sd-cli {arguments}"), help, &[]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[test]
fn flash_attention_is_turned_on_where_it_was_left_to_the_host() {
    for (given, started) in [
        ("-p cat", "--flash-attn on -p cat"),
        ("--flash-attn auto -p cat", "--flash-attn on -p cat"),
        ("--diffusion-fa --flash-attn auto", "--diffusion-fa --flash-attn on"),
        ("--flash-attn off --flash-attn auto", "--flash-attn off --flash-attn on"),
    ] {
        assert_eq!(received(NEWER_HELP, given), format!("--backend GYRE_CPU {started}"));
    }
}

#[test]
fn any_other_choice_of_attention_is_kept() {
    for given in [
        "--flash-attn off",
        "--flash-attn on",
        "--flash-attn auto,te=off",
        "--flash-attn all=auto",
        "--flash-attn auto --flash-attn off",
        "--flash-attn auto --diffusion-fa",
        "--fa auto",
        "--flash-attn",
    ] {
        assert_eq!(received(NEWER_HELP, given), format!("--backend GYRE_CPU {given}"));
    }
}

#[test]
fn the_older_host_is_given_no_flag_that_it_lacks() {
    for given in ["-p cat", "--diffusion-fa", "--flash-attn auto"] {
        assert_eq!(received(OLDER_HELP, given), format!("--backend GYRE_CPU {given}"));
    }
}

#[test]
fn a_module_on_another_backend_keeps_the_hosts_choice_of_attention() {
    for (backend, value) in [
        ("gyre_cpu", Some("on")),
        ("gpu", Some("on")),
        ("te=cpu", Some("on,te=auto")),
        ("Clip-Vision=vulkan0,*=GYRE_CPU,upscaler=cuda0", Some("on,clip_vision=auto")),
        ("cuda0,dit=GYRE_CPU", Some("auto,diffusion=on")),
        ("all=cuda0 --backend diffusion=cuda0&gyre_cpu,vae=gyre_cpu", Some("auto,diffusion=on,vae=on")),
        ("te=cuda0,llm=GYRE_CPU", Some("on")),
        ("cuda0,esrgan=GYRE_CPU", None),
        ("GYRE_CPU --backend cpu", None),
    ] {
        let flag = value.map(|value| format!("--flash-attn {value} ")).unwrap_or_default();
        assert_eq!(
            received(NEWER_HELP, &format!("--backend {backend}")),
            format!("{flag}--backend {backend}")
        );
    }
}

#[test]
fn a_host_that_cannot_be_asked_still_starts() {
    let folder = tempfile::tempdir().unwrap();
    let mut run = on_host(folder.path(), "run -- ./sd-cli -v", NEWER_HELP, &[]);
    let output = run.env("TMPDIR", folder.path().join("absent")).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && stderr.contains("leaves out --flash-attn"), "{output:?}");
}

#[test]
fn a_dry_run_shows_the_flag_and_a_missing_host_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let mut dry_run = on_host(folder.path(), "run --dry-run -- ./sd-server -v", NEWER_HELP, &[]);
    says(&mut dry_run, true, &["./sd-server --backend GYRE_CPU --flash-attn on -v\n"]);

    let nowhere = folder.path().join("empty");
    says(gyre("run -- sd-cli").env("PATH", &nowhere), false, &["gyre: sd-cli is not on PATH"]);
    let output = gyre("run --dry-run -- sd-cli").env("PATH", &nowhere).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.ends_with("sd-cli --backend GYRE_CPU\n"), "{output:?}");
    assert!(stderr.contains("leaves out --flash-attn") && stderr.contains("not on PATH"), "{stderr}");
}

#[test]
fn the_doctor_names_the_generation_with_its_flags_and_what_becomes_of_int8() {
    let folder = tempfile::tempdir().unwrap();
    let doctor = |help, lines: &[&str]| on_host(folder.path(), "doctor ./sd-cli", help, lines);
    let adds = "./sd-cli ... (which adds --flash-attn on)";
    for (help, lines, parts) in [
        (OLDER_HELP, &[OFFERS][..], ["the older", "runs on gyre, unless", "./sd-cli --diffusion-fa ..."]),
        (NEWER_HELP, &[SERVES, OFFERS], ["the newer, with operator extensions", "runs on gyre\n", adds]),
        (OLDER_HELP, &[SERVES, OFFERS], ["the newer, with", "runs on gyre\n", "./sd-cli --diffusion-fa ..."]),
        (NEWER_HELP, &[OFFERS], ["has no operator extensions", "-DSD_USE_UPSTREAM_GGML=ON", adds]),
        (NEWER_HELP, &[], ["the newer, going by its options", "hides gyre's log", adds]),
    ] {
        says(&mut doctor(help, lines), true, &parts);
    }
    let parts = ["the newer, with", "FAULT: stays on the host's CPU", "fix: use a newer gyre", adds];
    finds_fault(&mut doctor(NEWER_HELP, &[DOES_NOT_KNOW, OFFERS]), &parts);
}
