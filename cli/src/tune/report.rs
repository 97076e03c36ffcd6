//! The progress on standard error, and the table of winners at the end.

use std::collections::BTreeMap;
use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::*;
use crate::output;

pub struct Report<'a> {
    measurements: &'a [Box<dyn Measurement>],
    /// Only a terminal shows it.
    bar: ProgressBar,
    winners: Vec<(String, Winner)>,
    /// How many have run, and how many of those failed.
    ended: usize,
    failed: usize,
    file: Option<PathBuf>,
}

impl<'a> Report<'a> {
    pub fn new(measurements: &'a [Box<dyn Measurement>]) -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:30} {pos} of {len}, {elapsed} {wide_msg}")?;
        let bar = ProgressBar::new(measurements.len() as u64)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(200));
        Ok(Self { measurements, bar, winners: Vec::new(), ended: 0, failed: 0, file: None })
    }

    pub fn start(&self, measurement: &dyn Measurement) {
        self.bar.set_message(measurement.name());
    }

    /// Takes the measurements in order. `file` is where the outcome was stored.
    pub fn add(&mut self, measurement: &dyn Measurement, outcome: Result<Outcome>, file: Option<PathBuf>) {
        let name = measurement.name();
        match outcome {
            Ok(Outcome { times, winner }) => {
                self.bar.suspend(|| output::complain(format_args!("{name}: {times}")));
                self.winners.extend(winner.map(|winner| (name, winner)));
                self.file = file;
            }
            Err(error) => {
                self.bar.suspend(|| output::complain(format_args!("{name} failed: {error:#}")));
                self.failed += 1;
            }
        }
        self.ended += 1;
        self.bar.inc(1);
    }

    /// Prints the report, and fails if a measurement did.
    pub fn finish(self) -> Result<()> {
        self.bar.finish_and_clear();
        if !self.winners.is_empty() {
            let row = |[name, winner, displaced, gain]: [&str; 4]| {
                println!("{name:<20}  {winner:<15}  {displaced:<15}  {gain:>7}");
            };
            println!();
            row(["Matmul", "Winner", "In place of", "Speedup"]);
            for (name, winner) in &self.winners {
                row([name, &winner.name, &winner.displaced, &format!("{:.2}x", winner.speedup)]);
            }
            println!();
        }
        let (measured, all) = (self.ended - self.failed, self.measurements.len());
        let unchanged = measured - self.winners.len();
        println!("Measured {measured} of {all} choices. The built-in one stands in {unchanged} of them.");
        if self.ended < all {
            let mut subjects = BTreeMap::<_, Vec<_>>::new();
            for measurement in &self.measurements[self.ended..] {
                subjects.entry(measurement.weights()).or_default().push(measurement.subject());
            }
            println!("There was no time for these; name their weights, or give more --seconds:");
            subjects.iter().for_each(|(weights, subjects)| println!("  {weights}: {}", subjects.join(", ")));
        }
        if let Some(file) = &self.file {
            println!("Programs that start from now on use the results, which are in {}", file.display());
        }
        ensure!(self.failed == 0, "{} of the measurements failed, and changed nothing", self.failed);
        Ok(())
    }
}
