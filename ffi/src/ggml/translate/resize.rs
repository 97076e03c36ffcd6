//! The ops that pad, roll and resample.

use std::array;

use super::*;

pub const OPS: Ops =
    &[("PAD", pad), ("PAD_REFLECT_1D", pad_reflect_1d), ("ROLL", roll), ("UPSCALE", upscale)];

fn pad(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    // The result's shape tells what follows the input.
    let start = array::from_fn(|axis| [0, 1].map(|side| node.integer(2 * axis + side))[0]);
    let wraps = node.flag(8, "whether it is circular")?;
    let sampling = if wraps { Sampling::Wrapped(start) } else { Sampling::Padded(start) };
    Ok(Op::Resize(Resize { shape: node.result().shape(), sampling }))
}

fn pad_reflect_1d(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    let [before, _] = [0, 1].map(|side| node.integer(side));
    Ok(Op::Resize(Resize { shape: node.result().shape(), sampling: Sampling::Reflected([before, 0, 0, 0]) }))
}

fn roll(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    let sampling = Sampling::Wrapped(array::from_fn(|axis| node.integer(axis)));
    Ok(Op::Resize(Resize { shape: node.result().shape(), sampling }))
}

fn upscale(node: &mut Node) -> Result<Op, Refusal> {
    // `ggml_scale_flag`, above a byte of `ggml_scale_mode`.
    const ALIGN_CORNERS: i32 = 1 << 8;
    const ANTIALIAS: i32 = 1 << 9;
    node.input(0, "the input")?;
    let flags = node.integer(0);
    let (align_corners, antialias) = (flags & ALIGN_CORNERS != 0, flags & ANTIALIAS != 0);
    let sampling = match (flags & !(ALIGN_CORNERS | ANTIALIAS), align_corners, antialias) {
        (0, false, false) => Sampling::Nearest,
        (1, ..) => Sampling::Bilinear { align_corners, antialias },
        (2, _, false) => Sampling::Bicubic { align_corners },
        _ => return Err(Refusal::parameter("the interpolation", "one that gyre knows", flags)),
    };
    Ok(Op::Resize(Resize { shape: node.result().shape(), sampling }))
}
