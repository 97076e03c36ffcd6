//! Fuses the ops that select each token's experts and compute their weights.

use super::*;

const PLAIN_SOFTMAX: SoftMax = SoftMax { scale: 1.0, max_bias: 0.0, mask: false, sinks: false };

/// `gather` takes the selected experts' weights, as rows of one value.
pub fn fuse(flow: &mut Flow, gather: NodeId) -> Option<()> {
    let [table, ids] = Some(&flow[gather]).filter(|node| node.op() == Op::GetRows)?.inputs[..] else {
        return None;
    };
    let (weights, sort) = (flow.producer_of(&table)?, flow[ids.value].producer?);
    let sigmoid = match flow[weights].op() {
        Op::Reduce(Reduction::SoftMax(PLAIN_SOFTMAX)) => false,
        Op::Map(Function::Unary(Unary::Sigmoid)) => true,
        _ => return None,
    };
    let Op::ArgSort { descending: true, .. } = flow[sort].op() else { return None };
    let (logits, ranked, order) = (flow[weights].inputs[0], flow[sort].inputs[0], flow[sort].output());
    let sum = flow.producer_of(&ranked).filter(|&node| flow[node].op() == Op::Map(Function::Add));
    let sum = sum.filter(|&sum| {
        flow[sum].inputs[1].is_vector(logits.desc.width()) && ranked.desc.width() == logits.desc.width()
    });
    let (ranked, bias) = sum.map_or((ranked, None), |sum| (flow[sum].inputs[0], Some(flow[sum].inputs[1])));
    let (experts, used, tokens) = (logits.desc.width(), ids.desc.width(), logits.desc.rows());
    // A host that keeps the experts on its CPU reads the ids. Only for one token do addresses show that it reads no more.
    let ids_alone_are_read = flow[ids.value].exposed_bytes <= ids.desc.row_bytes()
        && flow[ids.value]
            .readers
            .iter()
            .flat_map(|&reader| &flow[reader].inputs)
            .all(|read| read.value != ids.value || *read == ids);
    let is_top = ids.offset == 0
        && used <= order.desc.width()
        && (tokens == 1 || ids.desc.strides()[1] == order.desc.row_bytes());
    let ranks_weights = ranked.is_like(&table)
        && ranked.desc.width() == experts
        && table.desc.shape() == [1, experts, tokens, 1];
    if !(ids_alone_are_read && is_top && ranks_weights) {
        return None;
    }

    let mut parts = [weights, sort, gather].into_iter().chain(sum).collect::<Vec<_>>();
    let normalize = division_by_sum(flow, gather, used).map(|(nodes, bounds)| {
        parts.extend(nodes);
        bounds
    });
    let output = flow[flow.last_of(&parts)].output().reshaped(&[used, tokens])?;
    let op = Op::MoeTopK(MoeTopK { sigmoid, normalize, bias: bias.is_some() });
    let new_node = NewNode::with_outputs(op, [logits].into_iter().chain(bias).collect(), vec![output, ids])?;
    flow.rewrite(Rewrite { parts, at: sort, new_nodes: vec![new_node], moves: Vec::new() })
}

/// The nodes that divide each `used` results of `gather` by their sum, and the bounds to which the sum is first clamped.
fn division_by_sum(flow: &Flow, gather: NodeId, used: usize) -> Option<(Vec<NodeId>, [f32; 2])> {
    let gathered = flow[gather].output();
    let [sum, division] = flow[gathered.value].readers[..] else { return None };
    let takes_gathered =
        |node: NodeId| flow[node].inputs[0].is_like(&gathered) && flow[node].inputs[0].desc.width() == used;
    let mut nodes = vec![sum, division];
    let (mut divisor, mut bounds) = (*flow[division].inputs.get(1)?, [f32::NEG_INFINITY, f32::INFINITY]);
    let [_, rows @ ..] = flow[division].inputs[0].desc.shape();
    let is_for_each_row = divisor.desc.shape()[1..] == rows;
    if let Some(clamp) = flow.producer_of(&divisor)
        && let Op::Map(Function::Clamp { low, high }) = flow[clamp].op()
    {
        (divisor, bounds) = (flow[clamp].inputs[0], [low, high]);
        nodes.push(clamp);
    }
    let fits = flow[sum].op() == Op::Reduce(Reduction::Sum)
        && flow[division].op() == Op::Map(Function::Div)
        && flow.producer_of(&divisor) == Some(sum)
        && !flow[gathered.value].is_pinned;
    (fits && is_for_each_row && takes_gathered(sum) && takes_gathered(division)).then_some((nodes, bounds))
}
