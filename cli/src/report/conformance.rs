//! The report's conformance cases. Several workers share them, since compiling takes most of the time.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::Instant;
use std::{io, thread};

use gyre::Device;
use gyre_conformance::Case;
use gyre_gpu::device::check;
use serde::{Deserialize, Serialize};

use super::*;
use crate::devices;
use crate::test_ops::Verdict;

const MAX_WORKERS: usize = 8;
/// Of the card's memory: a context, a BLAS and a small case.
const WORKER_BYTES: u64 = 1 << 30;
/// Neighbouring cases share kernels, so a worker takes this many at a time.
const BATCH: usize = 8;

/// What a worker says of a case.
#[derive(Serialize, Deserialize)]
struct Answer {
    verdict: Verdict,
    detail: String,
    /// The first-use verdicts that it has not yet given: each kernel, and what is wrong with it, if anything.
    checks: Vec<(String, Option<String>)>,
    /// Whether the driver now fails every call, so that the next case needs another worker.
    is_lost: bool,
    /// What the worker printed meanwhile, such as warnings.
    #[serde(skip)]
    messages: Vec<String>,
}

/// Answers each line of standard input, which is the index of a case, with a line of JSON.
pub fn work(cases: &[Case], settings: &Settings) -> Result<()> {
    let (gpu, mut given) = (devices::first_gpu(&test_ops::without_fallback(settings))?, HashSet::new());
    for line in io::stdin().lines() {
        let case = cases.get(line?.parse::<usize>()?).context("there is no such case")?;
        let (verdict, detail) = test_ops::judge(case, &*gpu);
        let new = gpu.verdicts().into_iter().filter(|(kernel, _)| given.insert(kernel.clone()));
        let checks = new.map(|(kernel, it)| (kernel, (it != check::Verdict::Passed).then(|| it.to_string())));
        let is_lost = gpu.memory().is_err();
        let answer = Answer { verdict, detail, checks: checks.collect(), is_lost, messages: Vec::new() };
        output::verbatim(&serde_json::to_string(&answer)?);
    }
    Ok(())
}

/// Has `worker` run a case, and leaves none if that one can run no more.
fn ask(worker: &mut Option<Child>, filter: &[String], index: usize) -> Result<Answer> {
    let arguments =
        ["report", "--worker", "conformance", "--"].into_iter().chain(filter.iter().map(|it| &**it));
    let mut child = worker.take().map_or_else(|| Child::start(arguments, true), Ok)?;
    child.tell(index);
    let mut messages = Vec::new();
    let answer = child.find_map(|line| {
        serde_json::from_str::<Answer>(&line).inspect_err(|_| messages.push(line.clone())).ok()
    });
    let answer = match answer {
        Some(answer) if answer.is_lost => {
            _ = child.end();
            answer
        }
        Some(answer) => {
            *worker = Some(child);
            answer
        }
        None => {
            let detail = format!("the process {}", child.end().err().unwrap_or_else(|| "ended".into()));
            Answer {
                verdict: Verdict::Failed,
                detail,
                checks: Vec::new(),
                is_lost: true,
                messages: Vec::new(),
            }
        }
    };
    Ok(Answer { messages, ..answer })
}

/// Writes the cases that fail as they do, and then the counts and the first-use verdicts. Returns whether all is well.
pub fn run(
    cases: &[Case],
    filter: &[String],
    gpu: &Subject,
    limit: Duration,
    text: &mut Text,
) -> Result<bool> {
    text.heading(&format!("Conformance of {}", gpu.name))?;
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let workers = ((gpu.free_bytes / WORKER_BYTES) as usize).clamp(1, cores.min(MAX_WORKERS));
    let (next, start) = (AtomicUsize::new(0), Instant::now());
    let feed = |answers: Sender<_>| {
        let batches = std::iter::repeat_with(|| next.fetch_add(BATCH, Ordering::Relaxed));
        let indices = batches.flat_map(|first| first..first + BATCH);
        let mut worker = None;
        _ = indices
            .take_while(|&index| index < cases.len() && start.elapsed() < limit)
            .try_for_each(|index| answers.send((index, ask(&mut worker, filter, index))).map_err(drop));
        _ = worker.map(Child::end);
    };
    let (mut verdicts, mut checks, mut said) = (Vec::new(), BTreeMap::new(), HashSet::new());
    thread::scope(|scope| {
        let (sender, answers) = mpsc::channel();
        for sender in std::iter::repeat_n(sender, workers) {
            scope.spawn(|| feed(sender));
        }
        answers.into_iter().try_for_each(|(index, answer)| {
            let (name, answer) = (&cases[index].name, answer?);
            verdicts.push(answer.verdict);
            checks.extend(answer.checks);
            progress::show(format!("case {} of {}: {name}", verdicts.len(), cases.len()));
            let failure =
                (answer.verdict == Verdict::Failed).then(|| format!("FAILED {name}: {}", answer.detail));
            let messages =
                answer.messages.into_iter().filter(|it| said.insert(it.clone()) || failure.is_some());
            let lines: Vec<_> = failure.iter().cloned().chain(messages).collect();
            if !lines.is_empty() {
                text.line("")?;
                text.quoted(&lines.join("\n"))?;
            }
            anyhow::Ok(())
        })
    })?;

    let [passed, refused, failed] =
        Verdict::ALL.map(|verdict| verdicts.iter().filter(|&&it| it == verdict).count());
    text.paragraph(&format!(
        "Small cases: {passed} passed, {refused} refused by the planner, {failed} failed."
    ))?;
    if verdicts.len() < cases.len() {
        let left = cases.len() - verdicts.len();
        text.line(&format!(
            "There was no time for {left} more. Kernels are cached, so another run gets further."
        ))?;
    }
    let faults: Vec<_> =
        checks.iter().filter_map(|(kernel, fault)| Some((kernel, fault.as_ref()?))).collect();
    if !checks.is_empty() {
        text.heading("First-use checks")?;
        let (passed, all) = (checks.len() - faults.len(), checks.len());
        text.paragraph(&format!(
            "{passed} of {all} kernels passed. The cases above ran them whatever their verdicts."
        ))?;
    }
    for (kernel, fault) in &faults {
        text.line("")?;
        text.quoted(&format!("{kernel} {fault}"))?;
    }
    Ok(failed == 0 && faults.is_empty())
}
