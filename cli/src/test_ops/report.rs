//! The results of `gyre test-ops`, as lines, as a table and as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gyre_conformance::Case;
use serde_json::{Value, json};

use crate::tiers::Tier;

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Verdict {
    Passed,
    Refused,
    Failed,
}

impl Verdict {
    pub const ALL: [Self; 3] = [Self::Passed, Self::Refused, Self::Failed];

    fn word(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Refused => "refused",
            Self::Failed => "FAILED",
        }
    }
}

pub struct Outcome {
    pub verdict: Verdict,
    /// The kernels, or the reason.
    pub detail: String,
    pub time: Option<Duration>,
}

impl Outcome {
    pub fn print(&self, case: &Case, tier: &str) {
        let time =
            self.time.map(|time| format!("{:>11.1} us  ", 1e6 * time.as_secs_f64())).unwrap_or_default();
        let tier = if tier.is_empty() { String::new() } else { format!(" on {tier}") };
        println!("  {:<7} {time}{}{tier}: {}", self.verdict.word(), case.name, self.detail);
    }
}

/// A tier of a device, with the outcome of each case.
pub struct Subject<'a> {
    pub tier: &'a Tier,
    pub outcomes: Vec<Outcome>,
}

impl Subject<'_> {
    pub fn count(&self, verdict: Verdict) -> usize {
        self.outcomes.iter().filter(|outcome| outcome.verdict == verdict).count()
    }

    fn counts(&self) -> [usize; 3] {
        Verdict::ALL.map(|verdict| self.count(verdict))
    }

    fn name(&self) -> String {
        format!("{} {}", self.tier.device.info().name, self.tier.name).trim_end().into()
    }

    pub fn print_summary(&self) {
        let [passed, refused, failed] = self.counts();
        println!("{}: {passed} passed, {refused} refused by the planner, {failed} failed", self.name());
    }

    /// Such as `all`, `none`, `3 of 5` or `2 FAILED`.
    fn support(&self, cases: &[Case], op: &str) -> String {
        let of_op = || cases.iter().zip(&self.outcomes).filter(|(case, _)| case.op() == op);
        let count = |verdict| of_op().filter(|(_, outcome)| outcome.verdict == verdict).count();
        match Verdict::ALL.map(count) {
            [_, 0, 0] => "all".into(),
            [0, _, 0] => "none".into(),
            [passed, refused, 0] => format!("{passed} of {}", passed + refused),
            [_, _, failed] => format!("{failed} FAILED"),
        }
    }
}

pub fn ops(cases: &[Case]) -> Vec<&str> {
    BTreeSet::from_iter(cases.iter().map(Case::op)).into_iter().collect()
}

/// A table in Markdown, ready for a report of a bug.
pub fn print_matrix(subjects: &[Subject<'_>], cases: &[Case]) {
    let head = ["op".to_owned(), "cases".to_owned()].into_iter().chain(subjects.iter().map(Subject::name));
    let mut rows = vec![Vec::from_iter(head)];
    for op in ops(cases) {
        let start = [op.to_owned(), cases.iter().filter(|case| case.op() == op).count().to_string()];
        rows.push(
            start.into_iter().chain(subjects.iter().map(|subject| subject.support(cases, op))).collect(),
        );
    }
    let widths: Vec<_> =
        (0..rows[0].len()).map(|at| rows.iter().fold(0, |most, row| row[at].len().max(most))).collect();
    rows.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    println!();
    for row in rows {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:<width$}")).collect();
        println!("| {} |", cells.join(" | "));
    }
}

pub fn json(subjects: &[Subject<'_>], cases: &[Case], seed: u64) -> Value {
    let result = |(case, outcome): (&Case, &Outcome)| {
        json!({
            "name": case.name,
            "op": case.op(),
            "verdict": outcome.verdict.word().to_lowercase(),
            "detail": outcome.detail,
            "seconds": outcome.time.map(|time| time.as_secs_f64()),
        })
    };
    let subject = |subject: &Subject<'_>| {
        let (Tier { name: tier, device }, [passed, refused, failed]) = (subject.tier, subject.counts());
        json!({
            "name": device.info().name,
            "description": device.info().description,
            "tier": Some(tier).filter(|tier| !tier.is_empty()),
            "details": BTreeMap::from_iter(device.details()),
            "passed": passed,
            "refused": refused,
            "failed": failed,
            "cases": Value::from_iter(cases.iter().zip(&subject.outcomes).map(result)),
        })
    };
    let devices = Value::from_iter(subjects.iter().map(subject));
    json!({ "version": env!("CARGO_PKG_VERSION"), "seed": seed, "devices": devices })
}
