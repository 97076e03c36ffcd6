//! Fuses what a recurrent layer does around its convolution and its recurrence: the gather and the store of their
//! states, the norms of the queries and keys, and the gates.

use gyre_ops::recurrent::{KeyNorm, StateCache};
use gyre_ops::{SsmConv, UpdateRule};

use super::*;

pub fn fuse(flow: &mut Flow, node: NodeId) -> Option<()> {
    let steps: &[fn(&mut Flow, NodeId) -> Option<()>] = match flow[node].op() {
        Op::SsmConv(_) => &[conv_epilogue, conv_history],
        Op::Recurrence(_) => &[key_norms, gates, recurrence_cache],
        _ => return None,
    };
    // Each step makes one node, or leaves the flow alone.
    steps.iter().fold(node, |node, step| step(flow, node).map_or(node, |()| flow.newest()));
    Some(())
}

/// The node that makes `access` by applying `op`.
fn made_by(flow: &Flow, access: &Access, op: Op) -> Option<NodeId> {
    flow.producer_of(access).filter(|&node| flow[node].op() == op)
}

fn unary(function: Unary) -> Op {
    Op::Map(Function::Unary(function))
}

fn conv_epilogue(flow: &mut Flow, conv: NodeId) -> Option<()> {
    let (mut parts, mut inputs, result) = (vec![conv], flow[conv].inputs.clone(), flow[conv].output().desc);
    let mut op = SsmConv::default();
    if let Some((sum, bias)) =
        flow.binary_consumer(conv, Function::Add).filter(|(_, it)| it.is_vector(result.width()))
    {
        op.bias = flow[sum].output().desc.width() == result.width();
        parts.extend(op.bias.then_some(sum));
        inputs.extend(op.bias.then_some(bias));
    }
    let last = flow.last_of(&parts);
    let silu = flow
        .sole_reader(last)
        .filter(|&it| made_by(flow, &flow[it].inputs[0], flow[last].op()) == Some(last));
    let silu = silu.filter(|&it| flow[it].op() == unary(Unary::Silu));
    op.silu = silu.is_some();
    parts.extend(silu);
    let output = flow[flow.last_of(&parts)].output().reshaped(&result.shape()).filter(|_| parts.len() > 1)?;
    flow.replace(parts, NewNode::new(Op::SsmConv(op), inputs, output)?)
}

/// The host joins the history to the new tokens, and stores the last tokens of that as the next history.
fn conv_history(flow: &mut Flow, conv: NodeId) -> Option<()> {
    let Op::SsmConv(mut op) = flow[conv].op() else { return None };
    let (joined, output) = (flow[conv].inputs[0], flow[conv].output());
    let concat = made_by(flow, &joined, Op::Concat { axis: 0 })
        .filter(|&it| flow[it].output().desc.shape() == joined.desc.shape())?;
    let [history, x] = flow[concat].inputs[..] else { return None };
    op.has_history = history.desc.width() + 1 == flow[conv].inputs[1].desc.width();
    let inputs = [&[x], &flow[conv].inputs[1..]].concat();
    let mut in_place = |mut op: SsmConv| {
        let (gather, table, rows) = gathered(flow, &history)?;
        let mut readers = flow[joined.value].readers.iter();
        let (store, cache, slots) =
            readers.find_map(|&reader| history_store(flow, reader, &joined, &table))?;
        op.cache = Some((cache, slots));
        let table = flow.state(&table)?;
        let new_node = NewNode::with_outputs(
            Op::SsmConv(op),
            [&inputs[..], &[table, rows]].concat(),
            vec![output, table],
        )?;
        let parts = [store, vec![gather, concat, conv]].concat();
        flow.rewrite(Rewrite { parts, at: conv, new_nodes: vec![new_node], moves: Vec::new() })
    };
    op.has_history.then_some(())?;
    in_place(op).or_else(|| {
        flow.replace(
            vec![concat, conv],
            NewNode::new(Op::SsmConv(op), [&inputs[..], &[history]].concat(), output)?,
        )
    })
}

/// If `store` writes the last histories in `joined` to rows of `table`: its nodes, those rows, and the number of slots.
fn history_store(
    flow: &Flow,
    store: NodeId,
    joined: &Access,
    table: &Access,
) -> Option<(Vec<NodeId>, StateCache, u32)> {
    const VALUE: usize = size_of::<f32>();
    let (read, written) = (flow[store].inputs[0], flow[store].output());
    let ([length, channels, sequences, _], history) = (joined.desc.shape(), read.desc.width());
    let [_, channel, sequence, _] = joined.desc.strides();
    let is_view = |shape, strides, slots: usize| {
        let desc = TensorDesc::strided(DType::F32, shape, strides, 0);
        read.value == joined.value
            && desc.is_ok_and(|desc| desc.has_layout_of(&read.desc))
            && read.offset + (history + slots - 1) * VALUE == length * VALUE
            && history * channels == table.desc.width()
    };
    match flow[store].op() {
        Op::Copy { .. } if is_view([history, channels, sequences, 1], [VALUE, channel, sequence, 0], 1) => {
            Some((vec![store], cache_rows(flow, table, &written, [sequences, 1])?, 1))
        }
        // The windows overlap and come oldest first, so a countdown gives their slots.
        Op::SetRows => {
            let (slots, [_, slot_stride, channel_stride, row_stride]) =
                (read.desc.shape()[1], written.desc.strides());
            let fits =
                is_view([history, slots, channels, sequences], [VALUE, VALUE, channel, sequence], slots)
                    && written.desc.has_contiguous_rows()
                    && channel_stride == history * VALUE
                    && slots <= written.desc.shape()[1];
            let nodes = countdown(flow, &flow[store].inputs[1], slots).filter(|_| fits)?;
            let (shape, strides) =
                ([history * channels, sequences, slots, 1], [VALUE, row_stride, slot_stride, 0]);
            let rows = Access {
                desc: TensorDesc::strided(written.desc.dtype(), shape, strides, 0).ok()?,
                ..written
            };
            Some((
                [&nodes[..], &[store]].concat(),
                cache_rows(flow, table, &rows, [sequences, slots])?,
                slots as u32,
            ))
        }
        _ => None,
    }
}

/// The nodes that make `indices`, if those are the `count` integers from `count - 1` down to 0.
fn countdown(flow: &Flow, indices: &Access, count: usize) -> Option<[NodeId; 3]> {
    let cast = flow[indices.value].producer.filter(|&it| flow[it].op() == Op::Copy { to: DType::I32 })?;
    let all = flow[cast].output().desc.values();
    let scale = made_by(
        flow,
        &flow[cast].inputs[0],
        Op::Map(Function::Scale { factor: -1.0, offset: (all - 1) as f32 }),
    )?;
    let range = made_by(
        flow,
        &flow[scale].inputs[0],
        Op::Map(Function::Arange { start: 0.0, step: 1.0, count: all }),
    )?;
    let is_tail = indices.desc.shape() == [count, 1, 1, 1]
        && indices.desc.is_contiguous()
        && indices.offset + indices.desc.span() == flow[cast].output().desc.span();
    (is_tail && all < 1 << f32::MANTISSA_DIGITS).then_some([range, scale, cast])
}

/// The gather that makes `states`, with its table and its indices.
fn gathered(flow: &Flow, states: &Access) -> Option<(NodeId, Access, Access)> {
    let gather = made_by(flow, states, Op::GetRows)?;
    let [table, rows] = flow[gather].inputs[..] else { return None };
    (table.desc.rows() == table.desc.shape()[1]).then_some((gather, table, rows))
}

/// Which rows of `table` are `written`, if that is a row for each of so many sequences and slots.
fn cache_rows(
    flow: &Flow,
    table: &Access,
    written: &Access,
    [sequences, slots]: [usize; 2],
) -> Option<StateCache> {
    let (row, [_, sequence_stride, slot_stride, _]) = (written.desc.row_bytes(), written.desc.strides());
    let offset = flow.pinned_range(written)?.start.checked_sub(flow.pinned_range(table)?.start)?;
    let slot_stride = if slots > 1 { slot_stride } else { 0 };
    let fits = written.desc.dtype() == DType::F32
        && written.desc.has_contiguous_rows()
        && written.desc.shape()[1..] == [sequences, slots, 1]
        && (sequences == 1 || sequence_stride == row)
        && offset.is_multiple_of(row)
        && slot_stride.is_multiple_of(row);
    fits.then(|| StateCache { first_row: offset / row, slot_rows: slot_stride / row })
}

fn key_norms(flow: &mut Flow, node: NodeId) -> Option<()> {
    let Op::Recurrence(mut op) = flow[node].op() else { return None };
    let norm_before = |access: &Access| {
        let scaling = flow.producer_of(access)?;
        let Op::Map(Function::Scale { factor: scale, offset: 0.0 }) = flow[scaling].op() else { return None };
        let norm = flow.producer_of(&flow[scaling].inputs[0])?;
        let Op::Reduce(Reduction::RmsNorm { epsilon }) = flow[norm].op() else { return None };
        let x = flow[norm].inputs[0];
        (x.desc.shape() == access.desc.shape()).then_some((KeyNorm { epsilon, scale }, x, [norm, scaling]))
    };
    let mut inputs = flow[node].inputs.clone();
    let ((norm, queries, query_nodes), (key_norm, keys, key_nodes)) =
        (norm_before(&inputs[0])?, norm_before(&inputs[1])?);
    op.norm = Some(Some(norm).filter(|&norm| norm == key_norm)?);
    (inputs[0], inputs[1]) = (queries, keys);
    let new_node = NewNode::with_outputs(Op::Recurrence(op), inputs, flow[node].outputs.clone())?;
    flow.replace([&query_nodes[..], &key_nodes, &[node]].concat(), new_node)
}

fn gates(flow: &mut Flow, node: NodeId) -> Option<()> {
    let Op::Recurrence(mut op) = flow[node].op() else { return None };
    let (mut inputs, mut parts) = (flow[node].inputs.clone(), vec![node]);
    let named = op.inputs(&inputs).ok()?;
    let [_, heads, tokens, sequences] = named.values.desc.shape();
    // Each of these nodes works on one value for each head, token and sequence.
    let mut undo = |access: &Access, op: Op| {
        let node = made_by(flow, access, op)?;
        let (x, other) = (flow[node].inputs[0], flow[node].inputs.get(1).copied());
        let x = match x.desc.shape() {
            shape if shape == [1, heads, tokens, sequences] && other.is_none() => x.permuted([1, 2, 3, 0]),
            shape if shape == [heads, tokens, sequences, 1] => x,
            _ => return None,
        };
        parts.push(node);
        (x.desc.dtype() == DType::F32 && other.is_none_or(|it| it.is_vector(heads))).then_some((x, other))
    };
    let [add, multiply] = [Function::Add, Function::Mul].map(Op::Map);
    let fused = match op.rule {
        UpdateRule::GatedDelta => {
            let (step, weights) = undo(&named.gate, multiply)?;
            let sum = undo(&step, unary(Unary::Softplus))?.0;
            let ((gate, bias), (beta, _)) = (undo(&sum, add)?, undo(&named.beta?, unary(Unary::Sigmoid))?);
            [gate, beta].map(|it| it.permuted([3, 0, 1, 2])).into_iter().chain([weights?, bias?]).collect()
        }
        UpdateRule::Mamba => {
            let (dt, bias) = undo(&named.gate, add)?;
            let view = made_by(flow, &dt, Op::Copy { to: DType::F32 })
                .filter(|&copy| flow[copy].inputs[0].desc.shape() == dt.desc.shape());
            parts.extend(view);
            vec![view.map_or(dt, |copy| flow[copy].inputs[0]), named.head_weights?, bias?]
        }
        _ => return None,
    };
    // They take the place of the gate and the input after it.
    inputs.splice(3..5, fused);
    op.computes_gates = true;
    let new_node = NewNode::with_outputs(Op::Recurrence(op), inputs, flow[node].outputs.clone())?;
    flow.replace(parts, new_node)
}

fn recurrence_cache(flow: &mut Flow, node: NodeId) -> Option<()> {
    let Op::Recurrence(mut op) = flow[node].op() else { return None };
    let (named, [output, new_states]) =
        (op.inputs(&flow[node].inputs).ok()?, flow[node].outputs[..].try_into().ok()?);
    let [store] = flow[new_states.value].readers[..] else { return None };
    let [width, sequences, slots, _] = new_states.desc.shape();
    let (gather, table, rows) = match named.rows {
        Some(rows) => (None, named.states, rows),
        None => gathered(flow, &named.states)
            .filter(|(_, table, _)| table.desc.width() == width)
            .map(|(gather, table, rows)| (Some(gather), table, rows))?,
    };
    let is_store = matches!(flow[store].op(), Op::Copy { .. }) && flow[store].inputs[0].is_like(&new_states);
    let written = flow[store].output();
    let written = written.reshaped(&[width, sequences, slots]).unwrap_or(written);
    op.cache = Some(cache_rows(flow, &table, &written, [sequences, slots]).filter(|_| is_store)?);
    let mut inputs = flow[node].inputs.clone();
    inputs.truncate(inputs.len() - 1 - usize::from(named.rows.is_some()));
    let table = flow.state(&table)?;
    inputs.extend([table, rows]);
    let new_node = NewNode::with_outputs(Op::Recurrence(op), inputs, vec![output, table])?;
    let parts = gather.into_iter().chain([node, store]).collect();
    flow.rewrite(Rewrite { parts, at: node, new_nodes: vec![new_node], moves: Vec::new() })
}
