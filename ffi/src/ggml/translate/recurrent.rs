//! The ops of recurrent layers.

use gyre_ops::recurrent::{Recurrence, SsmConv, UpdateRule};

use super::*;

pub const OPS: Ops = &[
    ("GATED_DELTA_NET", gated_delta_net),
    ("GATED_LINEAR_ATTN", gated_linear_attention),
    ("RWKV_WKV6", |node| recurrence(node, UpdateRule::Rwkv6, 1, &[2, 0, 1, 4, 3, 5])),
    ("RWKV_WKV7", |node| recurrence(node, UpdateRule::Rwkv7, 1, &[0, 2, 3, 1, 4, 5, 6])),
    ("SSM_CONV", ssm_conv),
    ("SSM_SCAN", ssm_scan),
];

fn gated_delta_net(node: &mut Node) -> Result<Op, Refusal> {
    // Earlier hosts have no parameter, and keep one state.
    let snapshots = node.integer(0).cast_unsigned().max(1);
    let op = recurrence(node, UpdateRule::GatedDelta, snapshots, &[0, 1, 2, 3, 4, 5])?;
    // Some of them give room for the snapshots in the old states, and order those differently.
    let [values, states] = [2, 5].map(|index| node.result().source(index).map_or([0; 4], |it| it.shape()));
    let is_one_each = states.iter().product::<usize>() == values[0] * values[0] * values[1] * values[3];
    Refusal::check_layout(is_one_each, "the old states", "one for each sequence").map(|()| op)
}

fn ssm_scan(node: &mut Node) -> Result<Op, Refusal> {
    let snapshots = node.integer(0).cast_unsigned().max(1);
    recurrence(node, UpdateRule::Mamba, snapshots, &[5, 4, 1, 2, 3, 0, 6])
}

fn gated_linear_attention(node: &mut Node) -> Result<Op, Refusal> {
    let rule = UpdateRule::GatedLinear { scale: node.float(0) };
    recurrence(node, rule, 1, &[2, 0, 1, 3, 4])
}

fn ssm_conv(node: &mut Node) -> Result<Op, Refusal> {
    node.inputs(&["the input", "the weights"])?;
    Ok(Op::SsmConv(SsmConv::default()))
}

/// `sources` are in the order of the op's inputs. The node's tensor holds the outputs, and then room for every snapshot.
fn recurrence(node: &mut Node, rule: UpdateRule, snapshots: u32, sources: &[usize]) -> Result<Op, Refusal> {
    let inputs = sources.iter().map(|&source| node.input(source, "an operand of the recurrence")?.desc());
    let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
    let op = Op::Recurrence(Recurrence::new(rule, snapshots));
    let [outputs, states] = op.outputs(&inputs, None)?[..] else {
        unreachable!("a recurrence has two outputs")
    };
    // A host that sizes the tensor differently means another layout.
    let all_states = (states.width() * states.shape()[1]).saturating_mul(snapshots as usize);
    let whole = node.result().desc()?;
    let is_known = whole.is_contiguous() && whole.values().checked_sub(outputs.values()) == Some(all_states);
    Refusal::check_layout(is_known, "the result", "the outputs followed by the states")?;
    node.write_part(outputs.shape(), outputs.strides(), 0)?;
    node.write_part(states.shape(), states.strides(), outputs.span())?;
    Ok(op)
}
