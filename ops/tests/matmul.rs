//! What the ops over float and block weights accept.

use gyre_ops::DType::{self, F16, F32, I8, I32, Q4_K};
use gyre_ops::{Op, Refusal, TensorDesc};

fn output(op: Op, inputs: &[(DType, &[usize])]) -> Result<String, Refusal> {
    let descs: Vec<_> =
        inputs.iter().map(|&(dtype, shape)| TensorDesc::contiguous(dtype, shape).unwrap()).collect();
    op.output(&descs, None).map(|desc| desc.to_string())
}

#[test]
fn only_float_weights_take_f16_activations() {
    let matmul = |weights| output(Op::MatMul, &[(weights, &[256, 5, 2]), (F16, &[256, 3, 4])]);
    assert_eq!(matmul(F16).unwrap(), "f32[5, 3, 4]");
    assert_eq!(matmul(Q4_K), Err(Refusal::Type { operand: "the activations", found: F16 }));
    assert_eq!(matmul(I8), Err(Refusal::Type { operand: "the weights", found: I8 }));
}

#[test]
fn experts_need_ids_for_each_token_and_evenly_shared_inputs() {
    let layer = |x: &[usize]| output(Op::MatMulId, &[(Q4_K, &[256, 5, 8]), (F32, x), (I32, &[4, 7])]);
    assert_eq!(layer(&[256, 2, 7]).unwrap(), "f32[5, 4, 7]");
    assert!(matches!(layer(&[256, 2, 6]), Err(Refusal::Shape { .. })));
    assert!(matches!(layer(&[256, 3, 7]), Err(Refusal::Layout { .. })));
    assert!(matches!(layer(&[256, 0, 7]), Err(Refusal::Layout { .. })));
}

#[test]
fn picked_rows_are_f32_unless_the_table_is_i32() {
    let rows = |table, indices: &[usize]| output(Op::GetRows, &[(table, &[256, 9, 2]), (I32, indices)]);
    assert_eq!(rows(Q4_K, &[3, 2]).unwrap(), "f32[256, 3, 2]");
    assert_eq!(rows(I32, &[3, 2]).unwrap(), "i32[256, 3, 2]");
    assert!(matches!(rows(F32, &[3, 1]), Err(Refusal::Shape { .. })));
}
