//! Splits the activation packing (rotate and quantize) out of INT8 matmuls. Matmuls with the same activations then
//! share it, and it can be fused into a pointwise expression.

use gyre_ops::convrot::{Packed, Scales};

use super::*;

/// Larger activations are left to the matmul, which works through them in bounded scratch.
const MAX_PACKED_BYTES: usize = 256 << 20;

pub fn share(flow: &mut Flow, node: NodeId) -> Option<()> {
    let group_of = |node: NodeId| Int8Epilogue::after(flow[node].op())?.group;
    let group = group_of(node)?;
    let x = flow[node].inputs[1];
    if x.desc.dtype() != DType::F32 || x.desc.values() > MAX_PACKED_BYTES {
        return None;
    }
    let is_sibling = |&reader: &NodeId| {
        let takes_x = |input: &super::flow::Access| input.is_like(&x) && input.desc.width() == x.desc.width();
        group_of(reader) == Some(group)
            && takes_x(&flow[reader].inputs[1])
            && flow[reader].position >= flow[node].position
    };
    let siblings: Vec<NodeId> = flow[x.value].readers.iter().copied().filter(is_sibling).collect();
    let packed = flow.temporary(Packed { depth: x.desc.width(), rows: x.desc.rows() }.desc().ok()?);
    let mut split = |parts: Vec<NodeId>| {
        let mut new_nodes = vec![NewNode::new(Op::QuantizeConvRot { group }, vec![x], packed)?];
        for &part in &parts {
            let mut inputs = flow[part].inputs.clone();
            inputs[1] = packed;
            new_nodes.push(NewNode::new(Scales::of(flow[part].op()).op(None), inputs, flow[part].output())?);
        }
        flow.rewrite(Rewrite { parts, at: node, new_nodes, moves: Vec::new() })
    };
    split(siblings).or_else(|| split(vec![node]))
}
