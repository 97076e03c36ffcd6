//! The dataflow graph that the passes work on: nodes that read and write values.

use super::*;
use crate::Plan;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueId(pub(super) usize);

/// Bytes that one node writes whole, or memory whose writes the flow does not track: weights, inputs and caches.
pub struct Value {
    pub desc: TensorDesc,
    pub producer: Option<NodeId>,
    /// Once for each input that reads it.
    pub readers: Vec<NodeId>,
    /// Where the unfused steps had it. None for one that a pass made.
    pub origin: Option<Operand>,
    /// Whether it must stay at its origin. If not, it may be moved or never stored.
    pub is_pinned: bool,
    /// How many of its first bytes may be read from outside the flow.
    pub exposed_bytes: usize,
}

/// A tensor within a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub value: ValueId,
    /// In bytes.
    pub offset: usize,
    pub desc: TensorDesc,
}

impl Access {
    /// The same values under another shape, if they are contiguous and as many.
    pub fn reshaped(self, shape: &[usize]) -> Option<Self> {
        let dense = TensorDesc::contiguous(self.desc.dtype(), shape).ok()?;
        let desc =
            TensorDesc::strided(dense.dtype(), dense.shape(), dense.strides(), self.desc.alignment()).ok()?;
        (self.desc.is_contiguous() && desc.values() == self.desc.values()).then_some(Self { desc, ..self })
    }

    /// The view whose axis `i` is axis `from[i]` of this one, whose values are not in blocks.
    pub fn permuted(self, from: [usize; 4]) -> Self {
        let [shape, strides] = [self.desc.shape(), self.desc.strides()].map(|all| from.map(|axis| all[axis]));
        let desc = TensorDesc::strided(self.desc.dtype(), shape, strides, self.desc.alignment());
        Self { desc: desc.expect("the axes of scalars may have any order"), ..self }
    }

    /// Whether both have the same values at the same places.
    pub fn is_like(&self, other: &Self) -> bool {
        self.value == other.value && self.offset == other.offset && self.desc.has_layout_of(&other.desc)
    }

    /// Whether it is one contiguous F32 row of `width` values.
    pub fn is_vector(&self, width: usize) -> bool {
        self.desc.dtype() == DType::F32 && self.desc.shape() == [width, 1, 1, 1] && self.desc.is_contiguous()
    }
}

pub struct Node {
    pub plan: Arc<dyn Plan>,
    pub inputs: Vec<Access>,
    pub outputs: Vec<Access>,
    /// Nodes run in the order of these.
    pub position: u64,
}

impl Node {
    pub fn signature(&self) -> &Signature {
        self.plan.signature()
    }

    pub fn op(&self) -> Op {
        self.signature().op()
    }

    /// The first output, which for most ops is the only one.
    pub fn output(&self) -> Access {
        self.outputs[0]
    }
}

/// An RMS norm and the multiplication of its result by weights.
pub struct WeightedNorm {
    pub nodes: [NodeId; 2],
    pub x: Access,
    pub weights: Access,
    pub epsilon: f32,
}

/// Passes read it through these methods, and change it only through [`Flow::rewrite`].
pub struct Flow<'a> {
    pub(super) device: &'a dyn Device,
    pub(super) nodes: Vec<Node>,
    pub(super) values: Vec<Value>,
    /// The nodes that have not been rewritten away, by position.
    pub(super) live: BTreeMap<u64, NodeId>,
    pub(super) is_rewritten: bool,
}

impl Index<NodeId> for Flow<'_> {
    type Output = Node;

    fn index(&self, node: NodeId) -> &Node {
        &self.nodes[node.0]
    }
}

impl Index<ValueId> for Flow<'_> {
    type Output = Value;

    fn index(&self, value: ValueId) -> &Value {
        &self.values[value.0]
    }
}

impl Flow<'_> {
    pub fn order(&self) -> Vec<NodeId> {
        self.live.values().copied().collect()
    }

    pub fn is_live(&self, node: NodeId) -> bool {
        self.live.get(&self[node].position) == Some(&node)
    }

    /// Up to `reach` nodes on either side of `node`, the nearest first.
    pub fn around(&self, node: NodeId, reach: usize) -> Vec<NodeId> {
        let at = self[node].position;
        let (mut before, mut after) = (self.live.range(..at).rev(), self.live.range(at + 1..));
        (0..reach).flat_map(|_| [after.next(), before.next()]).flatten().map(|(_, &node)| node).collect()
    }

    pub fn last_of(&self, nodes: &[NodeId]) -> NodeId {
        *nodes.iter().max_by_key(|&&node| self[node].position).expect("a rewrite has nodes")
    }

    /// A value for a new node to write.
    pub fn temporary(&mut self, desc: TensorDesc) -> Access {
        self.values.push(Value {
            desc,
            producer: None,
            readers: Vec::new(),
            origin: None,
            is_pinned: false,
            exposed_bytes: 0,
        });
        Access { value: ValueId(self.values.len() - 1), offset: 0, desc }
    }

    /// The pinned memory of `access`, as state that a new node may update in place.
    pub fn state(&mut self, access: &Access) -> Option<Access> {
        let value = Some(&self[access.value]).filter(|value| value.is_pinned)?;
        let origin = Some(value.origin.as_ref()?.after(access.offset));
        self.values.push(Value {
            desc: access.desc,
            producer: None,
            readers: Vec::new(),
            origin,
            is_pinned: true,
            exposed_bytes: access.desc.span(),
        });
        Some(Access { value: ValueId(self.values.len() - 1), offset: 0, desc: access.desc })
    }

    /// The last of the nodes that the last rewrite added.
    pub fn newest(&self) -> NodeId {
        NodeId(self.nodes.len() - 1)
    }

    /// The node whose whole output `access` reads in order, under any shape.
    pub fn producer_of(&self, access: &Access) -> Option<NodeId> {
        self[access.value].producer.filter(|&node| self[node].output().is_like(access))
    }

    /// The one node that needs the output of `node`, if nothing outside the flow needs it either.
    pub fn sole_reader(&self, node: NodeId) -> Option<NodeId> {
        let value = &self[self[node].output().value];
        let (&first, rest) = value.readers.split_first()?;
        (!value.is_pinned && rest.iter().all(|&reader| reader == first)).then_some(first)
    }

    /// The readers of a value from `first` on, in order, as long as `access` holds what `first` found there.
    pub fn readers_until_written(&self, access: &Access, first: NodeId) -> Vec<NodeId> {
        let (start, mut readers) = (self[first].position, self[access.value].readers.clone());
        readers.sort_unstable_by_key(|&reader| self[reader].position);
        readers.dedup();
        let mut end = readers.last().map_or(start, |&last| self[last].position);
        if let Some(ours) = self.pinned_range(access) {
            let is_ours = |write| self.pinned_range(write).is_some_and(|theirs| overlap(&ours, &theirs));
            let writer =
                self.live.range(start..end).find(|&(_, &node)| self[node].outputs.iter().any(is_ours));
            end = writer.map_or(end, |(&position, _)| position);
        }
        readers.retain(|&reader| (start..=end).contains(&self[reader].position));
        readers
    }

    /// The sole reader of `node`, if all it does is to make `view` of that node's output contiguous.
    pub fn copy_of(&self, node: NodeId, view: &Access) -> Option<NodeId> {
        let copy =
            self.sole_reader(node).filter(|&copy| self[copy].op() == Op::Copy { to: view.desc.dtype() })?;
        (self[copy].inputs[0].is_like(view) && self[copy].output().desc.is_contiguous()).then_some(copy)
    }

    /// The sole reader of `node` and its other operand, if that reader applies the commutative `function` to
    /// two F32 tensors, gives a contiguous result, and has the whole output of `node`, not broadcast, on one side.
    pub fn binary_consumer(&self, node: NodeId, function: Function) -> Option<(NodeId, Access)> {
        let reader = self.sole_reader(node).filter(|&reader| self[reader].op() == Op::Map(function))?;
        let (ours, result, [x, y]) =
            (&self[node].output(), &self[reader].output(), self[reader].inputs[..].try_into().ok()?);
        let other: Access = [(x, y), (y, x)].into_iter().find(|(side, _)| ours.is_like(side))?.1;
        let fits = result.desc.has_layout_of(&ours.desc) && other.desc.dtype() == DType::F32;
        (fits && other.value != ours.value).then_some((reader, other))
    }

    /// The norm that makes `access`, along rows as wide as those of `access`.
    pub fn weighted_norm(&self, access: &Access) -> Option<WeightedNorm> {
        let scaling = self.producer_of(access).filter(|&node| self[node].op() == Op::Map(Function::Mul))?;
        let [normed, weights]: [Access; 2] = self[scaling].inputs[..].try_into().ok()?;
        let norm = self.producer_of(&normed)?;
        let Op::Reduce(Reduction::RmsNorm { epsilon }) = self[norm].op() else { return None };
        let (x, width) = (self[norm].inputs[0], access.desc.width());
        let fits = x.desc.width() == width && normed.desc.width() == width && weights.is_vector(width);
        fits.then_some(WeightedNorm { nodes: [norm, scaling], x, weights, epsilon })
    }

    /// The addresses of an access to a pinned value.
    pub(super) fn pinned_range(&self, access: &Access) -> Option<Range<usize>> {
        let value = &self[access.value];
        let start = value.origin.as_ref().filter(|_| value.is_pinned)?.address() + access.offset;
        Some(start..start + access.desc.span())
    }

    /// Whether a write of `access` defines its value, as opposed to updating it.
    pub(super) fn defines(&self, access: &Access) -> bool {
        !self[access.value].is_pinned || self[access.value].producer.is_some()
    }
}
