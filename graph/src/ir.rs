//! The graph IR.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use gyre_ops::{Op, Signature, TensorDesc};

use crate::{Buffer, Device, Error, Operand, Plan, Step, check_range};

/// A tensor of one [`Graph`]: an input, the result of a node, or a view of either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    graph: u32,
    index: usize,
}

impl Value {
    /// A graph numbers its values from zero, in the order that they were added.
    pub fn index(self) -> usize {
        self.index
    }
}

/// One use of an op.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Node {
    /// The op and the types, shapes and strides of its operands.
    pub signature: Signature,
    /// What it reads.
    pub inputs: Vec<Value>,
    /// The first of [`Self::outputs`], which for most ops is the only one.
    pub output: Value,
    /// What it makes.
    pub outputs: Vec<Value>,
}

impl Node {
    /// Binds `plan` to the memory that `place` gives for each operand.
    pub(crate) fn step(&self, plan: Arc<dyn Plan>, place: impl Fn(Value) -> Operand) -> Result<Step, Error> {
        let [inputs, outputs] =
            [&self.inputs, &self.outputs].map(|values| values.iter().copied().map(&place).collect());
        Step::with_outputs(plan, inputs, outputs)
    }
}

/// Where a value's first byte is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Location {
    /// The value whose memory it is.
    pub owner: Value,
    pub offset: usize,
}

/// The caller's memory that holds an input.
#[derive(Clone)]
pub(crate) struct External {
    device: Arc<dyn Device>,
    pub operand: Operand,
}

impl External {
    pub fn is_on(&self, device: &Arc<dyn Device>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }
}

impl fmt::Debug for External {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x} on {}", self.operand.address(), self.device.info().name)
    }
}

#[derive(Debug)]
struct Tensor {
    desc: TensorDesc,
    producer: Option<usize>,
    /// `None` for a tensor with memory of its own.
    within: Option<Location>,
    is_output: bool,
    external: Option<External>,
}

/// Nodes in the order that they run. Each is checked as it is added, so a graph is always valid.
///
/// Views and updates share memory. A node sees that memory as the nodes before it left it, through whichever
/// value it reads, and an input that is updated keeps the update for the next run.
#[derive(Debug)]
pub struct Graph {
    id: u32,
    tensors: Vec<Tensor>,
    nodes: Vec<Node>,
}

impl Default for Graph {
    fn default() -> Self {
        Self::new()
    }
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), tensors: Vec::new(), nodes: Vec::new() }
    }

    /// Adds a tensor whose data comes from outside, such as weights or activations.
    pub fn input(&mut self, desc: TensorDesc) -> Value {
        self.add_tensor(desc, None, None)
    }

    /// Adds an input that lives in the caller's `buffer` of `device`, from byte `offset` on. Any number of
    /// programs may share it, and [`Self::apply_over`] puts a result there.
    ///
    /// Nodes on `device` use it in place. For nodes elsewhere, each run copies it there first, and copies back
    /// what they wrote. Memory that a node writes must not lie in two inputs.
    pub fn input_in(
        &mut self,
        desc: TensorDesc,
        device: &Arc<dyn Device>,
        buffer: &Arc<dyn Buffer>,
        offset: usize,
    ) -> Result<Value, Error> {
        check_range(offset, desc.span(), buffer.size())?;
        let operand = Operand { buffer: Arc::clone(buffer), offset };
        let desc = TensorDesc::strided(desc.dtype(), desc.shape(), desc.strides(), operand.address())?;
        let input = self.input(desc);
        self.tensors[input.index].external = Some(External { device: Arc::clone(device), operand });
        Ok(input)
    }

    /// Adds a tensor that is the memory of `source` from byte `offset` on, read as `desc` says.
    pub fn view(&mut self, source: Value, desc: TensorDesc, offset: usize) -> Result<Value, Error> {
        check_range(offset, desc.span(), self.desc(source)?.span())?;
        let location = self.location(source);
        let offset = location.offset + offset;
        let misalignment = offset | self.desc(location.owner)?.alignment();
        let desc = TensorDesc::strided(desc.dtype(), desc.shape(), desc.strides(), misalignment)?;
        Ok(self.add_tensor(desc, None, Some(Location { offset, ..location })))
    }

    /// Adds a node, and infers its result. That of an op which updates an input is that input's memory.
    ///
    /// Of several results, it returns the first. [`Node::outputs`] has them all.
    pub fn apply(&mut self, op: Op, inputs: &[Value]) -> Result<Value, Error> {
        let descs = self.descs(inputs)?;
        let unpacked = inputs.iter().find_map(|input| {
            let producer = &self.nodes[self.producer(*input)?].signature;
            matches!(producer.op(), Op::QuantizeConvRot { .. }).then(|| producer.inputs()[0].shape())
        });
        self.apply_into(op, inputs, op.output(&descs, unpacked)?)
    }

    /// Adds a node whose result is stated. A matmul needs that when its activations were packed elsewhere,
    /// because their shape hides the number of rows.
    pub fn apply_into(&mut self, op: Op, inputs: &[Value], result: TensorDesc) -> Result<Value, Error> {
        self.add_node(op, inputs, result, None)
    }

    /// Adds a node that writes its result over `target`, which may be a view, or one of `inputs` if the op
    /// [may overwrite](Op::may_overwrite) it. Any other overlap with an input fails when the graph is compiled.
    pub fn apply_over(&mut self, op: Op, inputs: &[Value], target: Value) -> Result<Value, Error> {
        self.add_node(op, inputs, self.desc(target)?, Some(target))
    }

    /// Keeps `value` readable after a run. The memory of other results is reused.
    pub fn mark_output(&mut self, value: Value) -> Result<(), Error> {
        self.desc(value)?;
        self.tensors[value.index].is_output = true;
        Ok(())
    }

    /// The type, shape and strides of `value`.
    pub fn desc(&self, value: Value) -> Result<TensorDesc, Error> {
        let tensor = self.tensors.get(value.index).filter(|_| value.graph == self.id);
        tensor
            .map(|tensor| tensor.desc)
            .ok_or_else(|| Error::Misuse("the value belongs to another graph".into()))
    }

    /// The nodes, in order.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = Value> {
        (0..self.tensors.len()).map(|index| Value { graph: self.id, index })
    }

    /// The position of the node that makes `value`; none for an input or a view.
    pub(crate) fn producer(&self, value: Value) -> Option<usize> {
        self.tensors[value.index].producer
    }

    pub(crate) fn location(&self, value: Value) -> Location {
        self.tensors[value.index].within.unwrap_or(Location { owner: value, offset: 0 })
    }

    pub(crate) fn is_input(&self, value: Value) -> bool {
        matches!(self.tensors[value.index], Tensor { producer: None, within: None, .. })
    }

    /// The caller's memory, for a value of [`Self::input_in`].
    pub(crate) fn external(&self, value: Value) -> Option<&External> {
        self.tensors[value.index].external.as_ref()
    }

    pub(crate) fn is_output(&self, value: Value) -> bool {
        self.tensors[value.index].is_output
    }

    fn descs(&self, values: &[Value]) -> Result<Vec<TensorDesc>, Error> {
        values.iter().map(|&value| self.desc(value)).collect()
    }

    fn add_node(
        &mut self,
        op: Op,
        inputs: &[Value],
        result: TensorDesc,
        target: Option<Value>,
    ) -> Result<Value, Error> {
        let signature = Signature::new(op, self.descs(inputs)?, result)?;
        let mut outputs = Vec::new();
        for (number, &desc) in signature.outputs().iter().enumerate() {
            let memory =
                target.filter(|_| number == 0).or(signature.updated_input(number).map(|index| inputs[index]));
            outputs.push(self.add_tensor(
                desc,
                Some(self.nodes.len()),
                memory.map(|value| self.location(value)),
            ));
        }
        let output = outputs[0];
        self.nodes.push(Node { signature, inputs: inputs.to_vec(), output, outputs });
        Ok(output)
    }

    fn add_tensor(&mut self, desc: TensorDesc, producer: Option<usize>, within: Option<Location>) -> Value {
        self.tensors.push(Tensor { desc, producer, within, is_output: false, external: None });
        Value { graph: self.id, index: self.tensors.len() - 1 }
    }
}
