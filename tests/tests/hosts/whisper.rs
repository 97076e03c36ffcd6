//! Unmodified whisper.cpp, on a seeded model.

use std::fs;
use std::path::Path;
use std::process::Command;

use gyre_tests::sim::Simulator;
use gyre_tests::tools::{self, repository};
use serde_json::Value;

use crate::models::{Subject, on_the_host};
use crate::support::{Printed, on_borrowed_libraries, run};

/// Each token of the transcript, with its probability.
fn transcribe(whisper: &mut Command, folder: &Path) -> (Vec<(u64, f64)>, Printed) {
    let options =
        "-m model.bin -f sound.wav -t 1 -bs 1 -bo 1 --no-fallback --no-timestamps --output-json-full";
    let printed = run(whisper.current_dir(folder).args(options.split(' ')));
    let transcript: Value =
        serde_json::from_slice(&fs::read(folder.join("sound.wav.json")).unwrap()).unwrap();
    let tokens = transcript["transcription"][0]["tokens"].as_array().unwrap().iter();
    (tokens.map(|token| (token["id"].as_u64().unwrap(), token["p"].as_f64().unwrap())).collect(), printed)
}

fn gives_the_hosts_transcript(subject: &Subject) -> Option<()> {
    let whisper = || on_borrowed_libraries("whisper", "whisper-cli");
    let folder = tempfile::tempdir().unwrap();
    let script = repository().join("tests/hosts/whisper_model.py");
    run(Command::new(tools::find("python")?.join("bin/python")).arg(script).arg(folder.path()));

    let (expected, _) = transcribe(on_the_host(&mut whisper()?), folder.path());
    // whisper.cpp hides the log's debug level, so a profile shows what ran.
    let settings = [("GYRE_LOG", "info"), ("GYRE_PROFILE", "profile")];
    let (found, printed) = transcribe(subject.runs(&mut whisper()?).envs(settings), folder.path());
    assert!(expected.len() >= 4 && found.len() == expected.len(), "{found:?} {expected:?}");
    for (found, expected) in found.iter().zip(&expected) {
        assert!(found.0 == expected.0 && (found.1 / expected.1).ln().abs() < 0.03, "{found:?} {expected:?}");
    }
    assert!(!printed.log().iter().any(|line| line.contains("leaves")), "{:#?}", printed.log());
    let shapes =
        gyre::profile::read_shapes(&fs::read_to_string(folder.path().join("profile")).unwrap()).unwrap();
    assert!(
        shapes.iter().any(|shape| shape.device == subject.name() && shape.name.starts_with("attention("))
    );
    Some(())
}

#[test]
fn whisper_runs_whole_on_the_cpu() {
    gives_the_hosts_transcript(&Subject::Cpu);
}

#[test]
#[ignore = "its vocabulary takes the simulator long"]
fn whisper_runs_whole_on_a_gpu() {
    // A profile measures the BLAS with a matmul that the simulator lacks.
    gives_the_hosts_transcript(&Subject::Gpu(Simulator::new("sm_86").without_blas()));
}
