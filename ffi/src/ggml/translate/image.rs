//! Convolution and the other ops on images.

use std::array;

use gyre_ops::Pooling;

use super::*;

pub const OPS: Ops = &[
    ("COL2IM_1D", col2im_1d),
    ("CONV_2D", conv_2d),
    ("CONV_2D_DW", conv_2d_dw),
    ("CONV_3D", conv_3d),
    ("CONV_TRANSPOSE_1D", conv_transpose_1d),
    ("CONV_TRANSPOSE_2D", conv_transpose_2d),
    ("GROUP_NORM", group_norm),
    ("IM2COL", im2col),
    ("IM2COL_3D", im2col),
    ("POOL_1D", pool),
    ("POOL_2D", pool),
    ("TIMESTEP_EMBEDDING", timestep_embedding),
];

/// The first parameters are `stored` strides, as many paddings and as many dilations, of which `axes` count.
fn window(node: &mut Node, stored: usize, axes: usize) -> Result<Window, Refusal> {
    let kernel =
        node.result().source(0).ok_or(Refusal::Layout { operand: "the kernel", required: "given" })?;
    let settings: Vec<u32> = (0..3 * stored).map(|index| node.integer(index).cast_unsigned()).collect();
    let mut window = Window::new([1; 3]);
    for axis in 0..axes {
        window.size[axis] = kernel.shape()[axis].try_into().unwrap_or(u32::MAX);
        [window.stride[axis], window.padding[axis], window.dilation[axis]] =
            array::from_fn(|kind| settings[kind * stored + axis]);
    }
    Ok(window)
}

fn im2col(node: &mut Node) -> Result<Op, Refusal> {
    // Only the kernel's size counts.
    node.skip_source(0);
    node.input(1, "the input")?;
    let (space, window) = if node.result().op() == "IM2COL_3D" {
        (Space::Volume { channels: node.integer(9).cast_unsigned() }, window(node, 3, 3)?)
    } else if node.flag(6, "whether it has two dimensions")? {
        (Space::Plane, window(node, 2, 2)?)
    } else {
        // ggml still subtracts it from the one row's number, and then reads zeros.
        node.allow(3, "the padding of an axis that it lacks", &[])?;
        (Space::Line, window(node, 2, 1)?)
    };
    Ok(Op::Unfold(Unfold { window, space, to: node.result().dtype()? }))
}

fn conv_2d(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the weights", "the images"])?;
    Ok(Op::Convolution(Convolution { window: window(node, 2, 2)?, bias: false }))
}

fn conv_2d_dw(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the weights", "the images"])?;
    Ok(Op::DepthwiseConvolution { window: window(node, 2, 2)? })
}

fn conv_3d(node: &mut Node) -> Result<Op, Refusal> {
    let found = [node.input(0, "the weights")?, node.input(1, "the images")?].map(|input| input.shape()[3]);
    let [channels, images, outputs] = [9, 10, 11].map(|index| node.integer(index).cast_unsigned());
    let agree = [outputs, images].map(|count| count as usize * channels as usize) == found;
    Refusal::check_layout(agree, "the weights and the images", "as many as the parameters say")?;
    Ok(Op::Convolution3d { window: window(node, 3, 3)?, channels, bias: false })
}

fn conv_transpose_1d(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the weights", "the images"])?;
    node.allow(1, "the padding", &[])?;
    node.allow(2, "the dilation", &[1])?;
    Ok(Op::TransposedConvolution { space: Space::Line, stride: [node.integer(0).cast_unsigned(), 1] })
}

fn conv_transpose_2d(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the weights", "the images"])?;
    Ok(Op::TransposedConvolution { space: Space::Plane, stride: [node.integer(0).cast_unsigned(); 2] })
}

fn col2im_1d(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the patches")?;
    let [stride, channels, padding] = [0, 1, 2].map(|index| node.integer(index).cast_unsigned() as usize);
    Ok(Op::FoldLine { channels, stride, padding })
}

fn pool(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the images")?;
    // ggml's means differ in how they count padding.
    let (axes, mean) =
        if node.result().op() == "POOL_1D" { (1, Pooling::MeanInside) } else { (2, Pooling::Mean) };
    let pooling = if node.flag(0, "the kind of pooling")? { mean } else { Pooling::Max };
    let mut window = Window::new([1; 3]);
    for axis in 0..axes {
        [window.size[axis], window.stride[axis], window.padding[axis]] =
            array::from_fn(|kind| node.integer(1 + kind * axes + axis).cast_unsigned());
    }
    Ok(Op::Pool { window, pooling })
}

fn group_norm(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the input")?;
    Ok(Op::GroupNorm(GroupNorm { groups: node.integer(0).max(0) as usize, epsilon: node.float(1) }))
}

fn timestep_embedding(node: &mut Node) -> Result<Op, Refusal> {
    node.input(0, "the timesteps")?;
    let [width, max_period] = [0, 1].map(|index| node.integer(index).max(0).cast_unsigned());
    Ok(Op::Timesteps(Timesteps { width, max_period }))
}
