//! `gyre inspect` and `gyre convert` on GGUF models.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use gyre_tests::sim::Simulator;
use gyre_tests::tools;
use tempfile::tempdir;

use crate::checkpoints::{files, within};
use crate::{gyre, on_cpu, says};

const F16: u32 = 1;
const Q8_0: u32 = 8;

/// A name, a shape, a type, and the bytes that it is given.
type Tensor<'a> = (&'a str, &'a [u64], u32, u64);

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// Writes a model of the architecture `test`, whose data is a hole.
fn write(file: &Path, counts: &[(&str, u32)], tensors: &[Tensor<'_>]) {
    let mut bytes = b"GGUF\x03\0\0\0".to_vec();
    bytes.extend([tensors.len() as u64, counts.len() as u64 + 1].map(u64::to_le_bytes).concat());
    bytes.extend([string("general.architecture"), 8u32.to_le_bytes().into(), string("test")].concat());
    for (key, count) in counts {
        bytes.extend([string(key), [4, *count].map(u32::to_le_bytes).concat()].concat());
    }
    let mut offset = 0u64;
    for (name, shape, dtype, size) in tensors {
        bytes.extend(string(name).into_iter().chain((shape.len() as u32).to_le_bytes()));
        bytes.extend(shape.iter().flat_map(|size| size.to_le_bytes()));
        bytes.extend(dtype.to_le_bytes().into_iter().chain(offset.to_le_bytes()));
        offset += size;
    }
    fs::write(file, &bytes).unwrap();
    let length = (bytes.len() as u64).next_multiple_of(32) + offset;
    File::options().write(true).open(file).unwrap().set_len(length).unwrap();
}

fn inspect(file: &Path) -> Command {
    let mut command = on_cpu("inspect -v");
    command.arg(file);
    command
}

#[test]
fn a_real_model_runs_whole_with_the_cache_that_its_heads_need() {
    let Some(file) = tools::find("smollm2").map(|models| models.join("q8_0.gguf")) else { return };
    // 30 layers have 3 heads of 64 values, for keys and for values.
    let parts = [
        "all 211 matrices",
        "head sizes are supported",
        "90.00 MiB for 4096 tokens",
        "should run whole on GYRE_CPU",
        "rests on",
    ];
    says(&mut inspect(&file), true, &parts);
    let cards = Simulator::new("sm_86").cards(2);
    says(gyre("inspect").arg(file).envs(cards.environment()), true, &["should run whole on GYRE0, GYRE1:"]);
}

#[test]
fn a_split_model_with_experts_and_fused_projections_is_added_up() {
    let folder = tempdir().unwrap();
    let files = [1, 2].map(|index| folder.path().join(format!("a-0000{index}-of-00002.gguf")));
    let heads = [("test.attention.head_count", 4), ("test.attention.head_count_kv", 2)];
    let counts = [("split.count", 2), ("test.context_length", 1024), heads[0], heads[1]];
    write(&files[0], &counts, &[("blk.0.attn_qkv.weight", &[256, 512], F16, 1 << 18)]);
    write(&files[1], &counts[..1], &[("blk.0.ffn_up_exps.weight", &[256, 64, 8], F16, 1 << 18)]);
    let parts = ["2 tensors, 512.00 KiB in 2 files", "512.00 KiB for 1024 tokens", "should run whole"];
    says(&mut inspect(&files[1]), true, &parts);
}

#[test]
fn a_model_is_converted_under_its_original_names_and_is_never_replaced() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("in");
    let tensors = [
        ("condition_embedder.time_proj.weight", &[256, 4][..], Q8_0, 1088),
        ("patch_embedding.weight", &[2, 2, 1, 4, 4], F16, 128),
        ("blocks.0.attn2.norm_k.weight", &[16], F16, 32),
        ("blocks.0.attn2.to_k.weight", &[256, 4], Q8_0, 1088),
    ];
    write(&file, &[], &tensors);
    let report =
        ["Q8_0 -> INT8 ConvRot 256", "Q8_0 -> BF16: an embedding", "replace diffusers' names for Wan"];
    says(&mut within(&folder, "convert in out"), true, &report);
    says(
        &mut within(&folder, "inspect out -v"),
        true,
        &["such as blocks.0.cross_attn.k", "F16 [4, 4, 1, 2, 2]"],
    );
    says(
        &mut within(&folder, "convert in out -f --keep-names"),
        true,
        &["cannot load diffusers' names for Wan"],
    );
    says(&mut within(&folder, "convert in in --force"), false, &["it is the input"]);
    assert_eq!(files(&folder), 2);
}

#[test]
fn what_stands_in_the_way_or_cannot_be_known_is_named() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("model");
    write(&file, &[], &[("blk.0.a.weight", &[32, 32], 999, 64), ("blk.0.b.weight", &[32, 32], 24, 1024)]);
    let parts = ["blk.0.a.weight: gyre lacks type 999", "host blk.0.b.weight: ", "does NOT run whole"];
    says(&mut inspect(&file), true, &parts);
    write(&file, &[], &[("blk.0.ssm_in.weight", &[32, 32], F16, 2048)]);
    says(&mut inspect(&file), true, &["KV cache         not known", "not counting the cache"]);
    let wide = [("test.attention.head_count", 1), ("test.embedding_length", 2048)];
    write(&file, &wide, &[("blk.0.attn_qkv.weight", &[32, 6144], F16, 6144 * 64)]);
    says(&mut inspect(&file), true, &["flash attention: the head size is 2048", "does NOT run whole"]);
    let projection = |name| (name, &[32, 4096][..], F16, 1 << 18);
    let names: Vec<_> =
        (0..8192).map(|at| format!("blk.{}.attn_{}.weight", at / 2, ["k", "v"][at % 2])).collect();
    write(&file, &[], &names.iter().map(|name| projection(&**name)).collect::<Vec<_>>());
    let card = Simulator::new("sm_86");
    says(gyre("inspect").arg(&file).envs(card.environment()), true, &["256.00 GiB", "does NOT fit on GYRE0"]);
}

#[test]
fn types_are_numbered_as_in_the_newest_host() {
    let Some(source) = tools::find("llama-1.0-source") else { return };
    let header = fs::read_to_string(source.join("ggml/include/ggml.h")).unwrap();
    let types = header.lines().filter_map(|line| {
        let (name, rest) = line.trim().strip_prefix("GGML_TYPE_")?.split_once('=')?;
        Some((name.trim().to_lowercase(), rest.split(',').next()?.trim().parse().ok()?))
    });
    let types: Vec<(String, u32)> = types.filter(|(name, _)| name != "count").collect();
    assert!(types.len() > 30);
    let folder = tempdir().unwrap();
    let file = folder.path().join("model.gguf");
    write(
        &file,
        &[],
        &types.iter().map(|(name, number)| (&**name, &[256][..], *number, 2048)).collect::<Vec<_>>(),
    );
    let listed = String::from_utf8(inspect(&file).output().unwrap().stdout).unwrap().to_lowercase();
    for (name, _) in &types {
        assert!(
            listed.lines().any(|line| line.split_whitespace().eq([name, name, "[256]"])),
            "{name}: {listed}"
        );
    }
}

#[test]
fn a_damaged_model_is_refused_and_its_text_is_never_obeyed() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("model.gguf");
    let refuses = |reason| says(&mut inspect(&file), false, &["model.gguf", reason]);
    for (tensors, reason) in [
        (&[("a\x1b[2J\n", &[1u64; 6][..], F16, 32)][..], r"a\u{1b}[2J\n has 6 axes"),
        (&[("a", &[1 << 40, 1 << 40], F16, 32)], "impossible shape"),
        (&[("a", &[33], Q8_0, 64)], "not whole blocks"),
        (&[("a", &[32, 32], F16, 2047)], "unfinished download"),
        (&[("a", &[32], F16, 32), ("b", &[32], F16, 64)], "a overlaps"),
    ] {
        write(&file, &[], tensors);
        refuses(reason);
    }
    write(&file, &[("general.alignment", 0)], &[]);
    refuses("the alignment is 0");
    let start = |tensors: u64| [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &1u64.to_le_bytes()].concat();
    let strings = [start(0), string("a"), [9, 8, 1 << 30, 0].map(u32::to_le_bytes).concat()].concat();
    for (bytes, reason) in [
        (start(u64::MAX), "tensors and 1 keys"),
        (strings, "1073741824 strings"),
        (b"<html>".into(), "not a GGUF"),
    ] {
        fs::write(&file, bytes).unwrap();
        // Zeros are a valid run of empty strings, which would take minutes to read.
        File::options().write(true).open(&file).unwrap().set_len(1 << 34).unwrap();
        refuses(reason);
    }
    write(&file, &[], &[("\x1b[2J\n.weight", &[32, 32], 999, 32)]);
    says(&mut inspect(&file), true, &[r"\u{1b}[2J\n.weight: gyre lacks"]);
}
