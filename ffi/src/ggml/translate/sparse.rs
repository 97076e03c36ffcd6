//! The ops that select the keys of sparse attention.

use gyre_ops::TopKMask;

use super::*;

pub const OPS: Ops = &[("LIGHTNING_INDEXER", lightning_indexer), ("TOP_K_MASK", top_k_mask)];

fn lightning_indexer(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the queries", "the keys", "the head weights", "the mask"])?;
    Ok(Op::LightningIndexer)
}

fn top_k_mask(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the mask", "the picks"])?;
    let [scores, blocks, extra] = [2, 3, 4].map(|index| node.optional_input(index).is_some());
    Ok(Op::TopKMask(TopKMask { scores, blocks, extra }))
}
