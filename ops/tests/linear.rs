//! What the fused linear layer accepts and means.

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_ops::DType::{self, F16, F32, I32, Q4_K};
use gyre_ops::linear::Epilogue;
use gyre_ops::{Linear, Op, Refusal, Signature, TensorDesc, Unary, reference};

fn signature(layer: Linear, inputs: &[(DType, &[usize])]) -> Result<Signature, Refusal> {
    let descs: Vec<_> =
        inputs.iter().map(|&(dtype, shape)| TensorDesc::contiguous(dtype, shape).unwrap()).collect();
    let output = Op::Linear(layer).output(&descs, None)?;
    Signature::new(Op::Linear(layer), descs, output)
}

#[test]
fn matrices_may_differ_in_type_but_gate_and_up_not_in_shape() {
    let output = |epilogue, columns| {
        let inputs: [(_, &[_]); 3] = [(Q4_K, &[256, 5]), (F16, &[256, columns]), (F32, &[256, 3])];
        signature(Linear { epilogue, ..Linear::PLAIN }, &inputs)
            .map(|signature| signature.output().to_string())
    };
    assert_eq!(output(Epilogue::Stacked(2), 2).unwrap(), "f32[21]");
    assert_eq!(output(Epilogue::Gated(Unary::Silu), 5).unwrap(), "f32[5, 3]");
    assert!(matches!(output(Epilogue::Gated(Unary::Silu), 2), Err(Refusal::Shape { .. })));
    assert!(matches!(output(Epilogue::Stacked(3), 2), Err(Refusal::InputCount { .. })));
    assert!(matches!(output(Epilogue::Stacked(0), 2), Err(Refusal::Layout { .. })));
}

#[test]
fn experts_take_no_residual() {
    let inputs: [(_, &[_]); 3] = [(Q4_K, &[256, 5, 8]), (F32, &[256, 1, 7]), (I32, &[4, 7])];
    let layer = |epilogue| signature(Linear { epilogue, experts: true, ..Linear::PLAIN }, &inputs);
    assert_eq!(layer(Epilogue::Single).unwrap().output().shape(), [5, 4, 7, 1]);
    assert!(matches!(layer(Epilogue::Residual), Err(Refusal::Layout { .. })));
}

#[test]
fn only_a_swiglu_is_clamped() {
    let inputs: [(_, &[_]); 3] = [(Q4_K, &[256, 5]), (Q4_K, &[256, 5]), (F32, &[256, 7])];
    let clamp = Some(gyre_ops::linear::Clamp { sharpness: 1.0, limit: 7.0, offset: 0.0 });
    let layer =
        |unary| signature(Linear { epilogue: Epilogue::Gated(unary), clamp, ..Linear::PLAIN }, &inputs);
    assert!(layer(Unary::Silu).is_ok());
    assert!(matches!(layer(Unary::Gelu), Err(Refusal::Layout { .. })));
}

#[test]
fn the_norm_comes_first_and_the_epilogue_last() {
    let run = |epilogue, extra: &[(&[usize], &[f32])], matrices: &[&[f32]]| {
        let mut operands: Vec<(&[usize], &[f32])> = matrices.iter().map(|&w| (&[2_usize][..], w)).collect();
        // The rows become (2, -3) and (2, 3).
        operands.extend([(&[2, 2][..], &[4.0, -4.0, 0.5, 0.5][..]), (&[2], &[2.0, 3.0])]);
        operands
            .extend(matrices.iter().map(|_| (&[1_usize][..], &[10.0_f32][..])).chain(extra.iter().copied()));
        let descs: Vec<_> = operands.iter().map(|&(shape, _)| (F32, shape)).collect();
        let signature =
            signature(Linear { norm: Some(0.0), bias: true, epilogue, ..Linear::PLAIN }, &descs).unwrap();
        let inputs: Vec<&[u8]> = operands.iter().map(|&(_, values)| cast_slice(values)).collect();
        let mut output = vec![0.0_f32; signature.output().values()];
        reference::run(&signature, &inputs, cast_slice_mut(&mut output));
        output
    };
    let matrices: [&[f32]; 2] = [&[1.0, 5.0], &[1.0, 0.0]];
    assert_eq!(run(Epilogue::Stacked(2), &[], &matrices), [-3.0, 27.0, 12.0, 12.0]);
    assert_eq!(run(Epilogue::Gated(Unary::Relu), &[], &matrices), [0.0, 324.0]);
    assert_eq!(run(Epilogue::Residual, &[(&[1, 2], &[100.0, 200.0])], &matrices[..1]), [97.0, 227.0]);
}
