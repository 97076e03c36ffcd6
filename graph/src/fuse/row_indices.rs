//! Splits the search for duplicate row indices out of row updates. Updates with the same indices, such as those of
//! every layer's KV cache, then share it.

use super::*;

pub fn share(flow: &mut Flow, first: NodeId) -> Option<()> {
    let indices = Some(&flow[first]).filter(|node| node.signature().may_repeat_rows())?.inputs[1];
    let distinct = flow.temporary(Op::LastRows.output(&[indices.desc], None).ok()?);
    let mut search = Some(NewNode::new(Op::LastRows, vec![indices], distinct)?);
    for update in flow.readers_until_written(&indices, first) {
        if let (Op::SetRows, &[rows, theirs, table]) = (flow[update].op(), &flow[update].inputs[..])
            && theirs == indices
        {
            let write =
                NewNode::new(Op::SetDistinctRows, vec![rows, distinct, table], flow[update].output())?;
            let new_nodes = search.take().into_iter().chain([write]).collect();
            flow.rewrite(Rewrite { parts: vec![update], at: update, new_nodes, moves: Vec::new() })?;
        }
    }
    Some(())
}
