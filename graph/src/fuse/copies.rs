//! Drops copies that change neither the type nor the order of values.

use super::*;

pub fn elide(flow: &mut Flow, node: NodeId) -> Option<()> {
    let Op::Copy { .. } = flow[node].op() else { return None };
    let (source, copy) = (flow[node].inputs[0], flow[node].output());
    if !source.desc.is_contiguous() || !source.desc.has_layout_of(&copy.desc) {
        return None;
    }
    let moves = vec![(copy.value, source.value, source.offset)];
    flow.rewrite(Rewrite { parts: vec![node], at: node, new_nodes: Vec::new(), moves })
}
