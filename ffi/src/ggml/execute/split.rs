//! Translates, plans and fuses a split.

use super::*;
use crate::ggml::host::liveness;
use crate::ggml::translate::translate;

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

/// The steps that compute `nodes`, fused as far as the rest of the host's graph allows.
///
/// # Safety
/// The nodes' memory stays valid, and nothing else touches it, whenever the steps run.
pub unsafe fn steps(
    nodes: &[Tensor],
    uses: UseCounts,
    device: &dyn Device,
    memory: &Memory,
    workspace: &mut Workspace,
) -> Result<Vec<Step>, Error> {
    let live = liveness::live_tensors(nodes, uses);
    let needed = live.as_ref().map(|live| liveness::without_idle_gathers(nodes, live));
    let split = Split::of(needed.as_deref().unwrap_or(nodes))?;
    // SAFETY: the caller's promise.
    let mut places = split.places(|tensor| unsafe { memory.locate(tensor) })?;
    if memory.is_host() {
        // SAFETY: the caller's promise.
        unsafe { split.share_buffers(&mut places) };
    }
    let steps = gyre_graph::lower(&split.graph, device, |value| places[value.index()].clone())?;
    let steps = memory.adapt(steps)?;
    let steps = match live {
        Some(live) => {
            let kept: Vec<_> = live.into_iter().map(Tensor::addresses).collect();
            gyre_graph::fuse(steps, &kept, device, workspace)
        }
        None => steps,
    };
    memory.adapt_attention(steps, device)
}

/// A step for each of `nodes` that computes something, on tensors that are where `locate` says.
pub fn unfused_steps<'a>(
    nodes: &[Tensor<'a>],
    device: &dyn Device,
    locate: impl Fn(Tensor<'a>) -> Result<Operand, Error>,
) -> Result<Vec<Step>, Error> {
    let split = Split::of(nodes)?;
    let places = split.places(locate)?;
    gyre_graph::lower(&split.graph, device, |value| places[value.index()].clone())
}

/// A view enters the graph as an input even when it looks into another node's result. Fusion goes by addresses,
/// and sees through that.
#[derive(Default)]
struct Split<'a> {
    graph: Graph,
    values: HashMap<Tensor<'a>, Value>,
    /// The tensor that each value lies in, with its offset there, by the value's index.
    tensors: Vec<(Tensor<'a>, usize)>,
}

impl<'a> Split<'a> {
    fn of(nodes: &[Tensor<'a>]) -> Result<Self, Error> {
        let mut split = Self::default();
        for &node in nodes {
            split.add(node).map_err(|error| {
                Error::Misuse(format!("{} `{}` cannot run: {error}", node.variant(), node.name()))
            })?;
        }
        Ok(split)
    }

    /// Where each value is, by its index.
    fn places(&self, locate: impl Fn(Tensor<'a>) -> Result<Operand, Error>) -> Result<Vec<Operand>, Error> {
        self.tensors.iter().map(|&(tensor, offset)| Ok(locate(tensor)?.after(offset))).collect()
    }

    fn add(&mut self, node: Tensor<'a>) -> Result<(), Error> {
        let Some(operation) = translate(node)? else { return Ok(()) };
        let inputs =
            operation.inputs.iter().map(|&input| self.value(input)).collect::<Result<Vec<_>, _>>()?;
        let result = self.graph.apply_into(operation.op, &inputs, operation.result()?)?;
        self.graph.mark_output(result)?;
        if operation.parts.is_empty() {
            self.record(node, result);
        }
        self.tensors.extend(operation.parts.iter().map(|part| (node, part.offset)));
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

    /// In host memory, each tensor is borrowed by itself. This gives the results in one of the host's buffers one
    /// borrow between them, so that fusion can put a value across several of them.
    ///
    /// # Safety
    /// As for [`steps`].
    unsafe fn share_buffers(&self, places: &mut [Operand]) {
        let mut by_buffer: HashMap<_, Vec<usize>> = HashMap::new();
        for result in self.graph.nodes().iter().flat_map(|node| &node.outputs).map(|output| output.index()) {
            if let Some(buffer) = self.tensors[result].0.buffer() {
                by_buffer.entry(buffer).or_default().push(result);
            }
        }
        for results in by_buffer.into_values() {
            let tensors = results.iter().map(|&result| self.tensors[result].0);
            let start = tensors.clone().map(Tensor::data).min().expect("the buffer has a result");
            let end = tensors.map(|tensor| tensor.addresses().end).max().unwrap_or(0);
            // SAFETY: a buffer is one allocation, and steps touch only the tensors that they were given in it.
            let buffer = unsafe { gyre_cpu::borrow_memory(start, end - start.addr()) };
            for result in results {
                places[result] =
                    Operand { offset: places[result].address() - start.addr(), buffer: buffer.clone() };
            }
        }
    }

    fn record(&mut self, tensor: Tensor<'a>, value: Value) {
        self.values.insert(tensor, value);
        self.tensors.push((tensor, 0));
    }
}
