//! Fuses gate and up with their GLU, where both are INT8 matmuls of the same packed activations.

use gyre_ops::Int8Glu;

use super::*;

pub fn fuse(flow: &mut Flow, glu: NodeId) -> Option<()> {
    let Op::Map(Function::Gated(function)) = flow[glu].op() else { return None };
    let matmul_of = |input: &Access| {
        let matmul = flow[input.value].producer.filter(|&it| flow.sole_reader(it) == Some(glu))?;
        let is_whole =
            flow[matmul].output().is_like(input) && input.desc.has_layout_of(&flow[glu].output().desc);
        (is_whole && matches!(flow[matmul].op(), Op::MatMulInt8 { .. })).then_some(matmul)
    };
    let (gate, up) = (matmul_of(&flow[glu].inputs[0])?, matmul_of(&flow[glu].inputs[1])?);
    let mut up_inputs = flow[up].inputs.clone();
    if gate == up
        || up_inputs.remove(1) != flow[gate].inputs[1]
        || up_inputs.len() + 1 != flow[gate].inputs.len()
    {
        return None;
    }
    let inputs = [flow[gate].inputs.clone(), up_inputs].concat();
    let output = flow[glu].output().reshaped(&flow[gate].output().desc.shape())?;
    flow.replace(vec![gate, up, glu], NewNode::new(Op::Int8Glu(Int8Glu { function }), inputs, output)?)
}
