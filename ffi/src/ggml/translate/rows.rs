//! Norms, sums, softmax and sorting.

use gyre_ops::{Op, Reduction, Refusal, SoftMax};

use super::Node;

pub fn rms_norm(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    Ok(Op::Reduce(Reduction::RmsNorm { epsilon: node.float(0) }))
}

pub fn norm(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    Ok(Op::Reduce(Reduction::LayerNorm { epsilon: node.float(0) }))
}

pub fn sum_rows(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    Ok(Op::Reduce(Reduction::Sum))
}

pub fn soft_max(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the logits")?;
    let [mask, sinks] = [1, 2].map(|index| node.optional_input(index).is_some());
    Ok(Op::Reduce(Reduction::SoftMax(SoftMax { scale: node.float(0), max_bias: node.float(1), mask, sinks })))
}

pub fn argsort(node: &mut Node) -> Result<Op, Refusal> {
    let count = node.input(0, "the input")?.desc()?.width();
    Ok(Op::ArgSort { descending: node.flag(0, "the order")?, count })
}

/// ggml leaves the order of the result open.
pub fn top_k(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    Ok(Op::ArgSort { descending: true, count: node.result().desc()?.width() })
}
