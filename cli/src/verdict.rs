//! Saying what stable-diffusion.cpp makes of a checkpoint: once where its generations agree, and else for each.

use std::collections::BTreeMap;

use gyre_checkpoint::stable_diffusion::{self, Generation, Outcome};
use gyre_checkpoint::{Checkpoint, Layer};

/// What there is to say of one generation.
struct Verdict {
    generation: Generation,
    summary: &'static str,
    /// A line for each reason.
    remarks: Vec<String>,
    /// Whether converting mends every fault, if there is one.
    is_curable: Option<bool>,
}

impl Verdict {
    fn new(checkpoint: &Checkpoint, layers: &[Layer<'_>], generation: Generation) -> Self {
        let remarks = stable_diffusion::review(checkpoint, layers, generation);
        let summary = match remarks.iter().map(|remark| remark.outcome).max() {
            None | Some(Outcome::Slow) => "will read it rightly, if it knows the architecture.",
            Some(Outcome::Crawls) => {
                "will read it rightly, if it knows the architecture, but VERY SLOWLY on gyre."
            }
            Some(Outcome::Varies) => "may refuse it: that depends on its commit.",
            Some(Outcome::Wrong) => "will NOT read it rightly: it loads, and gives wrong pictures.",
            Some(Outcome::Fails) => "will NOT read it rightly: it refuses the file, or aborts.",
        };
        let faults = remarks.iter().filter(|remark| remark.outcome > Outcome::Slow);
        let is_curable = faults.map(|fault| fault.is_curable).min();
        let mut by_reason = BTreeMap::new();
        for remark in &remarks {
            by_reason.entry(&remark.reason).and_modify(|(_, more)| *more += 1).or_insert((remark.tensor, 0));
        }
        let line = |(reason, (tensor, more))| match more {
            0 => format!("{tensor}: {reason}"),
            _ => format!("{tensor} and {more} more: {reason}"),
        };
        Self { generation, summary, remarks: by_reason.into_iter().map(line).collect(), is_curable }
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
    let is_shared = |remark: &&String| verdicts.iter().all(|verdict| verdict.remarks.contains(remark));
    older.remarks.iter().filter(is_shared).for_each(|remark| println!("  {remark}"));
    for Verdict { generation, remarks, .. } in &verdicts {
        for remark in remarks.iter().filter(|remark| !is_shared(remark)) {
            println!("  in the {generation} host, {remark}");
        }
    }
    if verdicts.iter().filter_map(|verdict| verdict.is_curable).min() == Some(true) {
        if layers.iter().all(Layer::converts_exactly) {
            println!("`gyre convert` mends that without loss.");
        } else {
            println!("`gyre convert` mends that, and rounds the floating-point layers again.");
        }
    }
    if older.summary != newer.summary || older.remarks != newer.remarks {
        println!("The newer host has operator extensions; `gyre doctor sd-cli` says which yours is.");
    }
}
