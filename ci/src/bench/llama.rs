//! One model on gyre and on the host's own backend, measured by one process.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{PathBuf, absolute};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{HostArgs, given_or, median_speed};
use crate::process::capture;
use crate::tools;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    host: HostArgs,
    /// A GGUF file; by default SmolLM2-135M at Q8_0
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// A backend of the host's that it does not find by itself, under its own name, such as libggml-cuda.so
    #[arg(long, value_name = "FILE")]
    peer: Option<PathBuf>,
    /// More options for llama-bench, such as -p 2048 -n 64
    #[arg(last = true)]
    options: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<()> {
    let model = given_or(&args.model, || Ok(tools::install("smollm2")?.join("q8_0.gguf")))?;
    let (host, peer) = (args.host.find()?, args.peer.as_ref().map(absolute).transpose()?);
    let bench = || {
        let mut command = host();
        // That variable holds one file, but ggml also seeks its own backends in the current folder.
        if let Some(folder) = peer.as_ref().and_then(|peer| peer.parent()) {
            command.current_dir(folder);
        }
        command
    };

    let listed = capture(bench().arg("--list-devices"))?;
    let devices = listed.lines().filter_map(|line| Some(line.strip_prefix("  ")?.split_once(':')?.0));
    let (ours, theirs): (Vec<_>, Vec<_>) =
        devices.filter(|&name| name != "BLAS").partition(|name| name.starts_with("GYRE"));
    let ours = *ours.first().context("gyre offers this host no device; GYRE_LOG=info says why")?;
    ensure!(peer.is_none() || !theirs.is_empty(), "the peer gave the host no device:\n{listed}");
    let theirs = theirs.first().copied().unwrap_or("none");

    let mut command = bench();
    command.arg("-m").arg(&model).args(["-o", "jsonl", "-dev", &format!("{theirs},{ours}")]);
    print!("{}", table(&capture(command.args(&args.options).stderr(Stdio::inherit()))?, theirs, ours)?);
    Ok(())
}

/// Pairs the two devices' results, which llama-bench gives in the same order for each.
fn table(results: &str, theirs: &str, ours: &str) -> Result<String> {
    let mut by_device = BTreeMap::<String, Vec<Value>>::new();
    for result in super::results(results)? {
        by_device.entry(result["devices"].as_str().unwrap_or_default().into()).or_default().push(result);
    }
    let of = |device: &str| by_device.get(device).with_context(|| format!("there is no result for {device}"));
    let peer = if theirs == "none" { "CPU" } else { theirs };
    let mut table = format!("| Prompt | Generated | Depth | {peer}, tokens/s | {ours}, tokens/s | Ratio |\n");
    table += "|---|---|---|---|---|---|\n";
    for (theirs, ours) in of(theirs)?.iter().zip(of(ours)?) {
        let [prompt, generated, depth] = ["n_prompt", "n_gen", "n_depth"].map(|field| &ours[field]);
        let (theirs, ours) = (median_speed(theirs)?, median_speed(ours)?);
        table += &format!(
            "| {prompt} | {generated} | {depth} | {theirs:.1} | {ours:.1} | {:.2} |\n",
            ours / theirs
        );
    }
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_test_pairs_the_two_devices() {
        let results = [("none", 8, 0, 100), ("none", 0, 4, 10), ("GYRE0", 8, 0, 250), ("GYRE0", 0, 4, 5)]
            .map(|(devices, n_prompt, n_gen, speed)| {
                let result = serde_json::json!({
                    "devices": devices, "n_prompt": n_prompt, "n_gen": n_gen, "n_depth": 0,
                    "samples_ts": [speed + 1, 1, speed + 3, speed - 1],
                });
                format!("{result}\n")
            });
        let printed = table(&results.concat(), "none", "GYRE0").unwrap();
        let expected = ["| 8 | 0 | 0 | 100.0 | 250.0 | 2.50 |", "| 0 | 4 | 0 | 10.0 | 5.0 | 0.50 |"];
        assert_eq!(printed.lines().skip(2).collect::<Vec<_>>(), expected);
        assert!(table(&results.concat(), "CUDA0", "GYRE0").unwrap_err().to_string().contains("CUDA0"));
    }
}
