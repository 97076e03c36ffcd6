//! Seeded damage to sound files. Whatever comes of it is a refusal or a valid file, and never a panic.

use fastrand::Rng;
use gyre_checkpoint::stable_diffusion::{self, Generation};
use gyre_checkpoint::{Checkpoint, Options};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::files::framed;
use crate::support::{Contents, convert, with_file};
use crate::variants::{PORTABLE, grouped};

const ROUNDS: u64 = 1000;

fn sound_file(rng: &mut Rng) -> Contents {
    let (file, _) = grouped(rng.usize(3..=6), true);
    let nibbles = r#"{"format": "convrot_w4a4", "params": {"convrot_groupsize": 64}}"#;
    let file =
        file.described("a", r#"{"format": "asym_w4a8_int8", "group_size": 16, "convrot_groupsize": 64}"#);
    file.float("b", [2, 32])
        .with("d.weight", Dtype::F8_E4M3, &[4, 16], &[0x38_u8; 64])
        .with("d.weight_scale", Dtype::F32, &[4, 4], &[0.5_f32; 16])
        .described("d", r#"{"format": "float8_e4m3fn", "group_size": 4}"#)
        .with("e.weight", Dtype::U8, &[4, 16], &[0x38_u8; 64])
        .with("e.weight_scale", Dtype::U8, &[128, 4], &[0x38_u8; 512])
        .with("e.weight_scale_2", Dtype::F32, &[], &[0.5_f32])
        .described("e", r#"{"format": "nvfp4"}"#)
        .int8("c")
        .described("c", nibbles)
        .int8("embed")
        .described_in_header("embed", PORTABLE)
}

/// Replaces one value somewhere within `value` with one that is apt to hurt.
fn mutate(value: &mut Value, rng: &mut Rng) {
    let mut inner: Vec<_> = match value {
        Value::Object(members) => members.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    if !inner.is_empty() && rng.u8(..8) > 0 {
        return mutate(inner.swap_remove(rng.usize(..inner.len())), rng);
    }
    let others = json!([
        0,
        1,
        3,
        4,
        16,
        1024,
        -1,
        0.5,
        1_u64 << 31,
        1_u64 << 62,
        u64::MAX,
        null,
        true,
        [],
        [0],
        {},
        "",
        "U8",
        "F4",
        "F16",
        "F8_E4M3",
        "int8_rowwise",
        "w6a8_int8",
        "convrot_w4a4",
        "mxfp8",
        "nvfp4"
    ]);
    *value = rng.choice(others.as_array().unwrap()).unwrap().clone();
}

/// A valid safetensors file with one layer that may not be.
fn with_odd_layer(mut file: Contents, rng: &mut Rng) -> Vec<u8> {
    let name = rng.choice(file.tensors.keys()).unwrap().clone();
    let layer = name.split('.').next().unwrap();
    if name.ends_with("comfy_quant") || rng.u8(..4) == 0 {
        let mut descriptor =
            serde_json::from_slice(&file.tensors[&name].2).unwrap_or(json!({"convrot": true}));
        mutate(&mut descriptor, rng);
        let describe = if rng.bool() { Contents::described } else { Contents::described_in_header };
        file = describe(file, layer, &descriptor.to_string());
    } else if rng.u8(..4) == 0 {
        file = file.without(&name);
    } else {
        let dtype =
            rng.choice([Dtype::I8, Dtype::U8, Dtype::F8_E4M3, Dtype::BF16, Dtype::F32, Dtype::I64]).unwrap();
        let shape: Vec<_> = (0..rng.u8(..3)).map(|_| rng.choice([0, 1, 4, 4, 16, 128]).unwrap()).collect();
        let bytes = vec![rng.u8(..); shape.iter().product::<usize>() * dtype.bitsize() / 8];
        file = file.with(&name, dtype, &shape, &bytes);
    }
    file.bytes()
}

fn damaged(rng: &mut Rng) -> Vec<u8> {
    let file = sound_file(rng);
    let mut bytes = file.bytes();
    let data_start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    match rng.u8(..4) {
        0 => {
            let reach = if rng.bool() { data_start } else { bytes.len() };
            (0..rng.u8(1..4)).for_each(|_| bytes[rng.usize(..reach)] = rng.u8(..));
            bytes
        }
        1 => {
            let mut header = serde_json::from_slice(&bytes[8..data_start]).unwrap();
            mutate(&mut header, rng);
            framed(header.to_string().as_bytes(), &bytes[data_start..])
        }
        _ => with_odd_layer(file, rng),
    }
}

#[test]
fn damage_is_refused_or_converted_and_never_a_panic() {
    let mut converted = 0;
    for seed in 0..ROUNDS {
        println!("seed {seed}");
        with_file(&damaged(&mut Rng::with_seed(seed)), |path| {
            if let Ok(checkpoint) = Checkpoint::open(path) {
                let layers = Vec::from_iter(checkpoint.layers(None).flatten());
                checkpoint.check_values(&layers);
                for generation in Generation::BOTH {
                    stable_diffusion::review(&checkpoint, &layers, generation);
                }
            }
            if let Ok(out) = convert(path, &Options::default()) {
                // This reads every layer of the output, and panics at an unsound one.
                out.contents.outcomes();
                converted += 1;
            }
        });
    }
    assert!(
        (ROUNDS / 20..ROUNDS / 2).contains(&converted),
        "{converted} files were sound: the damage is lopsided"
    );
}
