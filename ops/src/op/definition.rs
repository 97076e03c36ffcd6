//! What the module of each op provides.

use std::ops::Range;

use super::{Cost, Reference, Signature};
use crate::tensor::{Refusal, Tensor, TensorDesc};

/// The strides that an output may have. In none of them do two values share memory.
pub(super) enum Layout {
    Contiguous,
    ContiguousRows,
    Strided,
}

/// What is true of an op for any operands.
pub(super) struct Properties {
    /// For logs and reports.
    pub name: &'static str,
    /// Of the first output. Any other has contiguous rows.
    pub layout: Layout,
    /// The inputs whose memory the first output may be, if both have the same type and layout.
    pub in_place: Range<usize>,
    /// The first input that is state carried from call to call, such as a KV cache, and the output that is always its
    /// memory. Later inputs pair likewise with later outputs. What the op does not write there keeps its value.
    pub state: Option<(usize, usize)>,
    /// The error that a device may make in a floating-point output, relative to the largest magnitude in the same
    /// row. None demands the reference's bits.
    pub tolerance: Option<f32>,
}

impl Properties {
    /// An exact op with a contiguous output that overlaps no input.
    pub fn new(name: &'static str) -> Self {
        Self { name, layout: Layout::Contiguous, in_place: 0..0, state: None, tolerance: None }
    }

    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    pub fn in_place(self, in_place: Range<usize>) -> Self {
        Self { in_place, ..self }
    }

    pub fn state(self, input: usize, output: usize) -> Self {
        Self { state: Some((input, output)), ..self }
    }

    pub fn tolerance(self, tolerance: impl Into<Option<f32>>) -> Self {
        Self { tolerance: tolerance.into(), ..self }
    }
}

/// The meaning of an op, apart from any device. The defaults suit a memory-bound op with one output.
pub(super) trait Definition {
    fn properties(&self) -> Properties;

    /// The shape rule: checks the parameters and the inputs, and describes the first output. `stated` is the shape
    /// that the caller gives that output, for the few ops whose inputs do not determine it.
    fn output(&self, inputs: &[TensorDesc], stated: Option<[usize; 4]>) -> Result<TensorDesc, Refusal>;

    /// Describes the outputs after the `first`, for inputs that the shape rule has accepted.
    fn other_outputs(&self, _inputs: &[TensorDesc], _first: &TensorDesc) -> Result<Vec<TensorDesc>, Refusal> {
        Ok(Vec::new())
    }

    fn cost(&self, signature: &Signature) -> Cost {
        Cost::memory_bound(Cost::operand_bytes(signature))
    }

    /// Only an op whose outputs differ in [`Properties::tolerance`] needs its own.
    fn tolerance(&self, _output: usize) -> Option<f32> {
        self.properties().tolerance
    }

    /// The op as plain scalar code. `output` describes the first output, which is not empty.
    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a>;
}

/// The tolerance for a few roundings and an exponential that is good to a few units in the last place.
pub(super) const FEW_ROUNDINGS: f32 = 1e-6;

/// The tolerance for an F32 sum of exact products, in any order.
pub(super) const F32_ACCUMULATION: f32 = 1e-5;

/// No op takes more inputs, except a fused pointwise expression.
const MAX_INPUTS: usize = 11;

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
