//! From steps and their addresses to a [`Flow`].
//!
//! Addresses alone determine which result a step reads, so views, in-place ops and reused memory need no rules of
//! their own. Wherever they do not name one whole result, the memory is pinned, and stays as the steps have it.

use super::flow::Value;
use super::*;

/// Leaves room for the nodes that passes put between two others.
const SPACING: u64 = 1 << 32;

pub fn lift<'a>(steps: &[Step], kept: &[Range<usize>], device: &'a dyn Device) -> Flow<'a> {
    let flow =
        Flow { device, nodes: Vec::new(), values: Vec::new(), live: BTreeMap::new(), is_rewritten: false };
    let mut lifter = Lifter { flow, contents: BTreeMap::new(), external: HashMap::new() };
    steps
        .iter()
        .filter(|step| !step.plan().signature().output().is_empty())
        .for_each(|step| lifter.add(step));
    kept.iter().for_each(|range| lifter.pin(range));
    for value in &mut lifter.flow.values {
        value.is_pinned |= value.readers.is_empty();
    }
    lifter.flow
}

struct Lifter<'a> {
    flow: Flow<'a>,
    /// What is left of each result so far: from a range's first address to its end and its value.
    contents: BTreeMap<usize, (usize, ValueId)>,
    /// Values with no producer, so that two reads of one tensor are seen as such.
    external: HashMap<Range<usize>, ValueId>,
}

impl Lifter<'_> {
    fn add(&mut self, step: &Step) {
        let (signature, node) = (step.plan().signature(), NodeId(self.flow.nodes.len()));
        let updated: Vec<_> =
            (0..step.outputs().len()).map(|output| signature.updated_input(output)).collect();
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for (index, (at, &desc)) in step.inputs().iter().zip(signature.inputs()).enumerate() {
            let access =
                if updated.contains(&Some(index)) { self.in_place(at, desc) } else { self.read(at, desc) };
            self.flow.values[access.value.0].readers.push(node);
            inputs.push(access);
        }
        for ((at, &desc), updated) in step.outputs().iter().zip(signature.outputs()).zip(updated) {
            let is_whole = desc.is_contiguous() && updated.is_none();
            outputs.push(if is_whole { self.write(at, desc, node) } else { self.in_place(at, desc) });
        }
        // A host clears a recurrent state so. It stays in its cache, where a fused op can update it.
        if matches!(signature.op(), Op::Map(Function::Fill(_)))
            && self.flow[inputs[0].value].producer.is_none()
            && step.inputs()[0].address() == step.output().address()
        {
            self.flow.values[outputs[0].value.0].is_pinned = true;
        }
        let position = (node.0 as u64 + 1) * SPACING;
        self.flow.nodes.push(Node { plan: step.shared_plan(), inputs, outputs, position });
        self.flow.live.insert(position, node);
    }

    fn read(&mut self, at: &Operand, desc: TensorDesc) -> Access {
        let range = at.addresses(desc.span());
        match self.contents.range(..=range.start).next_back() {
            Some((_, &(end, value))) if range.end <= end && !range.is_empty() => {
                let origin = self.flow[value].origin.as_ref().expect("a step's result has an origin");
                Access { value, offset: range.start - origin.address(), desc }
            }
            _ => self.untracked(at, desc),
        }
    }

    fn write(&mut self, at: &Operand, desc: TensorDesc, node: NodeId) -> Access {
        let range = at.addresses(desc.span());
        let value = self.add_value(at, desc, Some(node));
        self.forget(&range);
        self.contents.insert(range.start, (range.end, value));
        Access { value, offset: 0, desc }
    }

    /// A write that leaves some of its span as it was.
    fn in_place(&mut self, at: &Operand, desc: TensorDesc) -> Access {
        let access = self.untracked(at, desc);
        self.forget(&at.addresses(desc.span()));
        access
    }

    fn untracked(&mut self, at: &Operand, desc: TensorDesc) -> Access {
        let range = at.addresses(desc.span());
        self.pin(&range);
        let known = self.external.get(&range).copied();
        let value = known.unwrap_or_else(|| self.add_value(at, desc, None));
        self.external.insert(range, value);
        Access { value, offset: 0, desc }
    }

    /// A value that the steps have at `at`.
    fn add_value(&mut self, at: &Operand, desc: TensorDesc, producer: Option<NodeId>) -> ValueId {
        // A moved value is fully aligned, which its readers' offsets would then contradict.
        let is_pinned = producer.is_none() || !at.address().is_multiple_of(TensorDesc::FULL_ALIGNMENT);
        self.flow.values.push(Value {
            desc,
            producer,
            readers: Vec::new(),
            origin: Some(at.clone()),
            is_pinned,
            exposed_bytes: if producer.is_none() { desc.span() } else { 0 },
        });
        ValueId(self.flow.values.len() - 1)
    }

    fn contents_in(&self, range: &Range<usize>) -> Vec<(usize, usize, ValueId)> {
        let ranges =
            self.contents.range(..range.end).rev().map(|(&start, &(end, value))| (start, end, value));
        ranges.take_while(|&(_, end, _)| end > range.start && !range.is_empty()).collect()
    }

    fn pin(&mut self, range: &Range<usize>) {
        for (_, end, value) in self.contents_in(range) {
            let value = &mut self.flow.values[value.0];
            let start = value.origin.as_ref().expect("a step's result has an origin").address();
            value.is_pinned = true;
            value.exposed_bytes = value.exposed_bytes.max(end.min(range.end) - start);
        }
    }

    fn forget(&mut self, range: &Range<usize>) {
        for (start, end, value) in self.contents_in(range) {
            self.contents.remove(&start);
            for rest in [start..range.start, range.end..end].into_iter().filter(|rest| !rest.is_empty()) {
                self.contents.insert(rest.start, (rest.end, value));
            }
        }
    }
}
