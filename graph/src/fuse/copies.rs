//! Drops copies that nothing needs.

use super::*;

/// Those that change neither the type nor the order of values.
pub fn elide(flow: &mut Flow, node: NodeId) -> Option<()> {
    let Op::Copy { .. } = flow[node].op() else { return None };
    let (source, copy) = (flow[node].inputs[0], flow[node].output());
    if !source.desc.is_contiguous() || !source.desc.has_layout_of(&copy.desc) {
        return None;
    }
    let moves = vec![(copy.value, source.value, source.offset)];
    flow.rewrite(Rewrite { parts: vec![node], at: node, new_nodes: Vec::new(), moves })
}

/// Attention takes queries with any strides between their rows, so it need not have them permuted by a copy.
pub fn elide_before_attention(flow: &mut Flow, node: NodeId) -> Option<()> {
    let Op::Attention(_) = flow[node].op() else { return None };
    let mut inputs = flow[node].inputs.clone();
    let is_own_copy =
        |&it: &NodeId| matches!(flow[it].op(), Op::Copy { .. }) && flow.sole_reader(it) == Some(node);
    let copy = flow[inputs[0].value].producer.filter(is_own_copy)?;
    let queries = std::mem::replace(&mut inputs[0], flow[copy].inputs[0]);
    if !queries.is_like(&flow[copy].output()) || queries.desc.shape() != inputs[0].desc.shape() {
        return None;
    }
    flow.replace(vec![copy, node], NewNode::new(flow[node].op(), inputs, flow[node].output())?)
}
