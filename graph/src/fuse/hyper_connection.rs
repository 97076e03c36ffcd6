//! Fuses the update of residual streams, where a host makes each stream apart and concatenates them.

use super::*;

const JOIN: Op = Op::Concat { axis: 1 };

/// `last` joins the last stream to the others. Each is `stream + x * weight`, with one weight for each token.
pub fn fuse(flow: &mut Flow, last: NodeId) -> Option<()> {
    let is_join = |node: &NodeId| flow[*node].op() == JOIN;
    if !is_join(&last) || flow.sole_reader(last).is_some_and(|reader| is_join(&reader)) {
        return None;
    }
    let (result, mut rest) = (flow[last].output(), flow[last].output());
    let (mut parts, mut sums) = (Vec::new(), Vec::new());
    while let Some(join) = flow.producer_of(&rest).filter(is_join) {
        parts.push(join);
        sums.push(flow[join].inputs[1]);
        rest = flow[join].inputs[0];
    }
    sums.push(rest);

    let [width, count, tokens, _] = result.desc.shape();
    let (mut xs, mut streams, mut weights) = (Vec::new(), Vec::new(), Vec::new());
    for sum in sums.iter().rev() {
        let (add, [stream, product]) = operands(flow, sum, Function::Add)?;
        let (mul, [x, weight]) = operands(flow, &product, Function::Mul)?;
        let fits = sum.desc.shape() == [width, 1, tokens, 1] && product.desc.shape() == [width, tokens, 1, 1];
        fits.then_some(())?;
        parts.extend([add, mul]);
        xs.push(x);
        streams.push(stream);
        weights.push(weight);
    }
    xs.iter().all(|x| *x == xs[0]).then_some(())?;
    let weights = stacked(&weights, [1, count, tokens, 1])?.permuted([1, 2, 0, 3]);
    let inputs = vec![xs[0], stacked(&streams, [width, count, tokens, 1])?, weights];
    flow.replace(parts, NewNode::new(Op::HcPost, inputs, result)?)
}

/// The node that makes `access` with the binary `function`, and its operands.
fn operands(flow: &Flow, access: &Access, function: Function) -> Option<(NodeId, [Access; 2])> {
    let node = flow.producer_of(access).filter(|&node| flow[node].op() == Op::Map(function))?;
    let is_plain = access.desc.dtype() == DType::F32 && access.desc.is_contiguous();
    is_plain.then_some((node, flow[node].inputs[..].try_into().ok()?))
}

/// The view of this shape whose slices along the second axis are `matrices`, if they are evenly spaced in one value.
fn stacked(matrices: &[Access], shape @ [width, _, tokens, _]: [usize; 4]) -> Option<Access> {
    let (first, [across, down, ..]) = (matrices[0], matrices[0].desc.strides());
    let step = matrices[1].offset.checked_sub(first.offset)?;
    let follows = |(index, matrix): (usize, &Access)| {
        (matrix.value, matrix.offset) == (first.value, first.offset + index * step)
            && matrix.desc.shape() == [width, tokens, 1, 1]
            && (matrix.desc.dtype(), &matrix.desc.strides()[..2]) == (DType::F32, &[across, down][..])
    };
    let desc =
        TensorDesc::strided(DType::F32, shape, [across, step, down, 0], first.desc.alignment()).ok()?;
    matrices.iter().enumerate().all(follows).then_some(Access { desc, ..first })
}
