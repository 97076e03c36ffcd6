//! The ops of hyper-connections.

use super::*;

pub const OPS: Ops = &[("DSV4_HC_COMB", comb), ("DSV4_HC_POST", post), ("DSV4_HC_PRE", pre)];

fn pre(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the streams", "the weights"])?;
    Ok(Op::HcPre { scale: node.float(0), gated: node.flag(1, "whether it is gated")? })
}

fn comb(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the logits", "the scales", "the biases"])?;
    let found = node.integer(1);
    let iterations =
        found.try_into().map_err(|_| Refusal::parameter("the iterations", "below 65536", found))?;
    Ok(Op::HcComb { epsilon: node.float(0), iterations })
}

fn post(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the layer's output", "the streams", "the weights"])?;
    node.optional_input(3);
    Ok(Op::HcPost)
}
