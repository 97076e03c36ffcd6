//! gyre's devices behind ggml's own RPC server, on this machine's loopback.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::thread;
use std::time::Duration;

use gyre_tests::sim::Simulator;
use gyre_tests::tools;

use crate::models::{Models, PHASES, Report, Subject};
use crate::support::{run, with_plugin};

/// Ends with this value.
struct Server {
    process: Child,
    address: String,
    log: PathBuf,
}

impl Server {
    fn start(subject: &Subject, models: &Models) -> Option<Self> {
        let mut command = with_plugin(tools::find("llama-1.0-rpc")?.join("bin/ggml-rpc-server"));
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
        let log = models.folder().join(format!("{}.log", free.port()));
        let file = File::create(&log).unwrap();
        // ggml seeks its CPU backend in the current folder.
        command.current_dir(tools::find("llama-1.0")?.join("bin")).env("GYRE_LOG", "debug");
        command.args(["--host", "127.0.0.1", "--port", &free.port().to_string(), "--threads", "1"]);
        command.args(["--device", subject.name()]).stdout(file.try_clone().unwrap()).stderr(file);
        let mut server =
            Self { process: subject.runs(&mut command).spawn().unwrap(), address: free.to_string(), log };
        while TcpStream::connect(free).is_err() {
            assert!(server.process.try_wait().unwrap().is_none(), "{}", server.log());
            thread::sleep(Duration::from_millis(20));
        }
        Some(server)
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// A client without gyre, which gives the servers a share of the layers each.
fn through(servers: &[Server], models: &Models, mut logits: Command) -> Option<Report> {
    let addresses: Vec<_> = servers.iter().map(|server| server.address.as_str()).collect();
    logits.env("GGML_BACKEND_PATH", tools::find("llama-1.0-rpc")?.join("bin/libggml-rpc.so"));
    Some(models.compare(logits.args(["--rpc", &addresses.join(","), "--shares", "1,2"])))
}

/// Each server must have run the op `fused`.
fn two_servers_match_a_local_run(
    subject: &Subject,
    models: &Models,
    model: &str,
    options: &str,
    fused: &str,
) -> Option<()> {
    let logits = || models.logits(model, &format!("--greedy on {options}"));
    let local =
        Report(run(subject.runs(&mut logits()).arg("--write").arg(models.folder().join("reference"))));
    let servers = [Server::start(subject, models)?, Server::start(subject, models)?];
    let remote = through(&servers, models, logits())?;
    let [local_text, remote_text] = [&local, &remote].map(|report| report.facts("text").next().unwrap());
    assert_eq!(local_text, remote_text);
    for phase in PHASES {
        assert_eq!(remote.figure(phase, "nmse"), 0.0, "{phase}");
    }
    for log in servers.iter().map(Server::log) {
        assert!(log.contains(&format!("runs {fused}")) && !log.contains("host fallback"), "{log}");
    }
    Some(())
}

#[test]
fn two_servers_with_a_card_each_fuse_and_give_the_local_logits() {
    let Some(models) = Models::write(&["llama.f16"]) else { return };
    let subject = Subject::Gpu(Simulator::new("sm_86"));
    two_servers_match_a_local_run(&subject, &models, "llama.f16", "--prompt 2 --singles 3", "rope_cache");
}

#[test]
fn two_servers_give_the_local_text_of_a_real_model() {
    let (Some(models), Some(real)) = (Models::write(&[""; 0]), tools::find("smollm2")) else { return };
    std::os::unix::fs::symlink(real.join("q8_0.gguf"), models.file("real")).unwrap();
    // Options are separated by spaces, which the repository's path may hold.
    fs::copy(tools::repository().join("tests/data/prose.txt"), models.folder().join("prose")).unwrap();
    let options = format!("--prompt 8 --singles 6 --text {}", models.folder().join("prose").display());
    two_servers_match_a_local_run(&Subject::Cpu, &models, "real", &options, "formula");
}

/// The client claims every op for its server, which aborts if a graph fails.
#[test]
fn a_server_uses_host_fallback_for_a_node_that_gyre_refuses() {
    let Some(models) = Models::write(&["refused.f16"]) else { return };
    let logits = || models.logits("refused.f16", "--prompt 2 --singles 1");
    models.record(&mut logits());
    for subject in [Subject::Cpu, Subject::Gpu(Simulator::new("sm_86"))] {
        let Some(server) = Server::start(&subject, &models) else { return };
        let Some(report) = through(std::slice::from_ref(&server), &models, logits()) else { return };
        assert!(PHASES.iter().all(|phase| report.figure(phase, "nmse") < 2e-3), "{}", report.0.stdout);
        assert!(server.log().contains("host fallback for FLASH_ATTN_EXT"), "{}", server.log());
    }
}
