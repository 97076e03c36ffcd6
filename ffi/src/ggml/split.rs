//! Turns the part of a graph that the host gives one device into steps.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};

use gyre_graph::{Device, Error, Graph, Operand, Step, Value};

use super::memory::Memory;
use super::tensor::Tensor;
use super::translate::translate;

/// Newer hosts mark the nodes to compute and leave others in the graph. Older ones mark none.
static HOST_MARKS_NODES: AtomicBool = AtomicBool::new(false);

/// Learns from any node whether this host marks them. A split alone may hold no marked node.
pub fn observe(node: Tensor) {
    if node.is_marked_for_computing() {
        HOST_MARKS_NODES.store(true, Ordering::Relaxed);
    }
}

/// Leaves out the nodes that the host does not want computed.
pub fn drop_unmarked(nodes: &mut Vec<Tensor>) {
    nodes.iter().copied().for_each(observe);
    if HOST_MARKS_NODES.load(Ordering::Relaxed) {
        nodes.retain(|node| node.is_marked_for_computing());
    }
}

/// The steps that compute `nodes`.
///
/// # Safety
/// The nodes' memory stays valid, and nothing else touches it, whenever the steps run.
pub unsafe fn steps(nodes: &[Tensor], device: &dyn Device, memory: &Memory) -> Result<Vec<Step>, Error> {
    let mut split = Split::default();
    for &node in nodes {
        split.add(node).map_err(|error| {
            Error::Misuse(format!("{} `{}` cannot run: {error}", node.variant(), node.name()))
        })?;
    }
    // SAFETY: the caller's promise.
    let locate = |tensor| unsafe { memory.locate(tensor) };
    let places = split.tensors.iter().map(|&(tensor, offset)| {
        locate(tensor).map(|start| Operand { offset: start.offset.saturating_add(offset), ..start })
    });
    let places = places.collect::<Result<Vec<Operand>, _>>()?;
    gyre_graph::lower(&split.graph, device, |value| places[value.index()].clone())
}

/// A view enters the graph as an input even when it looks into another node's result, and the rest of the
/// host's graph may read any result. So the nodes must all run, and in order.
#[derive(Default)]
struct Split<'a> {
    graph: Graph,
    values: HashMap<Tensor<'a>, Value>,
    /// The tensor that each value lies in, with its offset there, by the value's index.
    tensors: Vec<(Tensor<'a>, usize)>,
}

impl<'a> Split<'a> {
    fn add(&mut self, node: Tensor<'a>) -> Result<(), Error> {
        let Some(work) = translate(node)? else { return Ok(()) };
        let inputs = work.inputs.iter().map(|&input| self.value(input)).collect::<Result<Vec<_>, _>>()?;
        let result = self.graph.apply_into(work.op, &inputs, work.result()?)?;
        self.graph.mark_output(result)?;
        match work.part {
            Some(part) => self.tensors.push((node, part.offset)),
            None => self.record(node, result),
        }
        Ok(())
    }

    fn value(&mut self, tensor: Tensor<'a>) -> Result<Value, Error> {
        if let Some(&known) = self.values.get(&tensor) {
            return Ok(known);
        }
        let input = self.graph.input(tensor.desc()?);
        self.record(tensor, input);
        Ok(input)
    }

    fn record(&mut self, tensor: Tensor<'a>, value: Value) {
        self.values.insert(tensor, value);
        self.tensors.push((tensor, 0));
    }
}
