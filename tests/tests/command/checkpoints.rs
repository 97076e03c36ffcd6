//! `gyre convert` and `gyre inspect`. The formats themselves are tested in their own crate.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Map, json};
use tempfile::TempDir;

use crate::{gyre, says, written_by_release};

/// A folder with the file `in`, whose tensors are given by name, type and shape. Each value of F32 is one, and so is
/// each byte of another type.
pub fn folder_with(tensors: &[(String, &str, [usize; 2])]) -> TempDir {
    folder_describing(tensors, &[])
}

/// The same, with a descriptor tensor for each of `layers`.
pub fn folder_describing(tensors: &[(String, &str, [usize; 2])], layers: &[(&str, &str)]) -> TempDir {
    let (mut header, mut data) = (Map::new(), Vec::new());
    let mut add = |name: String, dtype: &str, shape: &[usize], bytes: &[u8]| {
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(name, json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        data.extend_from_slice(bytes);
    };
    for (name, dtype, shape) in tensors {
        let one = if *dtype == "F32" { 1.0_f32.to_le_bytes().into() } else { vec![1] };
        add(name.clone(), dtype, shape, &one.repeat(shape[0] * shape[1]));
    }
    for (layer, text) in layers {
        add(format!("{layer}.comfy_quant"), "U8", &[text.len()], text.as_bytes());
    }
    let header = serde_json::to_vec(&header).unwrap();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in"), [&header.len().to_le_bytes(), &header[..], &data].concat()).unwrap();
    folder
}

pub fn blocks(count: usize) -> TempDir {
    folder_with(&Vec::from_iter(
        (0..count).map(|block| (format!("blocks.{block}.q.weight"), "F32", [4, 256])),
    ))
}

pub fn within(folder: impl AsRef<Path>, arguments: &str) -> Command {
    let mut command = gyre(arguments);
    command.current_dir(folder);
    command
}

pub fn files(folder: impl AsRef<Path>) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
fn a_conversion_reports_each_layer_and_overwrites_only_when_asked() {
    let folder = blocks(2);
    says(&mut within(&folder, "convert in out --dry-run"), true, &["blocks.1.q", "F32 -> INT8 ConvRot 256"]);
    assert_eq!(files(&folder), 1);
    let report =
        ["ConvRot 256, error 0.00%", "F32 kept: excluded", "Layers quantized: 1;", "will read it rightly"];
    says(&mut within(&folder, "convert in out --exclude blocks.1."), true, &report);
    says(&mut within(&folder, "convert in out"), false, &["out: it exists", "--force"]);
    says(&mut within(&folder, "convert in ./in --force"), false, &["it is the input"]);
    says(&mut within(&folder, "convert in . --force"), false, &["not a regular file"]);
    says(&mut within(&folder, "inspect out"), true, &["1 of INT8 ConvRot 256, such as blocks.0.q"]);
    says(&mut within(&folder, "convert in out --force --group 64"), true, &["takes only a group of 256"]);
    says(
        &mut within(&folder, "inspect out -v"),
        true,
        &["2 of INT8 ConvRot 64", "blocks.1.q.weight_scale  F32 [4, 1]"],
    );
    assert_eq!(files(&folder), 2);
}

#[test]
fn an_output_that_cannot_serve_is_refused_before_any_layer_is_converted() {
    let folder = blocks(2);
    for (output, cause) in [
        ("new/", "it names a folder"),
        ("new/out", "its folder does not exist"),
        ("in/out", "Not a directory"),
        (&"long".repeat(100), "too long"),
        ("out.GGUF", "would misread it as .gguf"),
        ("in --force", "it is the input"),
        ("/proc/out", "cannot write"),
    ] {
        for command in ["convert", "convert --dry-run"] {
            let result = within(&folder, &format!("{command} in {output}")).output().unwrap();
            let message = String::from_utf8_lossy(&result.stderr);
            assert!(
                !result.status.success() && result.stdout.is_empty() && message.contains(cause),
                "{result:?}"
            );
        }
    }
    assert_eq!(files(&folder), 1);
}

#[test]
fn inspect_says_what_is_wrong_and_what_fixes_it() {
    let weight = ("a.weight".into(), "I8", [4, 256]);
    let folder = folder_with(&[weight.clone(), ("a.weight_scale".into(), "F32", [4, 1])]);
    says(&mut within(&folder, "inspect in"), false, &["a.weight: no descriptor", "--assume"]);
    let parts =
        ["will NOT read it rightly", "a.weight: it needs a descriptor tensor", "`gyre convert` fixes"];
    says(&mut within(&folder, "inspect in --assume 256"), true, &parts);
    says(&mut within(&folder, "convert in out --assume 256"), true, &["exactly", "will read it rightly"]);
    let no_scale = folder_with(&[weight]);
    says(&mut within(&no_scale, "inspect in"), false, &["a.weight_scale is missing"]);
}

/// What `arguments` print from the first word on stable-diffusion.cpp, line by line.
fn verdict(folder: &TempDir, arguments: &str) -> Vec<String> {
    let output = within(folder, arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let report = String::from_utf8(output.stdout).unwrap();
    report.lines().skip_while(|line| !line.contains("stable-diffusion.cpp")).map(String::from).collect()
}

#[test]
fn the_generations_of_the_host_are_named_only_where_they_differ() {
    let layer = |name: &str, dtype, scales| {
        [(format!("{name}.weight"), dtype, [4, 256]), (format!("{name}.weight_scale"), "F32", [scales, 1])]
    };
    let (w4a4, legend) = (
        [("a", r#"{"format": "convrot_w4a4"}"#)],
        "The newer host has operator extensions; `gyre doctor sd-cli` says which yours is.",
    );
    let four_bits = folder_describing(&layer("a", "I8", 4), &w4a4);
    assert_eq!(
        verdict(&four_bits, "inspect in"),
        [
            "The older stable-diffusion.cpp will NOT read it rightly: it refuses the file, or aborts.",
            "The newer stable-diffusion.cpp will read it rightly, if it knows the architecture.",
            "  in the older host, a.weight: it cannot load four-bit or other packed weights",
            "`gyre convert` fixes that by widening the layers to INT8, which makes them larger.",
            legend,
        ]
    );
    assert_eq!(
        verdict(&four_bits, "convert in out"),
        ["stable-diffusion.cpp will read it rightly, if it knows the architecture."]
    );
    assert_eq!(
        verdict(&folder_with(&[layer("a", "I8", 1), layer("b", "I8", 1)].concat()), "inspect in"),
        [
            "stable-diffusion.cpp will NOT read it rightly: it refuses the file, or aborts.",
            "  a.weight and 1 more: it needs a descriptor tensor in the weight's own file",
            "`gyre convert` fixes that without loss.",
        ]
    );

    let with_fp8 = folder_describing(&[layer("a", "I8", 4), layer("b", "F8_E4M3", 1)].concat(), &w4a4);
    let parts =
        ["in the older host, b.weight: it ignores the scale", "fixes that, and rounds the floating-point"];
    says(&mut within(&with_fp8, "inspect in"), true, &parts);
    says(&mut within(&with_fp8, "convert in out --dry-run"), true, &["scaled F8_E4M3 -> INT8 ConvRot 256"]);
    assert_eq!(
        verdict(&with_fp8, "convert in out"),
        ["stable-diffusion.cpp will read it rightly, if it knows the architecture."]
    );
}

#[test]
fn four_bits_are_written_on_request_and_the_older_host_is_said_to_refuse_them() {
    let folder = blocks(4);
    let report = [
        "F32 -> INT8 ConvRot 256: a first or last block",
        "F32 -> INT8 ConvRot 256: as asked",
        "F32 -> W4A8 ConvRot 256, error",
        "Layers in W4A8: 1; in INT8: 3",
        "in the older host, blocks.1.q.weight: it cannot load four-bit",
        "The newer stable-diffusion.cpp will read it rightly, if it knows the architecture.",
    ];
    says(&mut within(&folder, "convert in out --format w4a8 --int8 blocks.2."), true, &report);
    says(
        &mut within(&folder, "inspect out"),
        true,
        &["1 of W4A8 ConvRot 256, such as blocks.1.q", report[5]],
    );
    says(&mut within(&folder, "convert in b --format convrot_w4a4 --dry-run"), true, &["Layers in W4A4: 2;"]);
    says(&mut within(&folder, "convert in b --format q4"), false, &["it must be int8, w4a8 or w4a4"]);
    assert_eq!(files(&folder), 2);
}

#[test]
fn inspect_reads_the_values() {
    let folder =
        folder_with(&[("a.weight".into(), "I8", [4, 256]), ("a.weight_scale".into(), "F32", [4, 1])]);
    let mut bytes = fs::read(folder.path().join("in")).unwrap();
    *bytes.last_chunk_mut().unwrap() = f32::NAN.to_le_bytes();
    fs::write(folder.path().join("in"), bytes).unwrap();
    says(
        &mut within(&folder, "inspect in --assume 256"),
        false,
        &["a.weight_scale holds NaN", "unsound layers: 1"],
    );
}

#[test]
fn a_conversion_takes_the_threads_that_it_is_given() {
    // The report of so many layers does not fit a pipe, so the process is still there to be counted.
    let folder = blocks(3000);
    for threads in [1, 5] {
        let mut command = within(&folder, "convert in out");
        let mut child =
            command.env("GYRE_THREADS", threads.to_string()).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        let tasks = files(format!("/proc/{}/task", child.id()));
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(tasks, threads + 1, "the main thread waits for the others");
    }
}

#[test]
fn a_kill_leaves_no_file_and_spares_the_old_one() {
    // The report of so many layers does not fit a pipe, so the conversion cannot end before it is killed.
    let folder = blocks(3000);
    fs::write(folder.path().join("out"), "old").unwrap();
    let mut child = within(&folder, "convert in out --force").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.next().unwrap().unwrap().starts_with("blocks.0.q"));
    child.kill().unwrap();
    assert!(!child.wait().unwrap().success());
    assert_eq!((files(&folder), fs::read(folder.path().join("out")).unwrap()), (2, b"old".into()));
}

#[test]
fn a_lack_of_room_is_reported_and_leaves_no_file() {
    let folder = blocks(100);
    // A limit on the size of files stands in for a full disk.
    let mut limited = Command::new("sh");
    limited
        .args(["-c", r#"trap '' XFSZ; ulimit -f 50; exec "$0" convert in out"#])
        .arg(gyre("").get_program());
    says(limited.current_dir(&folder), false, &["gyre: out: ", "File too large"]);
    assert_eq!(files(&folder), 1);
}

#[test]
fn a_released_conversion_is_read_and_reproduced_byte_for_byte() {
    let converted = written_by_release("converted.safetensors");
    let formats =
        ["1 of INT8 ConvRot 256", "1 of INT8 ConvRot 64", "1 of INT8 ConvRot 16", "will read it rightly"];
    says(gyre("inspect").arg(&converted), true, &formats);
    for input in [written_by_release("original.safetensors"), converted.clone()] {
        let folder = tempfile::tempdir().unwrap();
        says(within(&folder, "convert").arg(&input).arg("out"), true, &[]);
        assert!(fs::read(folder.path().join("out")).unwrap() == fs::read(&converted).unwrap(), "{input:?}");
    }
}
