//! Takes the search for repeated row numbers out of row updates. Those with one list of numbers, as the caches of
//! all layers have, then share it.

use gyre_ops::Op;

use super::flow::{Flow, NodeId};
use super::rewrite::{Draft, Rewrite};

pub fn share(flow: &mut Flow, first: NodeId) -> Option<()> {
    let numbers = Some(&flow[first]).filter(|node| node.signature().may_repeat_rows())?.inputs[1];
    let distinct = flow.temporary(Op::LastRows.output(&[numbers.desc], None).ok()?);
    let mut search = Some(Draft::new(Op::LastRows, vec![numbers], distinct)?);
    for update in flow.readers_until_written(&numbers, first) {
        if let (Op::SetRows, &[rows, theirs, table]) = (flow[update].op(), &flow[update].inputs[..])
            && theirs == numbers
        {
            let write = Draft::new(Op::SetDistinctRows, vec![rows, distinct, table], flow[update].output)?;
            let drafts = search.take().into_iter().chain([write]).collect();
            flow.rewrite(Rewrite { parts: vec![update], at: update, drafts, moves: Vec::new() })?;
        }
    }
    Some(())
}
