//! Fuses matmuls that share their activations with the norm before them and the bias, residual or GLU after them.

use gyre_ops::linear::Epilogue;

use super::*;

/// Up to this many rows, doing a norm once for each layer that needs it costs less than a launch for it.
const MAX_REPEATED_NORM_ROWS: usize = 16;

/// A matmul, and the addition of its bias if it has one.
#[derive(Clone, Copy)]
struct Branch {
    matmul: NodeId,
    last: NodeId,
    bias: Option<Access>,
}

impl Branch {
    fn of(flow: &Flow, matmul: NodeId) -> Self {
        let is_bias = |(_, other): &(_, Access)| other.is_vector(flow[matmul].inputs[0].desc.shape()[1]);
        // With one row, a residual has a bias's shape. Only a bias comes from outside.
        let is_constant = |(_, other): &(_, Access)| flow[other.value].producer.is_none();
        let sum = flow.binary_consumer(matmul, Function::Add).filter(is_bias).filter(is_constant);
        let sum = sum.filter(|_| flow[matmul].op() == Op::MatMul);
        Self { matmul, last: sum.map_or(matmul, |(node, _)| node), bias: sum.map(|(_, bias)| bias) }
    }
}

/// What follows the branches of a layer: the epilogue, its node and the residual.
type Tail = (Epilogue, Option<NodeId>, Option<Access>);

pub fn fuse(flow: &mut Flow, node: NodeId) -> Option<()> {
    let op @ (Op::MatMul | Op::MatMulId) = flow[node].op() else { return None };
    let (x, first) = (flow[node].inputs[1], Branch::of(flow, node));
    let is_sibling = |&other: &NodeId| {
        flow[other].op() == op
            && flow[other].position > flow[node].position
            && flow[other].inputs[1..] == flow[node].inputs[1..]
    };
    let siblings =
        flow[x.value].readers.iter().copied().filter(is_sibling).map(|other| Branch::of(flow, other));
    let mut siblings: Vec<Branch> =
        siblings.filter(|other| other.bias.is_some() == first.bias.is_some()).collect();
    siblings.sort_unstable_by_key(|branch| flow[branch.matmul].position);

    if let Some((branches, tail)) = siblings.iter().find_map(|&other| gated(flow, first, other))
        && replace(flow, &branches, tail).is_some()
    {
        return Some(());
    }
    siblings.insert(0, first);
    for count in (2..=siblings.len().min(Linear::MAX_MATRICES)).rev() {
        if replace(flow, &siblings[..count], (Epilogue::Stacked(count as u8), None, None)).is_some() {
            return Some(());
        }
    }
    let residual = flow.binary_consumer(first.last, Function::Add);
    let residual = residual
        .and_then(|(sum, other)| replace(flow, &[first], (Epilogue::Residual, Some(sum), Some(other))));
    residual.or_else(|| replace(flow, &[first], (Epilogue::Single, None, None)))
}

/// The two branches as gate and up, if one GLU takes them.
fn gated(flow: &Flow, a: Branch, b: Branch) -> Option<([Branch; 2], Tail)> {
    let glu = flow.sole_reader(a.last).filter(|&glu| flow.sole_reader(b.last) == Some(glu))?;
    let Op::Map(Function::Gated(unary)) = flow[glu].op() else { return None };
    let feeds = |branches: &[Branch; 2]| {
        branches
            .iter()
            .zip(&flow[glu].inputs)
            .all(|(branch, input)| flow[branch.last].output().is_like(input))
    };
    Some(([[a, b], [b, a]].into_iter().find(feeds)?, (Epilogue::Gated(unary), Some(glu), None)))
}

fn replace(flow: &mut Flow, branches: &[Branch], (epilogue, last, residual): Tail) -> Option<()> {
    let first = branches[0].matmul;
    let (x, ids) = (flow[first].inputs[1], flow[first].inputs.get(2).copied());
    // A dense layer has rows alone, and an MoE layer keeps its axes.
    let as_operand = |access: Access, like: TensorDesc| match ids {
        Some(_) => Some(access)
            .filter(|access| access.desc.shape() == like.shape())
            .or(access.reshaped(&like.shape())),
        None if access.desc.shape() == [like.width(), like.rows(), 1, 1] => Some(access),
        None => access.reshaped(&[like.width(), like.rows()]),
    };
    let result = flow[first].output().desc;
    let mut parts: Vec<NodeId> =
        branches.iter().flat_map(|branch| [branch.matmul, branch.last]).chain(last).collect();
    let (mut at, mut moves) = (flow.last_of(&parts), Vec::new());
    let output = if let Epilogue::Stacked(_) = epilogue {
        let results: Vec<Access> = branches.iter().map(|branch| flow[branch.last].output()).collect();
        let values = results.iter().map(|result| result.desc.values()).sum();
        let stack = flow.temporary(TensorDesc::contiguous(DType::F32, &[values]).ok()?);
        let mut offset = 0;
        for result in results {
            moves.push((result.value, stack.value, offset));
            offset += result.desc.span();
        }
        at = first;
        stack
    } else {
        as_operand(flow[at].output(), result)?
    };
    let residual = match residual {
        Some(residual) => Some(as_operand(residual, result)?),
        None => None,
    };

    let is_needed_here_alone = flow[x.value].readers.iter().all(|reader| parts.contains(reader));
    let is_decode = x.desc.rows() <= MAX_REPEATED_NORM_ROWS;
    let norm =
        flow.weighted_norm(&x).filter(|_| !flow[x.value].is_pinned && (is_needed_here_alone || is_decode));
    for norm in norm.iter().map(Some).chain([None]) {
        let layer = Linear {
            norm: norm.map(|it| it.epsilon),
            bias: branches[0].bias.is_some(),
            epilogue,
            experts: ids.is_some(),
        };
        if layer == (Linear { experts: layer.experts, ..Linear::PLAIN }) {
            break;
        }
        let Some(activations) = as_operand(norm.map_or(x, |norm| norm.x), x.desc) else { continue };
        let mut inputs: Vec<Access> = branches.iter().map(|branch| flow[branch.matmul].inputs[0]).collect();
        inputs.extend([Some(activations), norm.map(|norm| norm.weights)].into_iter().flatten());
        inputs.extend(branches.iter().filter_map(|branch| branch.bias).chain(residual).chain(ids));
        let own_parts = parts.len();
        parts.extend(norm.iter().flat_map(|norm| norm.nodes));
        let done = NewNode::new(Op::Linear(layer), inputs, output).and_then(|new_node| {
            flow.rewrite(Rewrite {
                parts: parts.clone(),
                at,
                new_nodes: vec![new_node],
                moves: moves.clone(),
            })
        });
        if done.is_some() {
            return done;
        }
        parts.truncate(own_parts);
    }
    None
}
