//! Fuses a chain of elementwise, broadcast, cast and layout ops into one [`gyre_ops::Pointwise`], with the norms
//! within it and the activation packing at its end.

mod build;
mod grid;

use super::*;

/// Bounds the work of planning, and the size of a generated kernel.
const MAX_MEMBERS: usize = 32;

pub fn is_expressible(node: &Node) -> bool {
    let is_pointwise = match node.op() {
        Op::Map(function) => function.is_pointwise(),
        Op::MapHalves { .. } | Op::Copy { .. } | Op::Repeat { .. } => true,
        Op::Reduce(reduction) => reduction.is_norm(),
        _ => false,
    };
    is_pointwise
        && node.inputs.iter().chain(&node.outputs).all(|access| DType::FLOATS.contains(&access.desc.dtype()))
}

/// Absorbs the producers of what `root` reads, the latest first, so that a node's readers are decided before it.
pub fn fuse(flow: &mut Flow, root: NodeId) -> Option<()> {
    let points = match flow[root].op() {
        Op::QuantizeConvRot { .. } => flow[root].inputs[0].desc.values(),
        _ if is_expressible(&flow[root]) => flow[root].output().desc.values(),
        _ => return None,
    };
    let (mut members, mut candidates, mut before) = (vec![root], Vec::new(), flow[root].position);
    while members.len() < MAX_MEMBERS {
        let producers = members
            .iter()
            .flat_map(|&member| &flow[member].inputs)
            .filter_map(|input| flow[input.value].producer);
        let undecided = producers.filter(|&producer| flow[producer].position < before);
        let Some(producer) = undecided.max_by_key(|&producer| flow[producer].position) else { break };
        before = flow[producer].position;
        if is_worth_absorbing(flow, producer, &members, points) {
            members.push(producer);
            match build::fused_node(flow, &members) {
                Some(new_node) => candidates.push(new_node),
                None => drop(members.pop()),
            }
        }
    }
    // The planner may accept a smaller expression where it refuses the largest.
    let mut largest_first = candidates.into_iter().enumerate().rev();
    largest_first.find_map(|(index, new_node)| flow.replace(members[..index + 2].to_vec(), new_node))
}

fn is_worth_absorbing(flow: &Flow, producer: NodeId, members: &[NodeId], points: usize) -> bool {
    let (node, root) = (&flow[producer], members[0]);
    let can_wait = |reader: &NodeId| members.contains(reader) || flow[*reader].position > flow[root].position;
    // Arithmetic whose result is broadcast would be repeated at every point.
    let is_cheap = node.op().is_move() || 2 * node.output().desc.values() >= points;
    is_expressible(node)
        && is_cheap
        && flow[node.output().value].readers.iter().all(can_wait)
        && flow.can_move(producer, root, members)
}
