//! Fuses im2col, its matmul with the weights, and the copy and the bias after that into a convolution.

use super::*;

/// The patches are the weights of `matmul`, so that each of its rows is a plane of the result.
pub fn fuse(flow: &mut Flow, matmul: NodeId) -> Option<()> {
    let [patches, weights] = Some(&flow[matmul]).filter(|node| node.op() == Op::MatMul)?.inputs[..] else {
        return None;
    };
    let im2col = flow.producer_of(&patches).filter(|&node| flow.sole_reader(node) == Some(matmul))?;
    let Op::Unfold(Unfold { window, space: Space::Plane, to }) = flow[im2col].op() else { return None };
    let (x, [k, width, height, images]) = (flow[im2col].inputs[0], flow[im2col].output().desc.shape());
    let (outputs, pixels) = (weights.desc.rows(), width * height);
    // A convolution may round its images to the type of its weights.
    let keeps_precision = to == DType::F16 || weights.desc.dtype() == DType::F32;
    if patches.desc.shape() != [k, pixels * images, 1, 1] || !keeps_precision {
        return None;
    }

    let (mut parts, shape) = (vec![im2col, matmul], [width, height, outputs, images]);
    let planes = flow[matmul].output();
    let by_image = planes.reshaped(&[width, height, images, outputs])?.permuted([0, 1, 3, 2]);
    match flow.copy_of(matmul, &by_image) {
        Some(copy) => parts.push(copy),
        None if images == 1 => {}
        None => return None,
    }
    let [taps_across, taps_down, _] = window.size.map(|taps| taps as usize);
    let mut inputs = vec![weights.reshaped(&[taps_across, taps_down, x.desc.shape()[2], outputs])?, x];
    if let Some((sum, bias)) = flow.binary_consumer(flow.last_of(&parts), Function::Add)
        && flow[sum].output().desc.shape() == shape
        && bias.desc.shape() == [1, 1, outputs, 1]
        && bias.desc.is_contiguous()
    {
        parts.push(sum);
        inputs.push(bias);
    }
    let op = Op::Convolution(Convolution { window, bias: inputs.len() > 2 });
    let new_node = NewNode::new(op, inputs, flow[flow.last_of(&parts)].output().reshaped(&shape)?)?;
    flow.replace(parts, new_node)
}
