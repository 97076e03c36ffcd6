//! Makes one [`gyre_ops::Pointwise`] of a chain of elementwise, broadcast, cast and layout ops, with the norms within it
//! and the rotate-and-quantize at its end.

mod build;
mod grid;

use gyre_ops::{DType, Op, Reduction};

use super::flow::{Flow, Node, NodeId};

/// Bounds the work of planning, and the size of a generated kernel.
const MAX_MEMBERS: usize = 32;

fn is_expressible(node: &Node) -> bool {
    let is_light = matches!(
        node.op(),
        Op::Map(_)
            | Op::MapHalves { .. }
            | Op::Copy { .. }
            | Op::Repeat { .. }
            | Op::Reduce(Reduction::RmsNorm { .. } | Reduction::LayerNorm { .. })
    );
    is_light
        && node.inputs.iter().chain([&node.output]).all(|access| DType::FLOATS.contains(&access.desc.dtype()))
}

/// Takes in the makers of what `root` reads, the latest first, so that a node's readers are decided before it.
pub fn fuse(flow: &mut Flow, root: NodeId) -> Option<()> {
    let points = match flow[root].op() {
        Op::QuantizeConvRot { .. } => flow[root].inputs[0].desc.values(),
        _ if is_expressible(&flow[root]) => flow[root].output.desc.values(),
        _ => return None,
    };
    let (mut members, mut drafts, mut before) = (vec![root], Vec::new(), flow[root].position);
    while members.len() < MAX_MEMBERS {
        let makers = members
            .iter()
            .flat_map(|&member| &flow[member].inputs)
            .filter_map(|input| flow[input.value].producer);
        let unjudged = makers.filter(|&maker| flow[maker].position < before);
        let Some(maker) = unjudged.max_by_key(|&maker| flow[maker].position) else { break };
        before = flow[maker].position;
        if is_worth_taking(flow, maker, &members, points) {
            members.push(maker);
            match build::draft(flow, &members) {
                Some(draft) => drafts.push(draft),
                None => drop(members.pop()),
            }
        }
    }
    // The gate may take a smaller formula where it refuses the largest.
    let mut largest_first = drafts.into_iter().enumerate().rev();
    largest_first.find_map(|(index, draft)| flow.replace(members[..index + 2].to_vec(), draft))
}

fn is_worth_taking(flow: &Flow, maker: NodeId, members: &[NodeId], points: usize) -> bool {
    let (node, root) = (&flow[maker], members[0]);
    let can_wait = |reader: &NodeId| members.contains(reader) || flow[*reader].position > flow[root].position;
    // Arithmetic whose result is broadcast would be repeated at every point.
    let is_cheap = node.op().is_move() || 2 * node.output.desc.values() >= points;
    is_expressible(node)
        && is_cheap
        && flow[node.output.value].readers.iter().all(can_wait)
        && flow.can_move(maker, root, members)
}
