//! `GYRE_PROFILE` in a process that runs a `Program`.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use gyre::{DType, Graph, Group, Op, Program, Settings, TensorDesc};
use gyre_tests::sim::Simulator;
use serde_json::Value;

const RUNS: usize = 3;
const MATMUL: &str = "matmul_int8(i8[64, 40], f32[64, 2], f32[40]) -> f32[40, 2]";

/// Two matmuls on the card, and one that it refuses for its packed activations' alignment.
fn run_program() {
    let mut graph = Graph::new();
    let desc = |dtype, shape: &[usize]| TensorDesc::contiguous(dtype, shape).unwrap();
    let unaligned = TensorDesc::strided(DType::I8, [64, 5, 1, 1], [1, 64, 320, 320], 1).unwrap();
    let descs = [desc(DType::I8, &[64, 40]), desc(DType::F32, &[64, 2]), desc(DType::F32, &[40]), unaligned];
    let inputs @ [weights, x, scales, packed] = descs.map(|desc| graph.input(desc));
    let op = Op::MatMulInt8 { group: Group::new(64).ok() };
    let y = desc(DType::F32, &[40, 2]);
    for (op, x) in [(op, x), (op, x), (Op::MatMulInt8 { group: None }, packed)] {
        let result = graph.apply_into(op, &[weights, x, scales], y).unwrap();
        graph.mark_output(result).unwrap();
    }
    let mut program = Program::compile(&graph, &gyre::devices(&Settings::from_env().unwrap())).unwrap();
    for (input, desc) in inputs.into_iter().zip(descs) {
        program.write(input, &vec![1_u8; desc.span()]).unwrap();
    }
    (0..RUNS).for_each(|_| program.run().unwrap());
}

/// Runs the calling test again in a child process, which runs the program. Returns what that says at its exit.
fn profile(simulator: &Simulator, file: &Path) -> String {
    if env::var_os("GYRE_TEST_PROFILED").is_some() {
        run_program();
        std::process::exit(0);
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env_clear()
        .envs([("PATH", env::var_os("PATH").unwrap()), ("GYRE_PROFILE", file.into())])
        .envs([("GYRE_TEST_PROFILED", "1"), ("GYRE_THREADS", "1"), ("GYRE_FUSION", "off")])
        .envs(simulator.environment())
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{said}");
    said
}

#[test]
fn a_program_leaves_a_table_a_trace_and_its_shapes() {
    let (simulator, folder) = (Simulator::new("sm_61").without_blas(), tempfile::tempdir().unwrap());
    let file = folder.path().join("run.json");
    let said = profile(&simulator, &file);
    let table = fs::read_to_string(folder.path().join("run.json.txt")).unwrap();
    assert!(said.contains(&table), "{said}");
    let has_line = |parts: &[&str]| table.lines().any(|line| parts.iter().all(|part| line.contains(part)));
    assert!(has_line(&["GYRE0 (Simulated sm_61): 6 steps"]) && has_line(&["GYRE_CPU", "3 steps"]), "{table}");
    assert!(has_line(&["100.0%", "  6  ", MATMUL, "int8_gemv"]), "{table}");
    assert!(has_line(&["GYRE0", "matmul_int8", "aligned", "i8[64, 5]"]), "{table}");
    assert!(has_line(&["Ceiling", "GB/s"]) && !has_line(&["- GB/s"]), "{table}");

    let text = fs::read_to_string(&file).unwrap();
    let shapes = gyre::profile::read_shapes(&text).unwrap();
    let matmul = shapes.iter().find(|shape| shape.device == "GYRE0").unwrap();
    let signature = matmul.signature().unwrap();
    assert_eq!(signature.op(), Op::MatMulInt8 { group: Group::new(64).ok() });
    assert_eq!((signature.to_string().as_str(), matmul.calls), (MATMUL, 2 * RUNS as u64));

    let trace: Value = serde_json::from_str(&text).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let on_card = events.iter().filter(|event| event["args"]["shape"] == MATMUL);
    let spans: Vec<_> = on_card.map(|event| ["ts", "dur"].map(|key| event[key].as_f64().unwrap())).collect();
    assert_eq!(spans.len(), 2 * RUNS);
    assert!(spans.windows(2).all(|pair| pair[0][1] > 0.0 && pair[0][0] + pair[0][1] <= pair[1][0] + 1e-3));

    // One wait for each run, and none between its steps.
    let calls = simulator.calls();
    let held = calls.split(|call| call == "cuLaunchHostFunc").skip(1);
    let before_a_wait = |calls: &[String]| {
        let calls = calls.iter().take_while(|call| !call.contains("Synchronize"));
        calls.filter(|&call| call == "cuEventRecord").count()
    };
    assert_eq!(held.map(before_a_wait).collect::<Vec<_>>(), [3; RUNS]);
}
