//! The ops that pad and resample.

use std::array;

use super::*;

pub const OPS: Ops = &[("PAD", pad), ("UPSCALE", upscale)];

fn pad(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    // The result's shape tells what follows the input.
    let start = array::from_fn(|axis| [0, 1].map(|side| node.integer(2 * axis + side))[0]);
    let wraps = node.flag(8, "whether it is circular")?;
    let sampling = if wraps { Sampling::Wrapped(start) } else { Sampling::Padded(start) };
    Ok(Op::Resize(Resize { shape: node.result().shape(), sampling }))
}

fn upscale(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    // Mode 0 takes the nearest value.
    node.allow(0, "the interpolation", &[])?;
    Ok(Op::Resize(Resize { shape: node.result().shape(), sampling: Sampling::Nearest }))
}
