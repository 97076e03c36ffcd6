//! llama-server's features, against the same server without gyre.
//!
//! Each request is made to choose one token again and again, so that both servers follow one path, and what is
//! compared is the probability that the model itself gave that token.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use gyre_tests::sim::Simulator;
use gyre_tests::tools;
use serde_json::{Value, json};

use crate::models::{Models, Subject, on_the_host};
use crate::support::{run, with_plugin};

const PATIENCE: Duration = Duration::from_secs(300);
/// The fewest tokens that llama.cpp gives a slot.
const SLOT_TOKENS: usize = 256;
const LONG_PROMPT: usize = SLOT_TOKENS - 4;
/// Of a log-probability, or of an embedding's values, which are near 1.
const TOLERANCE: f64 = 0.03;

struct Server {
    process: Child,
    socket: PathBuf,
}

impl Server {
    fn with_every_feature(command: &mut Command, models: &Models) -> Self {
        command.args("-np 4 --context-shift -c".split(' ')).arg((4 * SLOT_TOKENS).to_string());
        command.arg("-m").arg(models.file("narrow.f16")).arg("--lora").arg(models.file("narrow.lora"));
        Self::start(command.arg("--slot-save-path").arg(models.folder()), models)
    }

    fn start(command: &mut Command, models: &Models) -> Self {
        let socket = models.folder().join("server.sock");
        _ = fs::remove_file(&socket);
        let log = File::create(models.folder().join("log")).unwrap();
        command.args("-t 1 --no-warmup --cache-ram 0 --fit off -v --host".split(' ')).arg(&socket);
        command.stdout(log.try_clone().unwrap()).stderr(log);
        let mut server = Self { process: command.spawn().unwrap(), socket };
        let start = Instant::now();
        while !server.send("GET /health", &json!({})).is_ok_and(|reply| reply["status"] == "ok") {
            let is_starting = server.process.try_wait().unwrap().is_none() && start.elapsed() < PATIENCE;
            assert!(is_starting, "{}", read_log(models.folder()));
            thread::sleep(Duration::from_millis(20));
        }
        server
    }

    fn send(&self, request: &str, body: &Value) -> io::Result<Value> {
        let (mut stream, body) = (UnixStream::connect(&self.socket)?, body.to_string());
        stream.set_read_timeout(Some(PATIENCE))?;
        let head = format!("{request} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}", body.len());
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply)?;
        Ok(serde_json::from_str(reply.split_once("\r\n\r\n").unwrap_or_default().1)?)
    }

    fn complete(&self, slot: usize, prompt: &[usize], tokens: usize, lora: f32) -> Value {
        let request = json!({
            "prompt": prompt, "n_predict": tokens, "id_slot": slot, "n_probs": 256, "temperature": 0,
            "logit_bias": [[100, 1000]], "lora": [{ "id": 0, "scale": lora }],
        });
        self.send("POST /completion", &request).unwrap()
    }

    fn slot(&self, slot: usize, action: &str) {
        let reply =
            self.send(&format!("POST /slots/{slot}?action={action}"), &json!({ "filename": "state" }));
        assert_eq!(reply.as_ref().unwrap()["id_slot"], slot, "{reply:?}");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn read_log(folder: &Path) -> String {
    String::from_utf8_lossy(&fs::read(folder.join("log")).unwrap()).into_owned()
}

fn prompt(seed: u64, tokens: usize) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..tokens).map(|_| random.usize(4..256)).collect()
}

fn log_probabilities(reply: &Value) -> Vec<f64> {
    let tokens = reply["completion_probabilities"].as_array().unwrap_or_else(|| panic!("{reply}"));
    tokens.iter().map(|token| token["logprob"].as_f64().unwrap()).collect()
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    assert!(!a.is_empty() && a.len() == b.len(), "{a:?} and {b:?}");
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}

/// Uses each feature, checks that it took effect, and returns the log-probabilities.
fn exercise(server: &Server) -> Vec<(&'static str, Vec<f64>)> {
    let mut replies: Vec<_> = thread::scope(|scope| {
        let ask =
            |slot| scope.spawn(move || server.complete(slot, &prompt(slot as u64, 5 + 3 * slot), 8, 0.0));
        [0, 1, 2, 3].map(ask).map(|request| ("parallel requests", request.join().unwrap())).into()
    });

    let shifted = server.complete(0, &prompt(4, LONG_PROMPT), 8, 0.0);
    assert_eq!((&shifted["truncated"], &shifted["tokens_predicted"]), (&json!(true), &json!(8)));
    replies.push(("a context shift", shifted));

    let story = prompt(5, 24);
    server.complete(1, &story[..20], 1, 0.0);
    server.slot(1, "save");
    server.slot(1, "erase");
    server.slot(2, "restore");
    let restored = server.complete(2, &story, 3, 0.0);
    assert_eq!(restored["timings"]["prompt_n"], 4, "the restored tokens were computed again");

    let adapted = server.complete(3, &story, 3, 1.0);
    assert!(distance(&log_probabilities(&adapted), &log_probabilities(&restored)) > 10.0 * TOLERANCE);
    replies.extend([("restored state", restored), ("a LoRA", adapted)]);
    replies.iter().map(|(feature, reply)| (*feature, log_probabilities(reply))).collect()
}

/// Whether a logged step is a matmul, alone or fused with others, of that many rows.
fn multiplies_the_long_prompt(step: &str) -> bool {
    let inputs = step.split_once(" -> ").unwrap_or_default().0;
    ["matmul(", "linear("].iter().any(|op| step.starts_with(op))
        && inputs.contains(&format!(", {LONG_PROMPT}]"))
}

fn serves_like_the_host(subject: Subject, layers: &str) {
    let (Some(host), Some(models)) =
        (tools::find("llama-9222"), Models::write(&["narrow.f16", "narrow.lora"]))
    else {
        return;
    };
    let [mut theirs, mut ours] = [(); 2].map(|()| with_plugin(host.join("bin/llama-server")));
    let expected =
        exercise(&Server::with_every_feature(on_the_host(&mut theirs).args(["--device", "none"]), &models));
    subject.runs(&mut ours).args(["--device", subject.name(), "-ngl", layers]).env("GYRE_LOG", "debug");
    if let Subject::Gpu(_) = subject {
        // The scheduler gives this build's BLAS backend the prompts of CPU-side layers before it asks any GPU.
        let library = models.folder().join("no_blas.so");
        run(Command::new("cc")
            .args(["-shared", "-fPIC", "tests/hosts/no_blas.c", "-o"])
            .arg(&library)
            .current_dir(tools::repository()));
        ours.env("LD_PRELOAD", library);
    }
    let found = exercise(&Server::with_every_feature(&mut ours, &models));
    for ((feature, expected), (_, found)) in expected.iter().zip(&found) {
        assert!(
            distance(expected, found) <= TOLERANCE,
            "{feature}: {found:?} against the host's {expected:?}"
        );
    }

    // The last layer's three feed-forward matmuls see only the final token.
    let log = read_log(models.folder());
    let steps = log.lines().filter_map(|line| line.split_once(&format!("{} runs ", subject.name())));
    let matmuls: Vec<_> =
        steps.map(|(_, step)| step).filter(|step| multiplies_the_long_prompt(step)).collect();
    let matrices: usize = matmuls.iter().map(|step| step.matches("f16[").count()).sum();
    assert_eq!(matrices, 2 * 7 - 3, "{matmuls:#?}");
}

#[test]
fn on_the_cpu() {
    serves_like_the_host(Subject::Cpu, "all");
}

/// llama.cpp counts the output as a layer, so this offloads one of the two. The prompt must use the card in both.
#[test]
fn with_half_the_layers_on_a_gpu() {
    serves_like_the_host(Subject::Gpu(Simulator::new("sm_86")), "2");
}

/// This build does not mark the embeddings as an output. `files` are options, each with a model.
fn an_old_host_finds_the_embeddings(files: &[(&str, &str)]) {
    let names: Vec<_> = files.iter().map(|file| file.1).collect();
    let (Some(host), Some(models)) = (tools::find("llama-7423"), Models::write(&names)) else { return };
    let embed = |command: &mut Command, device: &str| -> Vec<f64> {
        command.args("--embeddings --pooling none -c 256 --device".split(' ')).arg(device);
        for (option, name) in files {
            command.arg(option).arg(models.file(name));
        }
        let server = Server::start(command, &models);
        let reply = server.send("POST /embeddings", &json!({ "content": prompt(0, 4) })).unwrap();
        let rows = reply[0]["embedding"].as_array().unwrap_or_else(|| panic!("{reply}"));
        rows.iter().flat_map(|row| row.as_array().unwrap()).map(|value| value.as_f64().unwrap()).collect()
    };
    let server = || with_plugin(host.join("bin/llama-server"));
    let expected = embed(on_the_host(&mut server()), "none");
    for subject in [Subject::Cpu, Subject::Gpu(Simulator::new("sm_86"))] {
        let error = distance(&expected, &embed(subject.runs(&mut server()), subject.name()));
        assert!(error <= TOLERANCE, "the embeddings on {} are off by {error}", subject.name());
    }
}

#[test]
fn an_old_host_finds_the_embeddings_of_a_model_that_caps_its_logits() {
    an_old_host_finds_the_embeddings(&[("-m", "capped.f16")]);
}

#[test]
fn an_old_host_finds_the_embeddings_under_a_lora_of_the_output_head() {
    an_old_host_finds_the_embeddings(&[("-m", "narrow.f16"), ("--lora", "narrow.lora")]);
}
