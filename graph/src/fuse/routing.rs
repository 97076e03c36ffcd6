//! Joins the ops that choose each token's experts and weigh them.

use gyre_ops::{Function, MoeTopK, Op, Reduction, SoftMax, Unary};

use super::flow::{Flow, NodeId};
use super::rewrite::{Draft, Rewrite};

const PLAIN_SOFTMAX: SoftMax = SoftMax { scale: 1.0, max_bias: 0.0, mask: false, sinks: false };

/// `pick` takes the chosen experts' shares, as rows of one value.
pub fn fuse(flow: &mut Flow, pick: NodeId) -> Option<()> {
    let [table, ids] = Some(&flow[pick]).filter(|node| node.op() == Op::GetRows)?.inputs[..] else {
        return None;
    };
    let (shares, sort) = (flow.maker(&table)?, flow[ids.value].producer?);
    let sigmoid = match flow[shares].op() {
        Op::Reduce(Reduction::SoftMax(PLAIN_SOFTMAX)) => false,
        Op::Map(Function::Unary(Unary::Sigmoid)) => true,
        _ => return None,
    };
    let Op::ArgSort { descending: true, .. } = flow[sort].op() else { return None };
    let (logits, ranked, order) = (flow[shares].inputs[0], flow[sort].inputs[0], flow[sort].output);
    let (experts, used, tokens) = (logits.desc.width(), ids.desc.width(), logits.desc.rows());
    let ids_alone_are_read = !flow[ids.value].is_pinned
        && flow[ids.value]
            .readers
            .iter()
            .flat_map(|&reader| &flow[reader].inputs)
            .all(|read| read.value != ids.value || *read == ids);
    let is_top = ids.offset == 0
        && used <= order.desc.width()
        && (tokens == 1 || ids.desc.strides()[1] == order.desc.row_bytes());
    let ranks_shares = ranked.is_like(&table)
        && ranked.desc.width() == experts
        && table.desc.shape() == [1, experts, tokens, 1];
    if !(ids_alone_are_read && is_top && ranks_shares) {
        return None;
    }

    let mut parts = vec![shares, sort, pick];
    let normalize = division_by_sum(flow, pick, used).map(|(nodes, bounds)| {
        parts.extend(nodes);
        bounds
    });
    let output = flow[flow.last_of(&parts)].output.reshaped(&[used, tokens])?;
    let draft = Draft::new(Op::MoeTopK(MoeTopK { sigmoid, normalize }), vec![logits, ids], output)?;
    flow.rewrite(Rewrite { parts, at: sort, drafts: vec![draft], moves: Vec::new() })
}

/// The nodes that divide each `used` results of `pick` by their sum, and the bounds that the sum gets first.
fn division_by_sum(flow: &Flow, pick: NodeId, used: usize) -> Option<(Vec<NodeId>, [f32; 2])> {
    let picked = flow[pick].output;
    let [sum, division] = flow[picked.value].readers[..] else { return None };
    let takes_picked =
        |node: NodeId| flow[node].inputs[0].is_like(&picked) && flow[node].inputs[0].desc.width() == used;
    let mut nodes = vec![sum, division];
    let (mut divisor, mut bounds) = (*flow[division].inputs.get(1)?, [f32::NEG_INFINITY, f32::INFINITY]);
    let [_, rows @ ..] = flow[division].inputs[0].desc.shape();
    let is_for_each_row = divisor.desc.shape()[1..] == rows;
    if let Some(clamp) = flow.maker(&divisor)
        && let Op::Map(Function::Clamp { low, high }) = flow[clamp].op()
    {
        (divisor, bounds) = (flow[clamp].inputs[0], [low, high]);
        nodes.push(clamp);
    }
    let fits = flow[sum].op() == Op::Reduce(Reduction::Sum)
        && flow[division].op() == Op::Map(Function::Div)
        && flow.maker(&divisor) == Some(sum)
        && !flow[picked.value].is_pinned;
    (fits && is_for_each_row && takes_picked(sum) && takes_picked(division)).then_some((nodes, bounds))
}
