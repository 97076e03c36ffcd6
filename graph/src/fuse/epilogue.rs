//! Moves a scale, a bias, a gate and a residual into the epilogue of the INT8 matmul before them.

use super::*;

pub fn fuse(flow: &mut Flow, node: NodeId) -> Option<()> {
    let (mut epilogue, mut parts, mut inputs) =
        (Int8Epilogue::after(flow[node].op())?, vec![node], flow[node].inputs.clone());
    let result = flow[node].output();
    if let Some(reader) = flow.sole_reader(node)
        && let Op::Map(Function::Scale { factor, offset: 0.0 }) = flow[reader].op()
        && flow[reader].inputs[0].is_like(&result)
        && flow[reader].output().desc.has_layout_of(&result.desc)
    {
        epilogue.factor = Some(factor);
        parts.push(reader);
    }
    let mut take = |function, fits: &dyn Fn(&Access) -> bool| {
        let found = flow.binary_consumer(flow.last_of(&parts), function).filter(|(_, other)| fits(other));
        found.map(|(reader, other)| (parts.push(reader), inputs.push(other))).is_some()
    };
    let is_for_columns = |other: &Access| other.is_vector(result.desc.width());
    let is_whole = |other: &Access| other.desc.has_layout_of(&result.desc);
    epilogue.shift = take(Function::Add, &is_for_columns);
    epilogue.gate = take(Function::Mul, &is_for_columns);
    epilogue.residual = take(Function::Add, &is_whole);
    let output =
        flow[flow.last_of(&parts)].output().reshaped(&result.desc.shape()).filter(|_| parts.len() > 1)?;
    flow.replace(parts, NewNode::new(Op::Int8Epilogue(epilogue), inputs, output)?)
}
