//! Saying what stable-diffusion.cpp makes of a checkpoint: once where its generations agree, and else for each.

use std::collections::BTreeMap;

use gyre_checkpoint::stable_diffusion::{self, Generation, Outcome};
use gyre_checkpoint::{Checkpoint, Layer};

/// What there is to say of one generation.
struct Verdict {
    generation: Generation,
    summary: &'static str,
    /// A line for each reason.
    findings: Vec<String>,
    /// Whether converting fixes every fault, if there is one.
    is_fixable: Option<bool>,
}

impl Verdict {
    fn new(checkpoint: &Checkpoint, layers: &[Layer<'_>], generation: Generation) -> Self {
        let findings = stable_diffusion::review(checkpoint, layers, generation);
        let summary = match findings.iter().map(|finding| finding.outcome).max() {
            None | Some(Outcome::Slow) => "will read it rightly, if it knows the architecture.",
            Some(Outcome::Varies) => "may refuse it: that depends on its commit.",
            Some(Outcome::Wrong) => "will NOT read it rightly: it loads, and gives wrong images.",
            Some(Outcome::Fails) => "will NOT read it rightly: it refuses the file, or aborts.",
        };
        let faults = findings.iter().filter(|finding| finding.outcome > Outcome::Slow);
        let is_fixable = faults.map(|fault| fault.is_fixable).min();
        let mut by_reason = BTreeMap::new();
        for finding in &findings {
            by_reason
                .entry(&finding.reason)
                .and_modify(|(_, more)| *more += 1)
                .or_insert((finding.tensor, 0));
        }
        let line = |(reason, (tensor, more))| match more {
            0 => format!("{tensor}: {reason}"),
            _ => format!("{tensor} and {more} more: {reason}"),
        };
        Self { generation, summary, findings: by_reason.into_iter().map(line).collect(), is_fixable }
    }
}

pub fn print(checkpoint: &Checkpoint, layers: &[Layer<'_>]) {
    let verdicts = Generation::BOTH.map(|generation| Verdict::new(checkpoint, layers, generation));
    let [older, newer] = &verdicts;
    if older.summary == newer.summary {
        println!("stable-diffusion.cpp {}", older.summary);
    } else {
        for Verdict { generation, summary, .. } in &verdicts {
            println!("The {generation} stable-diffusion.cpp {summary}");
        }
    }
    let is_shared = |finding: &&String| verdicts.iter().all(|verdict| verdict.findings.contains(finding));
    older.findings.iter().filter(is_shared).for_each(|finding| println!("  {finding}"));
    for Verdict { generation, findings, .. } in &verdicts {
        for finding in findings.iter().filter(|finding| !is_shared(finding)) {
            println!("  in the {generation} host, {finding}");
        }
    }
    if verdicts.iter().filter_map(|verdict| verdict.is_fixable).min() == Some(true) {
        if layers.is_empty() {
            println!("`gyre convert` fixes that, as it quantizes the layers.");
        } else if !layers.iter().all(Layer::converts_exactly) {
            println!("`gyre convert` fixes that, and rounds the floating-point layers again.");
        } else if newer.findings.is_empty() && layers.iter().any(Layer::is_packed) {
            println!("`gyre convert` fixes that by widening the layers to INT8, which makes them larger.");
        } else {
            println!("`gyre convert` fixes that without loss.");
        }
    }
    if older.summary != newer.summary || older.findings != newer.findings {
        println!("The newer host has operator extensions; `gyre doctor sd-cli` says which yours is.");
    }
}
