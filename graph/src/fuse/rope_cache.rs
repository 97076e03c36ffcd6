//! Fuses RoPE of queries and keys, their norms, and the writes of keys and values to a KV cache.

use super::*;

/// The other parts lie within this many nodes of the keys' write.
const REACH: usize = 16;

pub fn fuse(flow: &mut Flow, key_write: NodeId) -> Option<()> {
    let is_write = |node: NodeId| matches!(flow[node].op(), Op::SetRows | Op::SetDistinctRows);
    let is_distinct_write = |&node: &NodeId| is_write(node) && !flow[node].signature().may_repeat_rows();
    let key_rows = flow[Some(key_write).filter(is_distinct_write)?].inputs[0];
    let key_rope = flow.producer_of(&key_rows).filter(|&rope| flow.sole_reader(rope) == Some(key_write))?;
    let op @ Op::Rope(rope) = flow[key_rope].op() else { return None };
    let near = flow.around(key_write, REACH);
    let rotates_alike = |&other: &NodeId| {
        let is_cached = flow[flow[other].output().value].readers.iter().any(|&reader| is_write(reader));
        flow[other].op() == op && flow[other].inputs[1..] == flow[key_rope].inputs[1..] && !is_cached
    };
    let query_rope = near
        .iter()
        .copied()
        .filter(|&other| flow[other].position < flow[key_write].position)
        .find(rotates_alike)?;
    let value_write = near.iter().copied().find(|&other| is_write(other)).filter(is_distinct_write)?;

    let mut parts = vec![query_rope, key_rope, key_write, value_write];
    let mut heads = [query_rope, key_rope].map(|rope| flow[rope].inputs[0]);
    let norm_before = |rope: NodeId| {
        let heads = &flow[rope].inputs[0];
        let norm = flow.weighted_norm(heads).filter(|norm| norm.x.desc.shape() == heads.desc.shape())?;
        (flow.sole_reader(norm.nodes[1]) == Some(rope)).then_some(norm)
    };
    let norms = norm_before(query_rope).zip(norm_before(key_rope)).filter(|(q, k)| q.epsilon == k.epsilon);
    if let Some((queries, keys)) = &norms {
        heads = [queries.x, keys.x];
        parts.extend(queries.nodes.into_iter().chain(keys.nodes));
    }

    let writes = [key_write, value_write].map(|write| &flow[write].inputs);
    let mut inputs: Vec<Access> = vec![heads[0], heads[1], writes[1][0]];
    inputs.extend(&flow[key_rope].inputs[1..]);
    inputs.extend(norms.iter().flat_map(|(queries, keys)| [queries.weights, keys.weights]));
    inputs.extend([writes[0][1], writes[1][1], writes[0][2], writes[1][2]]);
    let op = RopeCache {
        rope,
        divisors: flow[key_rope].inputs.len() > 2,
        norm: norms.map(|(queries, _)| queries.epsilon),
    };
    let outputs = vec![flow[query_rope].output(), writes[0][2], writes[1][2]];
    flow.replace(parts, NewNode::with_outputs(Op::RopeCache(op), inputs, outputs)?)
}
