//! Ops that work value by value.

use gyre_ops::{Op, Refusal};

use super::{Node, unsupported};

pub fn scale(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    Ok(Op::Scale { factor: node.float(0), offset: node.float(1) })
}

pub fn glu(node: &mut Node) -> Result<Op, Refusal> {
    let op = match node.variant() {
        "SWIGLU" => Op::SwiGlu,
        other => return Err(unsupported(other)),
    };
    node.input(0, "the gate")?;
    node.input(1, "the gated half")?;
    Ok(op)
}
