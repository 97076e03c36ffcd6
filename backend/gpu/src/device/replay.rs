//! The cache of CUDA or HIP graphs for the lists of steps that a queue runs repeatedly.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Weak;

use super::*;
use crate::device::stream::LaunchLog;
use crate::runtime::graph::GraphExec;
use crate::runtime::stream::Launch;

/// Below this many steps, separate launches are faster than a graph launch.
pub(crate) const MIN_GRAPH_STEPS: usize = 4;
/// A graph node takes a few KiB on both host and card. This allows for some dozens of large models' graphs.
const MAX_STEPS: usize = 16 << 10;

/// Consecutive steps of a list.
pub(crate) enum Part {
    Graph(GraphExec),
    /// Steps that are launched directly: BLAS calls, which only stream capture could put in a graph, and short
    /// sequences between them.
    Launched(Range<usize>),
}

/// Splits a list into parts, given each step's launch log. `build_graph` makes a graph of launches.
pub(crate) fn parts(
    logs: Vec<LaunchLog>,
    build_graph: impl Fn(&[Launch]) -> Result<GraphExec, Error>,
) -> Result<Vec<Part>, Error> {
    let (mut parts, mut logs, mut end) = (Vec::new(), logs.into_iter().peekable(), 0);
    while logs.peek().is_some() {
        let (start, mut launches) = (end, Vec::new());
        while let Some(log) = logs.next_if(|log| !log.used_blas) {
            launches.extend(log.launches);
            end += 1;
        }
        if end - start >= MIN_GRAPH_STEPS && !launches.is_empty() {
            parts.push(Part::Graph(build_graph(&launches)?));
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
    Instantiated(Vec<Part>),
    /// Building a graph failed.
    Failed,
}

/// An LRU cache, most recent first. Lists with no graph yet count against the limit too, so that a cycle of lists that
/// exceeds it gets no graphs, instead of rebuilding them forever.
#[derive(Default)]
pub(crate) struct GraphCache(VecDeque<(Weak<[Step]>, Stage)>);

impl GraphCache {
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
            is_live && total <= MAX_STEPS
        });
        self.0.push_front((Arc::downgrade(steps), Stage::Seen));
    }

    /// Drops the graphs, because their scratch has moved or their kernels may be unloaded. Each is rebuilt at its next
    /// run.
    pub fn invalidate(&mut self) {
        for (_, stage) in &mut self.0 {
            if let Stage::Instantiated(_) = stage {
                *stage = Stage::Seen;
            }
        }
    }
}
