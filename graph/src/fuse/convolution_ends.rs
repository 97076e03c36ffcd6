//! Moves the ops before and after a convolution into it, one at a time, for as long as the device takes them.

use gyre_ops::{FusedConvolution, Resize, Sampling};

use super::*;

/// The index of the images, or of their first part, among a convolution's inputs.
const IMAGES: usize = 1;

/// Takes in a padding with zeros, and the concatenations before that.
pub fn fuse_inputs(flow: &mut Flow, node: NodeId) -> Option<()> {
    let node = padding(flow, node).map_or(node, |()| flow.newest());
    concatenations(flow, node)
}

/// Takes in a bias, a leaky ReLU, a scale and a residual, in that order.
pub fn fuse_epilogue(flow: &mut Flow, mut node: NodeId) -> Option<()> {
    FusedConvolution::of(flow[node].op())?;
    for take in [bias, leaky_relu, scale, residual] {
        let (mut op, mut inputs) = (FusedConvolution::of(flow[node].op())?, flow[node].inputs.clone());
        let Some(reader) = take(flow, node, &mut op, &mut inputs) else { continue };
        let output = flow[reader].output().reshaped(&flow[node].output().desc.shape())?;
        flow.replace(vec![node, reader], NewNode::new(op.op(), inputs, output)?)?;
        node = flow.newest();
    }
    Some(())
}

/// The node that makes `access`, in that very shape.
fn maker_of(flow: &Flow, access: &Access) -> Option<NodeId> {
    flow.producer_of(access).filter(|&node| flow[node].output().desc.shape() == access.desc.shape())
}

fn padding(flow: &mut Flow, node: NodeId) -> Option<()> {
    let (mut op, mut inputs) = (FusedConvolution::of(flow[node].op())?, flow[node].inputs.clone());
    let pad = maker_of(flow, &inputs[IMAGES]).filter(|_| op.parts == 1)?;
    let Op::Resize(Resize { shape, sampling: Sampling::Padded(start) }) = flow[pad].op() else { return None };
    inputs[IMAGES] = flow[pad].inputs[0];
    for axis in 0..4 {
        let before = u32::try_from(start[axis]).ok()?;
        let added = u32::try_from(shape[axis].checked_sub(inputs[IMAGES].desc.shape()[axis])?).ok()?;
        let after = added.checked_sub(before)?;
        if axis < if op.space == Space::Plane { 2 } else { 3 } {
            // What both sides share is the window's own padding, which every device has.
            let shared = before.min(after);
            op.window.padding[axis] += shared;
            op.zeros[axis] = [op.zeros[axis][0] + before - shared, op.zeros[axis][1] + after - shared];
        } else if added > 0 {
            return None;
        }
    }
    flow.replace(vec![pad, node], NewNode::new(op.op(), inputs, flow[node].output())?)
}

/// In a dense block each concatenation also feeds the next. They go with the last convolution that reads them.
fn concatenations(flow: &mut Flow, node: NodeId) -> Option<()> {
    let (mut op, mut inputs) = (FusedConvolution::of(flow[node].op())?, flow[node].inputs.clone());
    let mut parts = vec![node];
    while usize::from(op.parts) < FusedConvolution::MAX_PARTS
        && let Some(concat) = maker_of(flow, &inputs[IMAGES])
        && flow[concat].op() == (Op::Concat { axis: 2 })
    {
        inputs.splice(IMAGES..=IMAGES, flow[concat].inputs.iter().copied());
        op.parts += 1;
        parts.push(concat);
    }
    let new_node = (parts.len() > 1).then(|| NewNode::new(op.op(), inputs, flow[node].output()))??;
    flow.replace(parts, new_node)
}

fn bias(flow: &Flow, node: NodeId, op: &mut FusedConvolution, inputs: &mut Vec<Access>) -> Option<NodeId> {
    let (sum, bias) = flow.binary_consumer(node, Function::Add).filter(|_| !op.bias)?;
    let (shape, filters) = (flow[node].output().desc.shape(), inputs[0].desc.shape()[3]);
    let by_output = match op.space {
        Space::Volume { channels } => [1, 1, 1, filters / channels as usize],
        _ => [1, 1, filters, 1],
    };
    op.bias = true;
    inputs.push(bias);
    let fits = flow[sum].output().desc.shape() == shape && bias.desc.shape() == by_output;
    (fits && bias.desc.is_contiguous()).then_some(sum)
}

/// The sole reader of `node` and its function, if it maps each value of that node in order.
fn map_of(flow: &Flow, node: NodeId) -> Option<(NodeId, Function)> {
    let (reader, result) = (flow.sole_reader(node)?, flow[node].output());
    let Op::Map(function) = flow[reader].op() else { return None };
    let fits =
        flow[reader].inputs[0].is_like(&result) && flow[reader].output().desc.has_layout_of(&result.desc);
    fits.then_some((reader, function))
}

fn leaky_relu(flow: &Flow, node: NodeId, op: &mut FusedConvolution, _: &mut Vec<Access>) -> Option<NodeId> {
    let (reader, Function::LeakyRelu { slope }) = map_of(flow, node)? else { return None };
    op.slope = slope;
    Some(reader)
}

fn scale(flow: &Flow, node: NodeId, op: &mut FusedConvolution, _: &mut Vec<Access>) -> Option<NodeId> {
    let (reader, Function::Scale { factor, offset: 0.0 }) = map_of(flow, node)? else { return None };
    op.factor = factor;
    Some(reader)
}

fn residual(
    flow: &Flow,
    node: NodeId,
    op: &mut FusedConvolution,
    inputs: &mut Vec<Access>,
) -> Option<NodeId> {
    let (sum, residual) = flow.binary_consumer(node, Function::Add)?;
    op.residual = true;
    inputs.push(residual);
    residual.desc.has_layout_of(&flow[node].output().desc).then_some(sum)
}
