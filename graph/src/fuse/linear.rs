//! Fuses matmuls that share their activations with the norm before them and the bias, residual or GLU after them.

use gyre_ops::linear::{Clamp, Epilogue, Inputs};

use super::*;

/// Up to this many rows, doing a norm once for each layer that needs it costs less than a launch for it.
const MAX_REPEATED_NORM_ROWS: usize = 16;
/// Up to this many rows, one launch for several INT8 matmuls saves more than packing their activations in the pointwise
/// expression that makes them.
const MAX_LAUNCH_BOUND_ROWS: usize = 64;

/// The operands of a matmul that can be part of a layer.
struct Matmul<'a> {
    /// The layer that is this matmul alone.
    plain: Linear,
    inputs: Inputs<'a, Access>,
    /// An INT8 matmul may have one of its own.
    bias: Option<Access>,
}

impl<'a> Matmul<'a> {
    fn of(flow: &'a Flow, node: NodeId) -> Option<Self> {
        let (plain, all) = (Linear::of_matmul(flow[node].op())?, &flow[node].inputs);
        let (inputs, bias) =
            all.split_at(2 + usize::from(plain.experts) + usize::from(plain.convrot.is_some()));
        Some(Self { plain, inputs: plain.inputs(inputs).ok()?, bias: bias.first().copied() })
    }

    fn is_sibling_of(&self, other: &Self) -> bool {
        let shared = |it: &Self| (it.plain, *it.inputs.activations, it.inputs.expert_ids.copied());
        shared(self) == shared(other)
    }
}

/// A matmul, and the addition of its bias if it has one.
#[derive(Clone, Copy)]
struct Branch {
    matmul: NodeId,
    last: NodeId,
    bias: Option<Access>,
    /// With ConvRot.
    scales: Option<Access>,
}

impl Branch {
    fn of(flow: &Flow, matmul: NodeId, operands: &Matmul) -> Self {
        // With one row, a residual has a bias's shape. Only a bias comes from outside.
        let is_constant = |(_, other): &(_, Access)| flow[other.value].producer.is_none();
        let sum = bias_sum(flow, matmul, operands).filter(is_constant).filter(|_| operands.bias.is_none());
        let (last, bias) = sum.map_or((matmul, operands.bias), |(node, bias)| (node, Some(bias)));
        Self { matmul, last, bias, scales: operands.inputs.scales.first().copied() }
    }
}

/// The node that adds a bias to the result of `matmul`, and that bias.
fn bias_sum(flow: &Flow, matmul: NodeId, operands: &Matmul) -> Option<(NodeId, Access)> {
    let [_, n, experts, _] = operands.inputs.weights[0].desc.shape();
    let Some(ids) = operands.inputs.expert_ids else {
        return flow.binary_consumer(matmul, Function::Add).filter(|(_, bias)| bias.is_vector(n));
    };
    let sum = flow.sole_reader(matmul).filter(|&sum| flow[sum].op() == Op::AddRows)?;
    let [x, table, rows] = flow[sum].inputs[..] else { return None };
    let fits = operands.plain.convrot.is_none()
        && x.is_like(&flow[matmul].output())
        && x.desc.shape() == flow[matmul].output().desc.shape()
        && rows.is_like(ids)
        && flow[sum].output().desc.has_layout_of(&x.desc)
        && table.desc.has_layout_of(&TensorDesc::contiguous(DType::F32, &[n, experts]).ok()?);
    fits.then_some((sum, table))
}

/// What follows the branches of a layer.
#[derive(Clone, Copy)]
struct Tail {
    epilogue: Epilogue,
    clamp: Option<Clamp>,
    node: Option<NodeId>,
    residual: Option<Access>,
}

impl Tail {
    fn new(epilogue: Epilogue, node: Option<NodeId>) -> Self {
        Self { epilogue, clamp: None, node, residual: None }
    }
}

pub fn fuse(flow: &mut Flow, node: NodeId) -> Option<()> {
    let matmul = Matmul::of(flow, node)?;
    let (x, first) = (flow[node].inputs[1], Branch::of(flow, node, &matmul));
    // What is left of a dense INT8 layer goes to `packing`, whose result a pointwise expression can make, and to
    // `epilogue`. Only with one row does a layer pack its activations without a launch.
    let can_be_packed = matmul.plain.convrot.is_some() && !matmul.plain.experts && x.desc.rows() > 1;
    let follows_expression = flow[x.value].producer.is_some_and(|it| pointwise::is_expressible(&flow[it]))
        && flow.weighted_norm(&x).is_none();
    if can_be_packed && follows_expression && x.desc.rows() > MAX_LAUNCH_BOUND_ROWS {
        return None;
    }
    let sibling = |&other: &NodeId| {
        let operands = Matmul::of(flow, other).filter(|it| it.is_sibling_of(&matmul))?;
        (flow[other].position > flow[node].position).then(|| Branch::of(flow, other, &operands))
    };
    let siblings = flow[x.value].readers.iter().filter_map(sibling);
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
        if replace(flow, &siblings[..count], Tail::new(Epilogue::Stacked(count as u8), None)).is_some() {
            return Some(());
        }
    }
    if can_be_packed {
        return None;
    }
    let residual = flow.binary_consumer(first.last, Function::Add);
    let residual = residual.and_then(|(sum, other)| {
        replace(flow, &[first], Tail { residual: Some(other), ..Tail::new(Epilogue::Residual, Some(sum)) })
    });
    residual.or_else(|| replace(flow, &[first], Tail::new(Epilogue::Single, None)))
}

/// The two branches as gate and up, if one GLU takes them.
fn gated(flow: &Flow, a: Branch, b: Branch) -> Option<([Branch; 2], Tail)> {
    let glu = flow.sole_reader(a.last).filter(|&glu| flow.sole_reader(b.last) == Some(glu))?;
    let (unary, clamp) = match flow[glu].op() {
        Op::Map(Function::Gated(unary)) => (unary, None),
        Op::Map(Function::ClampedSwiGlu { sharpness, limit, offset }) => {
            (Unary::Silu, Some(Clamp { sharpness, limit, offset }))
        }
        _ => return None,
    };
    let feeds = |branches: &[Branch; 2]| {
        branches
            .iter()
            .zip(&flow[glu].inputs)
            .all(|(branch, input)| flow[branch.last].output().is_like(input))
    };
    Some((
        [[a, b], [b, a]].into_iter().find(feeds)?,
        Tail { clamp, ..Tail::new(Epilogue::Gated(unary), Some(glu)) },
    ))
}

fn replace(flow: &mut Flow, branches: &[Branch], tail: Tail) -> Option<()> {
    let Tail { epilogue, clamp, node: last, residual } = tail;
    let first = branches[0].matmul;
    let Matmul { plain, inputs, .. } = Matmul::of(flow, first)?;
    let (x, ids) = (*inputs.activations, inputs.expert_ids.copied());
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
            clamp,
            ..plain
        };
        // Even a plain layer keeps `packing` from splitting a dense INT8 matmul in two.
        if layer == plain && (plain.experts || plain.convrot.is_none()) {
            break;
        }
        let Some(activations) = as_operand(norm.map_or(x, |norm| norm.x), x.desc) else { continue };
        let mut inputs: Vec<Access> = branches.iter().map(|branch| flow[branch.matmul].inputs[0]).collect();
        inputs.extend([Some(activations), norm.map(|norm| norm.weights)].into_iter().flatten());
        inputs.extend(branches.iter().filter_map(|branch| branch.bias).chain(residual).chain(ids));
        inputs.extend(branches.iter().filter_map(|branch| branch.scales));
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
