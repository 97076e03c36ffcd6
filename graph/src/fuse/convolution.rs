//! Fuses im2col, its matmul with the weights, and the copy after that into a convolution of planes or volumes.

use gyre_ops::FusedConvolution;
use gyre_ops::convolution::Patches;

use super::*;

/// The patches are the weights of `matmul`, so that each of its rows is a channel of the result.
pub fn fuse(flow: &mut Flow, matmul: NodeId) -> Option<()> {
    let [rows, weights] = Some(&flow[matmul]).filter(|node| node.op() == Op::MatMul)?.inputs[..] else {
        return None;
    };
    let im2col = flow.producer_of(&rows).filter(|&node| flow.sole_reader(node) == Some(matmul))?;
    let Op::Unfold(Unfold { window, space, to }) = flow[im2col].op() else { return None };
    let x = flow[im2col].inputs[0];
    let patches @ Patches { places: [width, height, depth], channels, images, .. } =
        Patches::new(window, space, &x.desc).ok()?;
    // A convolution may round its images to the type of its weights.
    let keeps_precision = to == DType::F16 || weights.desc.dtype() == DType::F32;
    if rows.desc.shape() != [patches.k(), patches.per_image() * images, 1, 1] || !keeps_precision {
        return None;
    }

    let (outputs, [across, down, deep]) = (weights.desc.rows(), window.size.map(|taps| taps as usize));
    let (filters, image, shape) = match space {
        Space::Line => return None,
        Space::Plane => {
            ([across, down, channels, outputs], [width, height], [width, height, outputs, images])
        }
        Space::Volume { .. } => (
            [across, down, deep, channels * outputs],
            [width * height, depth],
            [width, height, depth, outputs * images],
        ),
    };
    let mut parts = vec![im2col, matmul];
    let by_image =
        flow[matmul].output().reshaped(&[image[0], image[1], images, outputs])?.permuted([0, 1, 3, 2]);
    match flow.copy_of(matmul, &by_image) {
        Some(copy) => parts.push(copy),
        None if images == 1 => {}
        None => return None,
    }
    let op = FusedConvolution::plain(window, space, false).op();
    let output = flow[flow.last_of(&parts)].output().reshaped(&shape)?;
    flow.replace(parts, NewNode::new(op, vec![weights.reshaped(&filters)?, x], output)?)
}
