//! A graph made ready to run many times.

mod compile;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use gyre_ops::TensorDesc;

use crate::{Error, Operand, Queue, Step, Value};

/// Copies between devices pass through host memory in chunks of this size.
const STAGING_BYTES: usize = 16 << 20;

/// Where and how one node runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The device's name.
    pub device: String,
    /// The kernels that run there.
    pub route: String,
}

struct Transfer {
    from: Operand,
    to: Operand,
    bytes: usize,
}

/// Steps that run on one queue, after the copies that the first of them needs. Every queue is idle between
/// segments.
struct Segment {
    transfers: Vec<Transfer>,
    device: usize,
    /// One for each node.
    unfused: Vec<Step>,
    steps: Arc<[Step]>,
}

/// A tensor that the caller may touch, with every copy of it.
struct Port {
    desc: TensorDesc,
    copies: Vec<Operand>,
}

/// A routed and planned graph with its memory. Inputs keep their data from run to run.
pub struct Program {
    queues: HashMap<usize, Box<dyn Queue>>,
    /// From the caller's memory to the other devices that use it, before the segments.
    copies_in: Vec<Transfer>,
    segments: Vec<Segment>,
    /// Back to the caller's memory, after the segments.
    copies_out: Vec<Transfer>,
    placements: Vec<Placement>,
    inputs: HashMap<Value, Port>,
    outputs: HashMap<Value, Port>,
    unwritten: HashSet<Value>,
    has_results: bool,
}

impl Program {
    /// Where each node runs, in the graph's order, with the kernels that it would have if it were not fused.
    pub fn placements(&self) -> &[Placement] {
        &self.placements
    }

    /// Sets an input. `data` is the tensor's whole span, gaps included.
    pub fn write<T: Pod>(&mut self, input: Value, data: &[T]) -> Result<(), Error> {
        let port =
            self.inputs.get(&input).ok_or_else(|| misuse("only an input of the graph can be written"))?;
        let (data, desc): (&[u8], _) = (bytemuck::cast_slice(data), port.desc);
        if data.len() != desc.span() {
            return Err(misuse(format!("{desc} takes {} bytes, not {}", desc.span(), data.len())));
        }
        port.copies.iter().try_for_each(|copy| copy.buffer.write(copy.offset, data))?;
        self.unwritten.remove(&input);
        Ok(())
    }

    /// Gets a result of the last run, which [`Graph::mark_output`](crate::Graph::mark_output) must have marked. It is the tensor's
    /// whole span, as the last node left it.
    pub fn read<T: Pod>(&self, output: Value) -> Result<Vec<T>, Error> {
        let (desc, item) = (self.result(output)?.desc, size_of::<T>());
        if desc.span().checked_rem(item) != Some(0) {
            return Err(misuse(format!("{desc} cannot be read in items of {item} bytes")));
        }
        let mut data = bytemuck::zeroed_vec(desc.span() / item);
        self.read_into(output, &mut data)?;
        Ok(data)
    }

    /// [`Self::read`] into the caller's `data`, which has the size of the tensor's span.
    pub fn read_into<T: Pod>(&self, output: Value, data: &mut [T]) -> Result<(), Error> {
        let Port { desc, copies } = self.result(output)?;
        if size_of_val(data) != desc.span() {
            return Err(misuse(format!("{desc} takes {} bytes, not {}", desc.span(), size_of_val(data))));
        }
        copies[0].buffer.read(copies[0].offset, bytemuck::cast_slice_mut(data))
    }

    fn result(&self, output: Value) -> Result<&Port, Error> {
        match self.outputs.get(&output) {
            None => Err(misuse("only a result marked as an output can be read")),
            Some(_) if !self.has_results => Err(misuse("there are no results before a run has succeeded")),
            Some(port) => Ok(port),
        }
    }

    /// Runs the graph to its end.
    pub fn run(&mut self) -> Result<(), Error> {
        self.execute(|queue, segment| {
            let started = queue.replay(&segment.steps);
            started.and(queue.synchronize())
        })
    }

    /// Runs the graph one node at a time, unfused, and returns what each took on its device, copies aside.
    pub fn time_nodes(&mut self) -> Result<Vec<Duration>, Error> {
        let mut times = Vec::new();
        self.execute(|queue, segment| {
            segment.unfused.chunks(1).try_for_each(|step| queue.time(step).map(|time| times.push(time)))
        })?;
        Ok(times)
    }

    fn execute(
        &mut self,
        mut finish: impl FnMut(&mut dyn Queue, &Segment) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if let Some(&input) = self.unwritten.iter().min_by_key(|value| value.index()) {
            return Err(misuse(format!(
                "value {}, the input {}, was never written",
                input.index(),
                self.inputs[&input].desc
            )));
        }
        self.has_results = false;
        self.copies_in.iter().try_for_each(Transfer::run)?;
        for segment in &self.segments {
            segment.transfers.iter().try_for_each(Transfer::run)?;
            let queue = self.queues.get_mut(&segment.device).expect("each device in use has a queue");
            finish(queue.as_mut(), segment)?;
        }
        self.copies_out.iter().try_for_each(Transfer::run)?;
        self.has_results = true;
        Ok(())
    }
}

impl Transfer {
    fn run(&self) -> Result<(), Error> {
        let mut staging = vec![0; self.bytes.min(STAGING_BYTES)];
        for done in (0..self.bytes).step_by(STAGING_BYTES) {
            let chunk = &mut staging[..(self.bytes - done).min(STAGING_BYTES)];
            self.from.buffer.read(self.from.offset + done, chunk)?;
            self.to.buffer.write(self.to.offset + done, chunk)?;
        }
        Ok(())
    }
}

fn misuse(message: impl Into<String>) -> Error {
    Error::Misuse(message.into())
}
