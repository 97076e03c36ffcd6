//! Seeded damage to the texts that gyre parses. Whatever comes of it is a message or a result, and never a panic.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::panic::{self, AssertUnwindSafe};

use fastrand::Rng;
use gyre::profile::{self, Cost};
use gyre::{Device, Op, Signature, TensorDesc};
use gyre_conformance::Size;
use gyre_cpu::{Cpu, CpuOptions};
use gyre_gpu::GpuOptions;
use gyre_gpu::arch::Target;
use gyre_gpu::jit::bundle;
use gyre_gpu::jit::compiler::Compiler;
use gyre_gpu::jit::sources::Sources;
use gyre_gpu::vendor::search::Search;
use gyre_tests::sim::{Library, Simulator};
use serde_json::json;

use crate::{gyre, says};

const NUMBERS: &str = "0 1 2 3 7 32 256 65536 2147483647 2147483648 4294967295 4294967296 1099511627776 \
                       4611686018427387904 18446744073709551615 18446744073709551616 -1 1e39 0.5 00 +1";

/// Mostly swaps a number for one that is apt to hurt, which keeps the syntax; or else cuts, repeats or inserts.
fn damaged(text: &str, rng: &mut Rng) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..rng.usize(1..=3) {
        let start = rng.usize(..=bytes.len());
        let end = rng.usize(start..=bytes.len().min(start + 12));
        let digit = (start..bytes.len()).find(|&at| bytes[at].is_ascii_digit());
        let (range, replacement) = match (rng.u8(..12), digit) {
            (0, _) => (start..end, Vec::new()),
            (1, _) => (start..end, bytes[start..end].repeat(2)),
            (2, _) | (_, None) => (
                start..start,
                rng.choice([&b"\xff"[..], "é".as_bytes(), b",", b" ", b"\n", b":"]).unwrap().to_vec(),
            ),
            (_, Some(at)) => {
                let count = bytes[at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
                (at..at + count, rng.choice(NUMBERS.split(' ').collect::<Vec<_>>()).unwrap().into())
            }
        };
        bytes.splice(range, replacement);
    }
    bytes
}

fn damaged_text(text: &str, rng: &mut Rng) -> String {
    String::from_utf8_lossy(&damaged(text, rng)).into_owned()
}

#[test]
fn a_damaged_setting_works_or_is_named() {
    let sound = [
        ("GYRE_LOG", "debug"),
        ("GYRE_DEVICES", "GYRE0,gyre12, GYRE_CPU"),
        ("GYRE_THREADS", "2"),
        ("GYRE_CPU_ISA", "avx2"),
        ("GYRE_GPU_ISA", "sm_75"),
        ("GYRE_PRECISION", "int8"),
        ("GYRE_DEVICES_PER_CARD", "2"),
    ];
    let (rng, no_libraries) = (&mut Rng::with_seed(1), tempfile::tempdir().unwrap());
    for (name, value) in sound.repeat(12) {
        let mut command = gyre("devices");
        command
            .env("GYRE_GPU_LIBRARIES", no_libraries.path())
            .env(name, OsString::from_vec(damaged(value, rng)));
        let output = command.output().unwrap();
        let is_named =
            output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(name);
        assert!(output.status.success() || is_named, "{command:?}: {output:?}");
    }
}

#[test]
fn a_damaged_target_is_refused_or_spells_itself() {
    let rng = &mut Rng::with_seed(1);
    for sound in ["sm_90a", "sm_61", "gfx1030", "gfx90a", "gfx942:sramecc+:xnack-"].repeat(4000) {
        let text = damaged_text(sound, rng);
        if let Ok(target) = text.parse::<Target>() {
            assert_eq!(target.clone().capped(Some(75)).to_string(), text.split(':').next().unwrap());
        }
    }
}

#[test]
fn a_damaged_manifest_gives_its_own_code_or_an_error_that_names_it() {
    let (builder, user) = (Simulator::new("gfx1030"), Simulator::new("gfx1030").without(Library::Compiler));
    let (target, folder): (Target, _) = ("gfx1030".parse().unwrap(), tempfile::tempdir().unwrap());
    let compiler =
        Compiler::find(&target, &Search::new(target.vendor(), Some(builder.library_dir()))).unwrap();
    let kernels = &gyre_gpu::ops::catalog(&target)[..1];
    bundle::build(&compiler, Sources::embedded(), kernels, folder.path()).unwrap();
    let manifest = folder.path().join("gfx1030.manifest");
    let (sound, rng) = (fs::read_to_string(&manifest).unwrap(), &mut Rng::with_seed(1));
    let load = || {
        let devices =
            user.devices(GpuOptions { bundle_dir: Some(folder.path().into()), ..GpuOptions::default() });
        devices.first().map(|device| device.open_stream().unwrap().prepare(kernels))
    };
    assert_eq!(load(), Some(Ok(())));
    for _ in 0..200 {
        fs::write(&manifest, damaged(&sound, rng)).unwrap();
        // The simulator reports any image that its compiler did not make.
        if let Some(Err(error)) = load() {
            assert!(error.to_string().contains("gfx1030.manifest"), "{error}");
        }
    }
}

/// A profile of one shape, as `GYRE_PROFILE` writes it.
fn profile_of(op: Op, operands: &[TensorDesc]) -> Option<String> {
    let operand = |it: &TensorDesc| json!({ "dtype": it.dtype(), "shape": it.shape(), "strides": it.strides(), "alignment": it.alignment() });
    let (output, inputs) = operands.split_last()?;
    let shape = json!({
        "name": "", "device": "", "kernels": "", "calls": 1, "microseconds": 1,
        "op": serde_json::to_value(op).ok()?,
        "inputs": inputs.iter().map(operand).collect::<Vec<_>>(),
        "output": operand(output),
    });
    Some(json!({ "shapes": [shape] }).to_string())
}

/// Damages the text, or else changes one extent in every operand, so that they still agree with each other.
fn damaged_profile(signature: &Signature, rng: &mut Rng) -> Option<String> {
    let operands = [signature.inputs(), &[*signature.output()]].concat();
    if rng.bool() {
        return Some(damaged_text(&profile_of(signature.op(), &operands)?, rng));
    }
    let old = rng.choice(&operands)?.shape()[rng.usize(..4)];
    let new = rng.choice([
        0,
        1 << 16,
        1 << 24,
        (1 << 31) - 256,
        1 << 31,
        (1 << 32) - 1,
        1 << 32,
        1 << 44,
        1 << 52,
    ])?;
    let resized = |it: &TensorDesc| {
        TensorDesc::contiguous(it.dtype(), &it.shape().map(|size| if size == old { new } else { size })).ok()
    };
    profile_of(signature.op(), &operands.iter().map(resized).collect::<Option<Vec<_>>>()?)
}

/// Every op's own checks, and the planners, meet sizes and parameters here that no host would send.
#[test]
fn a_damaged_profile_is_refused_or_planned() {
    let machines = ["sm_90", "sm_86", "gfx1030"].map(Simulator::new);
    let cards = machines.each_ref().map(|machine| machine.device(GpuOptions::default()));
    let cpu = Cpu::new(&CpuOptions::default());
    let (rng, mut planned, mut panics) = (&mut Rng::with_seed(1), 0, BTreeMap::new());
    let mut small_by_op = BTreeMap::<_, Vec<_>>::new();
    for case in gyre_conformance::cases().into_iter().filter(|case| case.size == Size::Small) {
        small_by_op.entry(case.op().to_owned()).or_default().push(case);
    }
    let sample = small_by_op.values().flat_map(|cases| cases.iter().step_by(cases.len().div_ceil(6)));
    for sound in sample.filter_map(|case| Some(case.problem(1)?.signature)) {
        for _ in 0..120 {
            let Some(text) = damaged_profile(&sound, rng) else { continue };
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                for signature in
                    profile::read_shapes(&text).iter().flatten().flat_map(profile::Shape::signature)
                {
                    Cost::of(&signature);
                    for device in cards.iter().map(|card| &**card as &dyn Device).chain([&cpu as &dyn Device])
                    {
                        planned += usize::from(device.plan(&signature).map(|plan| plan.route()).is_ok());
                    }
                }
            }));
            if outcome.is_err() {
                panics.insert(sound.to_string(), text);
            }
        }
    }
    assert!(panics.is_empty() && planned > 1000, "{planned} planned; these panic: {:#?}", panics.values());
}

#[test]
fn each_damaged_hipblaslt_line_spoils_only_itself() {
    let sound = "3 hipblaslt-bench -m 48 -n 5 --sizek=64 --batch_count 2 --a_type i8_r -r f16_r";
    let (rng, file) = (&mut Rng::with_seed(1), tempfile::NamedTempFile::new().unwrap());
    let lines = [sound, &sound.replace("i8_r", "bf16_r")]
        .repeat(2000)
        .into_iter()
        .map(|line| damaged(line, rng))
        .collect::<Vec<_>>();
    // The most frequent line is the one that is timed, and of equals the first.
    let first = format!("{} hipblaslt-bench -m 8 -n 2 -k 16\n", u64::MAX);
    fs::write(&file, [first.into_bytes(), lines.join(&b'\n')].concat()).unwrap();
    // A card of this size is measured at once, as a processor is not.
    let machine = Simulator::new("sm_86").memory(1 << 20).without_blas();
    says(
        gyre("bench --top 1 --replay").arg(file.path()).envs(machine.environment()),
        true,
        &["f16[16, 8]", "Replayed 1 of"],
    );
}
