//! Running the host's tools, with progress on standard error.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::Result;
use gyre::visible;
use indicatif::{ProgressBar, ProgressStyle};

use crate::host::Host;
use crate::output;

/// How many of a tool's last lines are searched for the cause of a failure. A backtrace or the usage may follow it.
const KEPT_LINES: usize = 300;
const QUOTED_LINES: usize = 4;

/// A step that did not give its result.
pub struct Failure {
    pub summary: String,
    /// The host's own words.
    pub said: Vec<String>,
}

/// What the steps have shown beside their results.
#[derive(Default)]
pub struct Findings {
    /// Each of the plugin's remarks on a node that it does not run.
    pub refusals: Vec<String>,
    pub failures: Vec<Failure>,
}

/// A run of a tool that has ended.
pub struct Step {
    name: String,
    status: ExitStatus,
    said: Vec<String>,
}

impl Findings {
    /// Runs `command`, a use of `tool`, and hands `read` each line that it prints on either stream. `read` may
    /// return a result to show.
    pub fn run(
        &mut self,
        name: String,
        tool: &Host,
        mut command: Command,
        mut read: impl FnMut(&str) -> Option<String>,
    ) -> Result<Step> {
        output::complain(format_args!("{name}"));
        let (reader, writer) = io::pipe()?;
        command.stdout(writer.try_clone()?).stderr(writer);
        let mut child = command.spawn().map_err(|error| tool.cannot_start(error))?;
        // It holds the pipe's other end, which would keep the loop below from ending.
        drop(command);

        // Only a terminal shows this.
        let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}")?;
        let spinner = ProgressBar::new_spinner().with_style(style);
        spinner.enable_steady_tick(Duration::from_millis(200));
        let mut last_lines = VecDeque::new();
        for line in BufReader::new(reader).split(b'\n').map_while(io::Result::ok) {
            let line = String::from_utf8_lossy(&line);
            if let Some(result) = read(&line) {
                spinner.suspend(|| output::complain(format_args!("  {result}")));
            } else if let Some(progress) = line.strip_prefix("llama-bench: benchmark ") {
                spinner.set_message(visible(&format!("test {progress}")));
            } else if let Some(refusal) = refusal(&line) {
                if self.refusals.iter().all(|known| known != refusal) {
                    self.refusals.push(refusal.into());
                }
            } else {
                last_lines.push_back(line.into_owned());
                last_lines.drain(..last_lines.len().saturating_sub(KEPT_LINES));
            }
        }
        spinner.finish_and_clear();
        Ok(Step { name, status: child.wait()?, said: explanation(last_lines.iter().map(String::as_str)) })
    }

    /// The `result` of a step that succeeded. Otherwise, or if there is none, this records a failure.
    pub fn conclude<T>(&mut self, step: Step, result: impl FnOnce() -> Result<T>) -> Option<T> {
        let Step { name, status, said } = step;
        let error = match status.success().then(result) {
            Some(Ok(result)) => return Some(result),
            Some(Err(error)) => error.to_string(),
            None => format!("the host ended with {status}"),
        };
        output::complain(format_args!("  failed: {error}"));
        self.failures.push(Failure { summary: format!("{name}: {error}"), said });
        None
    }
}

/// The plugin's remark in a line of its log, if that is about a node that it does not run.
fn refusal(line: &str) -> Option<&str> {
    let remark = line.split_once("gyre: ")?.1.trim_end_matches("; GYRE_LOG=info names any others");
    [" to the host: ", " uses host fallback for "].iter().any(|sign| remark.contains(sign)).then_some(remark)
}

/// The few of a tool's lines that most likely say why it failed.
pub fn explanation<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<String> {
    let is_error = |line: &&str| {
        let line = line.to_lowercase();
        ["error", "failed", "assert", "invalid", "what()", "[warn] gyre"]
            .iter()
            .any(|sign| line.contains(sign))
    };
    let lines: Vec<_> = lines.map(str::trim).filter(|line| !line.is_empty()).collect();
    let mut errors: Vec<_> = lines.iter().copied().filter(is_error).collect();
    errors.dedup();
    let chosen = if errors.is_empty() { lines } else { errors };
    chosen[chosen.len().saturating_sub(QUOTED_LINES)..]
        .iter()
        .map(|line| line.chars().take(400).collect())
        .collect()
}
