//! `gyre compare`, in real builds of llama.cpp and in scripts that misbehave.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use gyre_tests::sim::Simulator;
use gyre_tests::{models, tools};
use tempfile::tempdir;

use crate::hosts::{gyre, stand_in};
use crate::says;

const QUICK: [&str; 5] = ["--", "-r", "1", "-t", "1"];

/// `short.q8_0`, which reads text and has a context of 64, or `refused.q4_0`.
fn model(name: &str) -> Option<PathBuf> {
    static WRITTEN: OnceLock<Option<()>> = OnceLock::new();
    let file = |name: &str| Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.gguf"));
    WRITTEN.get_or_init(|| models::write(["short.q8_0", "refused.q4_0"].map(file))).map(|()| file(name))
}

/// A GGUF file with no tensors, and with these strings as its metadata.
fn header(file: &Path, metadata: &[(&str, &str)]) {
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let mut bytes = [&b"GGUF\x03\0\0\0"[..], &[0; 8], &(metadata.len() as u64).to_le_bytes()].concat();
    for (key, value) in metadata {
        bytes.extend([string(key), 8u32.to_le_bytes().into(), string(value)].concat());
    }
    fs::write(file, bytes).unwrap();
}

fn compare(model: &Path, host: &Path) -> Command {
    let mut command = gyre("compare");
    command.arg(model).arg("--host").arg(host);
    command
}

/// The report and the progress, of a command that must end with `status`.
#[track_caller]
fn printed(command: &mut Command, status: i32) -> [String; 2] {
    let output = command.output().unwrap();
    let [report, progress] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{report}\n{progress}");
    [report, progress]
}

#[track_caller]
fn has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}

/// The cells after `label` in a row of the report.
#[track_caller]
fn cells<'a>(report: &'a str, label: &str) -> Vec<&'a str> {
    let row = report.lines().find_map(|line| line.strip_prefix(&format!("| {label} | "))?.strip_suffix(" |"));
    row.unwrap_or_else(|| panic!("no `{label}` in:\n{report}")).split(" | ").collect()
}

/// A llama-bench with two CUDA cards, one Vulkan card, and what it is told to load. It runs `script` and then gives
/// two results, which are twice as fast on gyre, and whose build is its device.
fn scripted_host(folder: &Path, script: &str) -> PathBuf {
    let script = format!(
        r#"if [ "$1" = --list-devices ]; then
            case $GGML_BACKEND_PATH in *gyre.so) more=$(echo $GYRE_DEVICES | tr , ' ');; *sycl.so) more=SYCL0;; esac
            for name in BLAS CUDA0 CUDA1 Vulkan0 $more; do echo "  $name: Card (rev 2) (80 MiB, 70 MiB free)"; done
            exit
        fi
        device=$2
        case $device in GYRE*) rates='200, 1, 900';; *) rates='90, 110';; esac
        result() {{ echo '{{"build_commit": "'$device'", "n_prompt": '$1', "n_gen": '$2', "n_depth": 0, "samples_ts": ['$rates']}}'; }}
        result 8 0
        {script}
        result 0 4"#
    );
    stand_in(folder, "llama-bench", &script)
}

#[test]
fn a_model_with_a_short_context_is_compared_in_each_pinned_host() {
    let Some(model) = model("short.q8_0") else { return };
    for tool in ["llama-7423", "llama-9222"] {
        let Some(host) = tools::find(tool) else { return };
        let mut command = gyre("compare");
        // That variable would make llama-perplexity fail.
        command.env("PATH", host.join("bin")).env("LLAMA_ARG_OVERRIDE_TENSOR", "nonsense");
        let [report, progress] = printed(command.arg(&model).args(QUICK).args(["-ctk", "q8_0"]), 0);
        has(&progress, &["timing CPU", "Decode 32, 32 cached: ", "logits of GYRE_CPU in decode"]);
        has(
            &report,
            &[env!("CARGO_PKG_VERSION"), "| build ", "short.q8_0.gguf", "SIMD tier", "left no node"],
        );
        has(&report, &["`-p 32 -n 32 -d 0,32 -fa 1 -r 1 -t 1 -ctk q8_0`", "| CPU | GYRE_CPU | Ratio |"]);
        for test in ["Prefill 32", "Decode 32", "Prefill 32, 32 cached", "Decode 32, 32 cached"] {
            let figures: Vec<f64> = cells(&report, test).iter().map(|cell| cell.parse().unwrap()).collect();
            assert!((figures[1] / figures[0] - figures[2]).abs() < 0.01 * (1.0 + figures[2]), "{report}");
        }
        for phase in ["Prefill", "Decode"] {
            let row = cells(&report, phase);
            let kl: f64 = row[0].parse().unwrap();
            assert!(kl > 0.0 && kl < 0.002 && row[2].ends_with(" of 124"), "{report}");
        }
    }
}

#[test]
fn the_divergence_is_the_one_that_the_host_computes() {
    let (Some(model), Some(host)) = (model("short.q8_0"), tools::find("llama-7423")) else { return };
    let folder = tempdir().unwrap();
    symlink(host.join("bin/llama-bench"), folder.path().join("llama-bench")).unwrap();
    // This keeps the peer's logits, and has the host compare gyre's prefill with them.
    let script = r#"cd "${0%/*}"; "$REAL" "$@" || exit
        case "$*" in *GYRE*"-ub 64"*) "$REAL" "$@" --kl-divergence-base peer --kl-divergence > own 2>&1;;
                     *GYRE*) ;; *) cat /proc/self/fd/0 > peer;; esac"#;
    stand_in(folder.path(), "llama-perplexity", script);
    let mut command = compare(&model, folder.path());
    let [report, _] = printed(command.env("REAL", host.join("bin/llama-perplexity")).args(QUICK), 0);
    let own = fs::read_to_string(folder.path().join("own")).unwrap();
    let figure = own.split_once("Mean    KLD:").unwrap().1.split_whitespace().next().unwrap();
    let [theirs, ours] = [figure, cells(&report, "Prefill")[0]].map(|text| text.parse::<f64>().unwrap());
    // The host's figure has the rounding of the saved logits in it.
    assert!(theirs > 1e-4 && (ours / theirs - 1.0).abs() < 0.1, "{ours} against {theirs}");
}

#[test]
fn a_node_left_to_the_host_is_named_once_with_its_reason() {
    let (Some(model), Some(host)) = (model("refused.q4_0"), tools::find("llama-9222")) else { return };
    let mut command = compare(&model, &host.join("bin/llama-server"));
    command.arg("--no-logits").args(QUICK).args("-p 4 -n 0 -d 0 -ub 2,4".split(' '));
    let [report, _] = printed(&mut command, 0);
    has(&report, &["| Prefill 4, n_ubatch 2 | ", "| Prefill 4, n_ubatch 4 | "]);
    let refusal =
        "\n- GYRE_CPU leaves FLASH_ATTN_EXT to the host: the head size is 2048, and the limit is 1024\n";
    assert!(report.ends_with(refusal) && report.matches("FLASH_ATTN_EXT").count() == 1, "{report}");
}

#[test]
fn a_split_model_at_an_odd_path_is_found_from_any_of_its_files() {
    let (Some(model), Some(host)) = (model("short.q8_0"), tools::find("llama-9222")) else { return };
    let (folder, temporary) = (tempdir().unwrap(), tempdir().unwrap());
    let name = |end: &str| OsStr::from_bytes(&[b"-a, b|\xff\x1b[2J", end.as_bytes()].concat()).to_owned();
    let mut split = Command::new(host.join("bin/llama-gguf-split"));
    says(split.args(["--split-max-tensors", "8"]).arg(model).arg(folder.path().join(name(""))), true, &[]);
    let from = |file: &OsStr| {
        let mut command = compare(&Path::new(".").join(file), &host);
        command.args(QUICK).current_dir(folder.path()).env("TMPDIR", temporary.path());
        command
    };
    let [first, second, third] = [1, 2, 3].map(|index| name(&format!("-0000{index}-of-00003.gguf")));
    let [report, _] = printed(&mut from(&second), 0);
    has(&report, &["| Model | -a, b\\|\u{fffd}\\u{1b}[2J-00001-of-00003.gguf; ", "| Logits against CPU |"]);
    assert_eq!(fs::read_dir(temporary.path()).unwrap().count(), 0);

    fs::rename(folder.path().join(third), folder.path().join("renamed.gguf")).unwrap();
    says(&mut from(&first), false, &["has 3 files", "-00003-of-00003.gguf is missing"]);
    says(&mut from("renamed.gguf".as_ref()), false, &["names must end like -00001-of-00003.gguf"]);
}

#[test]
fn a_wrong_file_is_refused_before_any_host_starts() {
    let Some(model) = model("short.q8_0") else { return };
    let (folder, whole) = (tempdir().unwrap(), fs::read(model).unwrap());
    let refuses = |file: &Path, reason| says(&mut compare(file, "unused".as_ref()), false, &[reason]);
    let file = folder.path().join("model.gguf");
    refuses(&file, "model.gguf: No such file");
    refuses(folder.path(), "not a file");
    let huge_key = [&whole[..24], &[0xff; 8]].concat();
    for (bytes, reason) in [
        (&b""[..], "not a GGUF file"),
        (b"<html>Please log in</html>", "not a GGUF file"),
        (b"GGUF\0\0\0\x03", "its version is 50331648"),
        (&huge_key, "damaged"),
        (&whole[..2000], "damaged or cut short"),
        (&whole[..whole.len() / 2], "unfinished download"),
    ] {
        fs::write(&file, bytes).unwrap();
        refuses(&file, reason);
    }
}

#[test]
fn a_missing_host_or_device_and_a_reserved_option_are_named() {
    let folder = tempdir().unwrap();
    let model = folder.path().join("model.gguf");
    header(&model, &[]);
    says(gyre("compare").arg(&model).env("PATH", folder.path()), false, &["not on PATH", "--host"]);
    says(&mut compare(&model, folder.path()), false, &["has no llama-bench"]);
    says(&mut compare(&model, "nowhere/llama-cli".as_ref()), false, &["cannot find nowhere/llama-cli"]);
    let host = scripted_host(folder.path(), "");
    for (arguments, reason) in [
        ("-- -dev CUDA0", "--peer-device"),
        ("-- --hf_token secret", "first argument"),
        ("--peer-device CUDA2", "the choices are: CUDA0, CUDA1, Vulkan0, none"),
        ("--peer absent.so", "cannot find absent.so"),
        ("--peer model.gguf", "model.gguf gives the host no device"),
    ] {
        says(compare(&model, &host).args(arguments.split(' ')).current_dir(folder.path()), false, &[reason]);
    }
    let host = stand_in(folder.path(), "llama-bench", "echo 'error: unknown option'; exit 1");
    says(&mut compare(&model, &host), false, &["does not offer GYRE_CPU", "gyre doctor", "unknown option"]);
}

#[test]
fn the_peer_has_as_many_cards_as_gyre_unless_the_user_chooses() {
    let (folder, simulator) = (tempdir().unwrap(), Simulator::new("sm_86").cards(2));
    let (model, host) = (folder.path().join("model.gguf"), scripted_host(folder.path(), ""));
    header(&model, &[]);
    fs::write(folder.path().join("sycl.so"), "").unwrap();
    for (devices, arguments, peer, gyre) in [
        ("", "--", "CUDA0/CUDA1", "GYRE0/GYRE1"),
        ("GYRE1", "--", "CUDA0", "GYRE1"),
        ("GYRE_CPU", "--", "none", "GYRE_CPU"),
        ("GYRE0", "--peer-device vulkan0", "Vulkan0", "GYRE0"),
        ("GYRE0", "--peer-device none", "none", "GYRE0"),
        ("GYRE0", "--peer sycl.so", "SYCL0", "GYRE0"),
    ] {
        let mut command = compare(&model, &host);
        command.envs(simulator.environment()).env("GYRE_DEVICES", devices).current_dir(folder.path());
        let [report, _] = printed(command.args(arguments.split(' ')), 0);
        let columns = format!("| {} | {gyre} | Ratio |", peer.replace("none", "CPU"));
        has(
            &report,
            &[&format!("({peer}) |"), &columns, "| Decode 4 | 100.0 | 200.0 | 2.00 |", "no tokenizer"],
        );
    }
}

#[test]
fn a_crash_costs_only_its_own_results_and_no_text_reaches_the_terminal_raw() {
    let folder = tempdir().unwrap();
    let model = folder.path().join("model.gguf");
    header(&model, &[("general.name", "a\x1b]0;b\x07\n| c"), ("tokenizer.ggml.model", "llama")]);
    let crash = r#"[ $device = none ] || { printf 'error: \033[2J\377\nat main\n'; kill -KILL $$; }"#;
    let [report, progress] = printed(&mut compare(&model, &scripted_host(folder.path(), crash)), 1);
    has(
        &report,
        &["| Prefill 8 | 100.0 | 200.0 | 2.00 |", "| Decode 4 | 100.0 | failed |", "no llama-perplexity"],
    );
    has(
        &report,
        &["FAILED: timing GYRE_CPU: ", "SIGKILL", r"    error: \u{1b}[2J", r"a\u{1b}]0;b\u{7}\n\| c"],
    );
    assert!((report + &progress).chars().all(|letter| letter == '\n' || !letter.is_control()));

    // llama-perplexity ends with success after most of its errors.
    stand_in(folder.path(), "llama-perplexity", "echo 'failed to decode'");
    let [report, _] = printed(&mut compare(&model, &scripted_host(folder.path(), "")), 1);
    has(&report, &["| 2.00 |", "FAILED: taking the logits of CPU in prefill", "    failed to decode"]);
}

#[test]
fn an_interrupt_leaves_no_logits_behind() {
    let (folder, temporary) = (tempdir().unwrap(), tempdir().unwrap());
    let (model, host) = (folder.path().join("model.gguf"), scripted_host(folder.path(), ""));
    header(&model, &[("tokenizer.ggml.model", "llama")]);
    // As a terminal does, this signals the whole process group, which is the command's own.
    let script = r#"for file; do :; done; echo logits > "$file" && kill -INT 0"#;
    stand_in(folder.path(), "llama-perplexity", script);
    let mut command = compare(&model, &host);
    let output = command.env("TMPDIR", temporary.path()).process_group(0).output().unwrap();
    assert_eq!(output.status.signal(), Some(2), "{output:?}");
    assert_eq!(fs::read_dir(temporary.path()).unwrap().count(), 0);
}
