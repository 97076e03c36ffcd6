//! The report, in Markdown, to be pasted into a bug report as it is.

use std::env;
use std::ffi::OsString;
use std::sync::Arc;

use gyre::{Device, Settings};
use indicatif::HumanBytes;

use super::distribution::Difference;
use super::model::Model;
use super::process::Findings;
use super::sides::Side;
use super::speed::Test;

/// A paragraph's table. It is left out if it has no rows.
fn table<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let line =
        |cells: [String; N]| println!("| {} |", cells.map(|cell| cell.replace('|', "\\|")).join(" | "));
    for (index, row) in rows.into_iter().enumerate() {
        if index == 0 {
            line(head.map(String::from));
            println!("{}|", "|---".repeat(N));
        }
        line(row);
    }
}

/// What was compared. `timed` is any of the results.
pub fn setup(
    model: &Model,
    peer: &Side,
    devices: &[Arc<dyn Device>],
    options: &[OsString],
    timed: Option<&Test>,
) {
    let field = |name| timed.map(|test| test.field(name)).unwrap_or_default();
    let mut rows = Vec::new();
    let mut add = |label: &str, parts: Vec<String>| {
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        rows.extend((!parts.is_empty()).then(|| [label.into(), parts.join("; ")]));
    };
    add("gyre", vec![format!("{} on {} {}", env!("CARGO_PKG_VERSION"), env::consts::ARCH, env::consts::OS)]);
    let build = timed.map(|_| format!("build {} ({})", field("build_number"), field("build_commit")));
    add("llama.cpp", Vec::from_iter(build));
    // The folder would tell of the user and not of the model.
    let file = model.file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let size = field("model_size").parse().map(|bytes| HumanBytes(bytes).to_string()).unwrap_or_default();
    add("Model", vec![file, model.metadata.name.clone(), field("model_type"), size]);
    add(
        "CPU",
        vec![
            field("cpu_info"),
            timed.map(|_| format!("threads: {}", field("n_threads"))).unwrap_or_default(),
        ],
    );
    for device in &peer.devices {
        add(&device.name, vec![device.description.clone()]);
    }
    for device in devices {
        let details = device.details().into_iter().map(|(label, value)| format!("{label}: {value}"));
        add(&device.info().name, [device.info().description.clone()].into_iter().chain(details).collect());
    }
    add("Options", vec![format!("`{}`", options.join(" ".as_ref()).display())]);
    add("Variables", variables(&["GGML_"]).iter().map(|it| format!("`{it}`")).collect());
    table(["Setup", "Value"], rows);
}

/// The settings of gyre that reach a child process, and the variables that start with one of `prefixes`.
pub fn variables(prefixes: &[&str]) -> Vec<String> {
    let ours = Settings::variables();
    let mut set: Vec<_> = env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into_owned(), value))
        .filter(|(name, _)| ours.contains(name) || prefixes.iter().any(|prefix| name.starts_with(prefix)))
        .filter(|(name, _)| !["GGML_BACKEND_PATH", "GYRE_LOG", "GYRE_PROFILE"].contains(&&**name))
        .map(|(name, value)| format!("{name}={}", value.display()))
        .collect();
    set.sort();
    set
}

pub fn speeds(sides: [&Side; 2], [theirs, ours]: [&[Test]; 2]) {
    let all = if theirs.len() > ours.len() { theirs } else { ours };
    let row = |(index, test): (usize, &Test)| {
        let rates = [theirs, ours].map(|tests| tests.get(index).map(|test| test.rate));
        let [theirs, ours] = rates.map(|rate| rate.map_or("failed".into(), |rate| format!("{rate:.1}")));
        let ratio = rates[0].zip(rates[1]).map(|(theirs, ours)| format!("{:.2}", ours / theirs));
        [test.name(all), theirs, ours, ratio.unwrap_or_default()]
    };
    if !all.is_empty() {
        println!();
    }
    let [peer, gyre] = sides.map(Side::name);
    table(["Tokens per second", &peer, &gyre, "Ratio"], all.iter().enumerate().map(row));
}

pub fn logits(peer: &Side, differences: &[(&str, Difference)]) {
    let row = |&(phase, Difference { tokens, mean_kl, largest_kl, same_top }): &(&str, Difference)| {
        [phase.into(), format!("{mean_kl:.6}"), format!("{largest_kl:.6}"), format!("{same_top} of {tokens}")]
    };
    if !differences.is_empty() {
        println!();
    }
    let title = format!("Logits against {}", peer.name());
    table([&title, "Mean KL divergence", "Largest", "Same top token"], differences.iter().map(row));
}

/// `has_run` says whether gyre finished a test, without which a lack of refusals means nothing.
pub fn findings(findings: &Findings, has_run: bool) {
    if !findings.refusals.is_empty() {
        println!();
        println!("Nodes left to the host:");
        println!();
        findings.refusals.iter().for_each(|refusal| println!("- {refusal}"));
    } else if has_run {
        println!();
        println!("gyre left no node to the host.");
    }
    for failure in &findings.failures {
        println!();
        println!("FAILED: {}", failure.summary);
        if !failure.said.is_empty() {
            println!();
        }
        failure.said.iter().for_each(|line| println!("    {line}"));
    }
}
