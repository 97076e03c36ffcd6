//! The one way in which passes change a [`Flow`]. A pass says what is equal to what, and this says whether the
//! device, the order of the nodes and the memory allow it.

use super::*;

/// Work moves past at most this many nodes, which keeps planning linear in the size of a graph.
const MAX_DISTANCE: usize = 256;

/// A node that is not yet in the flow.
pub struct NewNode {
    signature: Signature,
    inputs: Vec<Access>,
    outputs: Vec<Access>,
}

impl NewNode {
    /// None if the operands break the op's rules.
    pub fn new(op: Op, inputs: Vec<Access>, output: Access) -> Option<Self> {
        Self::with_outputs(op, inputs, vec![output])
    }

    pub fn with_outputs(op: Op, inputs: Vec<Access>, outputs: Vec<Access>) -> Option<Self> {
        let signature = Signature::with_outputs(op, descs(&inputs), &descs(&outputs)).ok()?;
        Some(Self { signature, inputs, outputs })
    }

    pub fn of_expression(expression: Pointwise, inputs: Vec<Access>, outputs: Vec<Access>) -> Option<Self> {
        let signature = Signature::of_expression(expression, descs(&inputs), descs(&outputs)).ok()?;
        Some(Self { signature, inputs, outputs })
    }
}

fn descs(accesses: &[Access]) -> Vec<TensorDesc> {
    accesses.iter().map(|access| access.desc).collect()
}

/// New nodes that do the work of old ones.
pub struct Rewrite {
    /// Every node whose work the new ones do. One goes once its result is made by them or has no reader left.
    /// If something else still needs it, it stays, and its work is done twice.
    pub parts: Vec<NodeId>,
    /// The part in whose place the new nodes run.
    pub at: NodeId,
    /// In order. Each writes temporaries or results of the parts.
    pub new_nodes: Vec<NewNode>,
    /// Unpinned results of parts that are from now on found in another value, from a byte offset on.
    pub moves: Vec<(ValueId, ValueId, usize)>,
}

impl Flow<'_> {
    /// Puts one node in the place of the last of `parts`.
    pub fn replace(&mut self, parts: Vec<NodeId>, new_node: NewNode) -> Option<()> {
        let at = self.last_of(&parts);
        self.rewrite(Rewrite { parts, at, new_nodes: vec![new_node], moves: Vec::new() })
    }

    /// Changes nothing and gives none, unless the results stay the same and the planner accepts the new nodes.
    pub fn rewrite(&mut self, Rewrite { mut parts, at, new_nodes, moves }: Rewrite) -> Option<()> {
        parts.sort_unstable_by_key(|&part| std::cmp::Reverse(self[part].position));
        parts.dedup();
        let end = self[at].position;
        let start = self.live.range(..end).next_back().map_or(0, |(&position, _)| position);
        let step = Some((end - start) / (new_nodes.len() as u64 + 1)).filter(|&step| step > 0)?;
        let mut added = Vec::with_capacity(new_nodes.len());
        for (NewNode { signature, inputs, outputs }, number) in new_nodes.into_iter().zip(1..) {
            let plan = self.device.plan(&signature).ok().filter(|plan| !plan.is_slower_than_its_parts())?;
            added.push(Node { plan, inputs, outputs, position: start + number * step });
        }

        let removed = self.made_dead(&parts, &added, &moves);
        let is_sound = !removed.is_empty()
            && parts.iter().all(|&part| self.can_move(part, at, &removed))
            && parts.iter().all(|part| removed.contains(part) || !self.overwrites_its_input(*part))
            && self.keeps_order(&added, &moves, &removed, end)
            && self.has_no_conflict(&added);
        is_sound.then(|| self.commit(&removed, added, &moves))
    }

    /// Whether `node` would do the same in the place of `at`, as far as pinned memory decides, once `gone` are gone.
    pub fn can_move(&self, node: NodeId, at: NodeId, gone: &[NodeId]) -> bool {
        let [reads, writes]: [Vec<_>; 2] = [&self[node].inputs, &self[node].outputs]
            .map(|accesses| accesses.iter().filter_map(|access| self.pinned_range(access)).collect());
        let (from, to) = (self[node].position, self[at].position);
        if from == to || reads.is_empty() && writes.is_empty() {
            return true;
        }
        let touches = |access: &Access, ranges: &[Range<usize>]| {
            self.pinned_range(access).is_some_and(|theirs| ranges.iter().any(|ours| overlap(ours, &theirs)))
        };
        // The new nodes run just before `at`, so it is passed only on the way up.
        let passed = self.live.range((Bound::Included(to.min(from + 1)), Bound::Excluded(from.max(to))));
        passed.map(|(_, &other)| other).enumerate().all(|(distance, other)| {
            let conflicts = || {
                self[other].outputs.iter().any(|access| touches(access, &reads) || touches(access, &writes))
                    || self[other].inputs.iter().any(|access| touches(access, &writes))
            };
            distance < MAX_DISTANCE && (gone.contains(&other) || !conflicts())
        })
    }

    /// The work of such a node cannot be done a second time.
    fn overwrites_its_input(&self, node: NodeId) -> bool {
        let pinned = |access| self.pinned_range(access);
        let mut writes = self[node].outputs.iter().filter_map(pinned);
        writes.any(|write| self[node].inputs.iter().filter_map(pinned).any(|read| overlap(&read, &write)))
    }

    /// `parts` has the last first, so that a part's readers are decided before it.
    fn made_dead(
        &self,
        parts: &[NodeId],
        added: &[Node],
        moves: &[(ValueId, ValueId, usize)],
    ) -> Vec<NodeId> {
        let mut caches = Vec::new();
        for node in added {
            let updated = (0..node.outputs.len()).filter(|&it| node.signature().updated_input(it).is_some());
            caches.extend(updated.filter_map(|it| self.pinned_range(&node.outputs[it])));
        }
        let mut removed = Vec::new();
        for &part in parts {
            let is_dead = |access: &Access| {
                let (id, value) = (access.value, &self[access.value]);
                let is_unread = || {
                    value.readers.iter().all(|reader| removed.contains(reader))
                        && !added.iter().flat_map(|node| &node.inputs).any(|read| read.value == id)
                };
                // A new node that updates a whole cache makes a part's write to some rows of it.
                let is_covered = (value.producer.is_none() || value.readers.is_empty())
                    && self.pinned_range(access).is_some_and(|rows| {
                        caches.iter().any(|cache| cache.start <= rows.start && rows.end <= cache.end)
                    });
                added.iter().flat_map(|node| &node.outputs).any(|write| write.value == id)
                    || is_covered
                    || !value.is_pinned && (moves.iter().any(|&(old, ..)| old == id) || is_unread())
            };
            if self[part].outputs.iter().all(is_dead) {
                removed.push(part);
            }
        }
        removed
    }

    /// Whether each value is still made once, and before it is read.
    fn keeps_order(
        &self,
        added: &[Node],
        moves: &[(ValueId, ValueId, usize)],
        removed: &[NodeId],
        at: u64,
    ) -> bool {
        let is_ready = |value: ValueId, earlier: &[Node]| {
            earlier.iter().flat_map(|node| &node.outputs).any(|write| write.value == value)
                || match self[value].producer {
                    Some(producer) => self[producer].position < at && !removed.contains(&producer),
                    None => self[value].is_pinned,
                }
        };
        let is_remade_in_time = |value: ValueId| {
            let is_later = |reader: &NodeId| removed.contains(reader) || self[*reader].position >= at;
            self[value]
                .producer
                .is_none_or(|old| removed.contains(&old) && self[value].readers.iter().all(is_later))
        };
        let can_be_moved = |&(old, new, offset): &(ValueId, ValueId, usize)| {
            let is_aligned = offset.is_multiple_of(TensorDesc::FULL_ALIGNMENT);
            // A pinned value could be overwritten before the readers that it would gain.
            let is_free = !self[old].is_pinned && !self[new].is_pinned;
            is_free && is_aligned && is_remade_in_time(old) && is_ready(new, added)
        };
        moves.iter().all(can_be_moved)
            && added.iter().enumerate().all(|(index, node)| {
                node.inputs.iter().all(|read| is_ready(read.value, &added[..index]))
                    && node.outputs.iter().all(|write| is_remade_in_time(write.value))
            })
    }

    /// Whether no pinned result of the new nodes overlaps anything else that they touch.
    fn has_no_conflict(&self, added: &[Node]) -> bool {
        let mut written: Vec<Range<usize>> = Vec::new();
        for (index, node) in added.iter().enumerate() {
            for (output, result) in node.outputs.iter().enumerate() {
                let Some(range) = self.pinned_range(result) else { continue };
                let conflicts_with = |(reader_index, reader): (usize, &Node)| {
                    reader.inputs.iter().enumerate().any(|(input, read)| {
                        let is_in_place = reader_index == index
                            && node.op().may_alias(input, output)
                            && read.desc.has_layout_of(&result.desc);
                        self.pinned_range(read).is_some_and(|theirs| {
                            overlap(&theirs, &range) && !(is_in_place && theirs == range)
                        })
                    })
                };
                if written.iter().any(|other| overlap(other, &range))
                    || added.iter().enumerate().any(conflicts_with)
                {
                    return false;
                }
                written.push(range);
            }
        }
        true
    }

    fn commit(&mut self, removed: &[NodeId], added: Vec<Node>, moves: &[(ValueId, ValueId, usize)]) {
        for &node in removed {
            self.live.remove(&self.nodes[node.0].position);
            for input in &self.nodes[node.0].inputs {
                self.values[input.value.0].readers.retain(|&reader| reader != node);
            }
        }
        for node in added {
            let id = NodeId(self.nodes.len());
            for read in &node.inputs {
                self.values[read.value.0].readers.push(id);
            }
            for write in &node.outputs {
                if self.defines(write) {
                    self.values[write.value.0].producer = Some(id);
                }
            }
            self.live.insert(node.position, id);
            self.nodes.push(node);
        }
        for &(old, new, offset) in moves {
            let readers = std::mem::take(&mut self.values[old.0].readers);
            for &reader in &readers {
                for input in self.nodes[reader.0].inputs.iter_mut().filter(|input| input.value == old) {
                    (input.value, input.offset) = (new, input.offset + offset);
                }
            }
            self.values[new.0].readers.extend(readers);
        }
        self.is_rewritten = true;
    }
}
