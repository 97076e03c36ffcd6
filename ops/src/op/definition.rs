//! What the module of each op provides.

use super::{Cost, Reference, Signature};
use crate::tensor::{Refusal, Tensor, TensorDesc};

/// What an op does with the memory of one input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// It only reads the input, which no output may overlap.
    Read,
    /// It can run in place: the first output may be this input's memory, if both have the same type and layout.
    InPlace,
    /// The input is state that is carried from call to call, such as a KV cache or a recurrent state. The output
    /// with this index is always the same memory, and what the op does not write there keeps its value.
    Update(usize),
}

/// The strides that an output may have. In none of them do two values share memory.
pub(super) enum Layout {
    Contiguous,
    ContiguousRows,
    Strided,
}

/// The meaning of an op, apart from any device. The defaults suit an exact, memory-bound op with one output.
pub(super) trait Definition {
    /// A name for logs and reports.
    fn name(&self) -> &'static str;

    /// The shape rule: checks the parameters and the inputs, and describes the first output. `stated` is the shape
    /// that the caller gives that output, for the few ops whose inputs do not determine it.
    fn output(&self, inputs: &[TensorDesc], stated: Option<[usize; 4]>) -> Result<TensorDesc, Refusal>;

    /// Describes the outputs after the `first`, for inputs that the shape rule has accepted.
    fn other_outputs(&self, _inputs: &[TensorDesc], _first: &TensorDesc) -> Result<Vec<TensorDesc>, Refusal> {
        Ok(Vec::new())
    }

    fn layout(&self, _output: usize) -> Layout {
        Layout::Contiguous
    }

    fn role(&self, _input: usize) -> Role {
        Role::Read
    }

    fn cost(&self, signature: &Signature) -> Cost {
        Cost::memory_bound(Cost::operand_bytes(signature))
    }

    /// The error that a device may make in a floating-point output, relative to the largest magnitude in the same
    /// row. None demands the reference's bits.
    fn tolerance(&self, _output: usize) -> Option<f32> {
        None
    }

    /// The op as plain scalar code. `output` describes the first output, which is not empty.
    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a>;
}

/// The tolerance for a few roundings and an exponential that is good to a few units in the last place.
pub(super) const FEW_ROUNDINGS: f32 = 1e-6;

/// The tolerance for an F32 sum of exact products, in any order.
pub(super) const F32_ACCUMULATION: f32 = 1e-5;

/// No op takes more inputs, except a fused pointwise expression.
pub(super) const MAX_INPUTS: usize = 11;

/// The inputs of an op that takes exactly `N`.
pub(super) fn exactly<T: Copy, const N: usize>(inputs: &[T]) -> Result<[T; N], Refusal> {
    with_optional(inputs, []).map(|(required, [])| required)
}

/// Splits `inputs` into the `N` required ones and the optional ones after them, of which some are `present`.
pub(super) fn with_optional<T: Copy, const N: usize, const OPTIONAL: usize>(
    inputs: &[T],
    present: [bool; OPTIONAL],
) -> Result<([T; N], [Option<T>; OPTIONAL]), Refusal> {
    const COUNTS: [&str; MAX_INPUTS + 1] = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "11"];
    const { assert!(N + OPTIONAL <= MAX_INPUTS) };
    let count = N + present.iter().filter(|&&is_present| is_present).count();
    if inputs.len() != count {
        return Err(Refusal::InputCount { expected: COUNTS[count], found: inputs.len() });
    }
    let mut rest = inputs[N..].iter().copied();
    Ok((
        std::array::from_fn(|index| inputs[index]),
        present.map(|is_present| is_present.then(|| rest.next())?),
    ))
}
