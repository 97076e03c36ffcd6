//! Runs the reference of any op: plain scalar code that is slow, easy to check, and the oracle for all devices.
//!
//! ConvRot is exact. Other sums are taken in F64, so that a comparison shows the device's error alone.

use super::Signature;
use crate::tensor::{Tensor, TensorDesc, TensorMut};

/// Rows of an output that can be computed one at a time, so that a large output can be verified by sampling.
pub struct Rows<'a> {
    /// Their type and layout.
    pub desc: TensorDesc,
    /// Bytes from the output's start to the first of them.
    pub offset: usize,
    /// What one row costs the reference, in multiply-adds.
    pub work: usize,
    /// Computes a row as F32.
    pub row: Box<dyn Fn(usize) -> Vec<f32> + 'a>,
}

type Writer<'a> = Box<dyn Fn(&mut [TensorMut<'_>]) + 'a>;

/// An op's reference, bound to its inputs.
pub(super) enum Reference<'a> {
    /// The parts of the only output.
    Rows(Vec<Rows<'a>>),
    Whole(Writer<'a>),
}

impl<'a> Reference<'a> {
    /// The work for one value of a memory-bound op, in multiply-adds.
    pub const MEMORY_BOUND: usize = 16;

    /// One floating-point output, of which each value takes about `work` multiply-adds.
    pub fn rows(desc: TensorDesc, work: usize, row: impl Fn(usize) -> Vec<f32> + 'a) -> Self {
        Self::Rows(vec![Rows { desc, offset: 0, work: desc.width() * work, row: Box::new(row) }])
    }

    /// One output of any type, given as the bytes of each row.
    pub fn row_bytes(row: impl Fn(usize) -> Vec<u8> + 'a) -> Self {
        Self::whole(move |outputs| {
            (0..outputs[0].desc.rows()).for_each(|index| outputs[0].scatter(index, &row(index)))
        })
    }

    /// Writes every output. One that updates an input starts with that input's values.
    pub fn whole(write: impl Fn(&mut [TensorMut<'_>]) + 'a) -> Self {
        Self::Whole(Box::new(write))
    }
}

fn bind<T>(signature: &Signature, inputs: &[&[u8]], then: impl FnOnce(Reference<'_>) -> T) -> T {
    assert_eq!(inputs.len(), signature.inputs().len(), "the inputs must match the signature");
    if signature.output().is_empty() {
        return then(Reference::Rows(Vec::new()));
    }
    let inputs: Vec<_> =
        signature.inputs().iter().zip(inputs).map(|(desc, bytes)| Tensor { desc, bytes }).collect();
    signature.definition(|op| then(op.reference(&inputs, *signature.output())))
}

/// Computes every output of `signature`. An output that updates an input must hold that input's bytes beforehand.
///
/// # Panics
///
/// If an operand is missing, or a slice is shorter than its tensor's span.
pub fn run_all(signature: &Signature, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) {
    assert_eq!(outputs.len(), signature.outputs().len(), "the outputs must match the signature");
    bind(signature, inputs, |reference| match reference {
        Reference::Rows(parts) => {
            for Rows { desc, offset, row, .. } in parts {
                let mut part = TensorMut { desc: &desc, bytes: &mut outputs[0][offset..] };
                (0..desc.rows()).for_each(|index| part.set_row(index, &row(index)));
            }
        }
        Reference::Whole(write) => {
            let outputs = signature.outputs().iter().zip(outputs);
            write(&mut outputs.map(|(desc, bytes)| TensorMut { desc, bytes }).collect::<Vec<_>>());
        }
    });
}

/// [`run_all`] for an op with one output.
pub fn run(signature: &Signature, inputs: &[&[u8]], output: &mut [u8]) {
    run_all(signature, inputs, &mut [output]);
}

/// Gives `then` the parts of the output, if the op's reference works row by row. It panics as [`run_all`] does.
pub fn with_rows<T>(
    signature: &Signature,
    inputs: &[&[u8]],
    then: impl FnOnce(&[Rows<'_>]) -> T,
) -> Option<T> {
    bind(signature, inputs, |reference| match reference {
        Reference::Rows(parts) => Some(then(&parts)),
        Reference::Whole(_) => None,
    })
}

/// Computes one row of the output as F32.
///
/// # Panics
///
/// As [`run_all`] does, if there is no such row, or if the op's reference does not work row by row.
pub fn row(signature: &Signature, inputs: &[&[u8]], row: usize) -> Vec<f32> {
    with_rows(signature, inputs, |parts| (parts[0].row)(row)).expect("the reference works row by row")
}

/// The values in row `row` of a tensor with any strides.
///
/// # Panics
///
/// If `bytes` is shorter than the tensor's span, or there is no such row.
pub fn values(desc: &TensorDesc, bytes: &[u8], row: usize) -> Vec<f32> {
    Tensor { desc, bytes }.row(row)
}
