//! The ConvRot ops through ggml, against the fork's own output.

use std::fs;
use std::process::Command;

use gyre_tests::tools::{self, repository};
use safetensors::SafeTensors;

use crate::support::{Printed, harness, harness_program, harness_under, run, with_plugin};

/// Has the harness run the recorded cases in a `form` (see its usage), and compares every bit.
pub fn matches_the_fork(harness: &mut Command, form: &str, device: &str) -> Printed {
    let file = fs::read(repository().join("tests/data/convrot-vectors.safetensors")).unwrap();
    let vectors = SafeTensors::deserialize(&file).unwrap();
    let part = |case: &str, part: &str| vectors.tensor(&format!("{case}.{part}")).ok();
    let packs = form != "f32";
    let suffix = if packs { ".packed" } else { ".y" };
    let cases: Vec<_> = vectors.names().into_iter().filter_map(|name| name.strip_suffix(suffix)).collect();
    assert_eq!(cases.len(), if packs { 6 } else { 8 });

    let scratch = tempfile::tempdir().unwrap();
    harness.args(["linear", form, device]);
    let mut checks = Vec::new();
    for case in cases {
        let folder = scratch.path().join(case);
        fs::create_dir(&folder).unwrap();
        for name in ["x", "weight", "weight_scale", "bias"] {
            if let Some(tensor) = part(case, name) {
                fs::write(folder.join(name), tensor.data()).unwrap();
            }
        }
        let [x, y, group] = ["x", "y", "group"].map(|name| part(case, name).unwrap());
        let (rows, k, n) = (x.shape()[0], x.shape()[1], y.shape()[1]);
        let group = i32::from_le_bytes(group.data().try_into().unwrap());
        fs::write(folder.join("shape"), format!("{k} {n} {rows} {group}")).unwrap();
        harness.arg(&folder);

        checks.push((folder.join("y"), y.data()));
        if packs {
            // Nothing writes the bytes after the scales.
            let written = rows.next_multiple_of(4) * k + 4 * rows;
            checks.push((folder.join("packed"), &part(case, "packed").unwrap().data()[..written]));
        }
    }

    let printed = run(harness);
    for (file, expected) in checks {
        assert!(fs::read(&file).unwrap().starts_with(expected), "{} differs", file.display());
    }
    printed
}

#[test]
fn f32_activations_give_the_forks_bits() {
    let Some(mut harness) = harness() else { return };
    matches_the_fork(&mut harness, "f32", "GYRE_CPU");
}

#[test]
fn packed_activations_give_the_forks_bits() {
    let Some(mut harness) = harness() else { return };
    matches_the_fork(&mut harness, "packed", "GYRE_CPU");
}

#[test]
fn a_scheduled_graph_gives_the_forks_bits() {
    let Some(mut harness) = harness() else { return };
    let printed = matches_the_fork(&mut harness, "GYRE_CPU", "GYRE_CPU");
    assert_eq!(printed.lines(), ["GYRE_CPU multiplied the result of QUANTIZE_I8_CONVROT"; 6]);
}

#[test]
fn a_processor_with_only_sse2_loads_and_runs_the_plugin() {
    let (Some(qemu), Some(program)) = (tools::program("qemu-x86_64", "qemu-user"), harness_program()) else {
        return;
    };
    for form in ["f32", "packed"] {
        let mut emulated = with_plugin(&qemu);
        emulated.args(["-cpu", "Opteron_G1,-pni"]).arg(program).env("GYRE_LOG", "debug");
        let printed = matches_the_fork(&mut harness_under(emulated).unwrap(), form, "GYRE_CPU");
        let matmuls: Vec<_> =
            printed.log().into_iter().filter(|line| line.contains("runs matmul_int8")).collect();
        assert!(!matmuls.is_empty() && matmuls.iter().all(|line| line.contains("portable")), "{matmuls:#?}");
    }
}
