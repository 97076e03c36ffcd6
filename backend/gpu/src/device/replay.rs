//! Which lists of steps a queue has run before, and their recordings.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Weak};

use gyre_graph::{Error, Step};

use crate::device::stream::Log;
use crate::runtime::graph::Recording;
use crate::runtime::stream::Launch;

/// Fewer steps start sooner one by one than as a graph.
pub(crate) const FEWEST_STEPS: usize = 4;
/// A recorded launch takes a few KiB on each side of the bus. This is some dozens of large models' graphs.
const MOST_STEPS: usize = 16 << 10;

/// Consecutive steps of a list.
pub(crate) enum Part {
    Graph(Recording),
    /// Steps that call the vendor's BLAS, which only a capture could put in a graph, and short runs between them.
    Launched(Range<usize>),
}

/// Cuts a list into its parts, from the log of each step. `record` makes a graph.
pub(crate) fn parts(
    logs: Vec<Log>,
    record: impl Fn(&[Launch]) -> Result<Recording, Error>,
) -> Result<Vec<Part>, Error> {
    let (mut parts, mut logs, mut end) = (Vec::new(), logs.into_iter().peekable(), 0);
    while logs.peek().is_some() {
        let (start, mut launches) = (end, Vec::new());
        while let Some(log) = logs.next_if(|log| !log.used_blas) {
            launches.extend(log.launches);
            end += 1;
        }
        if end - start >= FEWEST_STEPS && !launches.is_empty() {
            parts.push(Part::Graph(record(&launches)?));
            continue;
        }
        end += usize::from(logs.next().is_some());
        match parts.last_mut() {
            Some(Part::Launched(steps)) => steps.end = end,
            _ => parts.push(Part::Launched(start..end)),
        }
    }
    Ok(parts)
}

pub(crate) enum Stage {
    /// It has run, so its kernels are loaded and its BLAS is started.
    Seen,
    Recorded(Vec<Part>),
    /// Building a graph failed.
    Unrecordable,
}

/// The most recently used comes first. Lists that were only seen count against the bound too, so a cycle of lists
/// that is too long for it is never recorded, where it would be recorded again and again.
#[derive(Default)]
pub(crate) struct Replays(VecDeque<(Weak<[Step]>, Stage)>);

impl Replays {
    /// A weak reference keeps a list's address from being used again, but not its buffers from being freed.
    pub fn find(&mut self, steps: &Arc<[Step]>) -> Option<&mut Stage> {
        let position =
            self.0.iter().position(|(list, _)| std::ptr::addr_eq(list.as_ptr(), steps.as_ptr()))?;
        let entry = self.0.remove(position)?;
        self.0.push_front(entry);
        Some(&mut self.0[0].1)
    }

    /// Adds a new list, whatever its size, and forgets those that are gone or no longer fit.
    pub fn add(&mut self, steps: &Arc<[Step]>) {
        let mut total = steps.len();
        self.0.retain(|(list, _)| {
            let is_live = list.strong_count() > 0;
            total += if is_live { list.as_ptr().len() } else { 0 };
            is_live && total <= MOST_STEPS
        });
        self.0.push_front((Arc::downgrade(steps), Stage::Seen));
    }

    /// Drops the recordings, whose scratch has moved or whose kernels may go. Their next run makes them anew.
    pub fn outdate(&mut self) {
        for (_, stage) in &mut self.0 {
            if let Stage::Recorded(_) = stage {
                *stage = Stage::Seen;
            }
        }
    }
}
