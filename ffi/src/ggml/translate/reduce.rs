//! Norms, sums, softmax and sorting.

use gyre_ops::{Op, Reduction, Refusal, SoftMax};

use super::{Node, Ops};

pub const OPS: Ops = &[
    ("ARGMAX", argmax),
    ("ARGSORT", argsort),
    ("CUMSUM", |node| plain(node, Reduction::CumSum)),
    ("L2_NORM", l2_norm),
    ("MEAN", |node| plain(node, Reduction::Mean)),
    ("NORM", norm),
    ("RMS_NORM", rms_norm),
    ("SOFT_MAX", soft_max),
    ("SUM", |node| plain(node, Reduction::Total)),
    ("SUM_ROWS", |node| plain(node, Reduction::Sum)),
    ("TOP_K", top_k),
];

fn rms_norm(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    Ok(Op::Reduce(Reduction::RmsNorm { epsilon: node.float(0) }))
}

fn norm(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    Ok(Op::Reduce(Reduction::LayerNorm { epsilon: node.float(0) }))
}

fn l2_norm(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    Ok(Op::Reduce(Reduction::L2Norm { epsilon: node.float(0) }))
}

/// A reduction that has no parameters.
fn plain(node: &mut Node, reduction: Reduction) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    Ok(Op::Reduce(reduction))
}

fn soft_max(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the logits")?;
    let [mask, sinks] = [1, 2].map(|index| node.optional_input(index).is_some());
    Ok(Op::Reduce(Reduction::SoftMax(SoftMax { scale: node.float(0), max_bias: node.float(1), mask, sinks })))
}

fn argmax(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    Ok(Op::ArgMax)
}

fn argsort(node: &mut Node) -> Result<Op, Refusal> {
    let count = node.input(0, "the input")?.desc()?.width();
    Ok(Op::ArgSort { descending: node.flag(0, "the order")?, count })
}

/// ggml leaves the order of the result open.
fn top_k(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    Ok(Op::ArgSort { descending: true, count: node.result().desc()?.width() })
}
