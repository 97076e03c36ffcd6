//! The ops, and the checked description of one use of an op.

use std::fmt;

use crate::{Attention, Group, Refusal, TensorDesc, W4a8, convrot, elementwise, matmul};

/// An operation with its parameters. Shapes are innermost first: K inputs, N outputs, R rows.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op {
    /// Rotates F32 rows `[K, ...]` and quantizes each with one scale, into the form that
    /// [`convrot::Packed`] describes.
    QuantizeConvRot {
        /// The size of the rotation.
        group: Group,
    },
    /// The exact INT8 linear layer. Its inputs are I8 weights `[K, N]`, already rotated; activations, either
    /// F32 `[K, ...]` or packed; N F32 weight scales; and optionally N F32 biases. The result is F32 `[N, ...]`.
    MatMulInt8 {
        /// The rotation to give F32 activations before they are quantized. Packed ones already have theirs.
        group: Option<Group>,
    },
    /// Float or block weights `[K, N, a, b]` times activations `[K, R, c, d]`, giving F32 `[N, R, c, d]`.
    /// Each weight matrix serves `c / a` and `d / b` consecutive batches.
    ///
    /// The activations are F32, or F16 beside float weights. Devices may round them to the type of float
    /// weights, and for block weights may quantize each 32 of them to 8 bits with an F32 scale.
    MatMul,
    /// [`Op::MatMul`] by experts. Weights `[K, N, E]`, F32 activations `[K, I, T]` and I32 ids `[U, T]` give F32
    /// `[N, U, T]`, whose row `(u, t)` is the expert with id `(u, t)` times the activations `(u % I, t)`.
    /// An id that names no expert gives zeros.
    MatMulId,
    /// Picks rows of a float, block or I32 table `[K, H, a, b]` by I32 indices `[R, a, b]`, giving `[K, R, a, b]`
    /// in F32, or in I32 from I32. An index that names no row gives zeros.
    GetRows,
    /// A linear or expert layer with grouped 4-bit weights.
    W4a8(W4a8),
    /// Attention over a plain or a paged cache, giving F32 `[value width, heads, queries, sequences]`.
    Attention(Attention),
    /// `x * factor + offset`, on F32.
    Scale {
        /// Multiplies each value.
        factor: f32,
        /// Is added to each product.
        offset: f32,
    },
    /// `silu(gate) * up`, on two F32 inputs of one shape.
    SwiGlu,
}

impl Op {
    /// A name for logs and reports.
    pub fn name(&self) -> &'static str {
        match self {
            Self::QuantizeConvRot { .. } => "quantize_convrot",
            Self::MatMulInt8 { .. } => "matmul_int8",
            Self::MatMul => "matmul",
            Self::MatMulId => "matmul_id",
            Self::GetRows => "get_rows",
            Self::W4a8(_) => "w4a8",
            Self::Attention(_) => "attention",
            Self::Scale { .. } => "scale",
            Self::SwiGlu => "swiglu",
        }
    }

    /// Whether the output may be the very memory of an input that has the same layout.
    pub fn runs_in_place(&self) -> bool {
        matches!(self, Self::Scale { .. } | Self::SwiGlu)
    }

    /// Checks `inputs`, and describes the result.
    ///
    /// Packed activations hide their rows, so `unpacked` is the shape that they were made from.
    pub fn output(&self, inputs: &[TensorDesc], unpacked: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        match *self {
            Self::QuantizeConvRot { group } => convrot::quantize_output(group, exactly(inputs, "1")?),
            Self::MatMulInt8 { group } => convrot::matmul_output(group, inputs, unpacked),
            Self::MatMul => matmul::output(exactly(inputs, "2")?),
            Self::MatMulId => matmul::experts_output(exactly(inputs, "3")?),
            Self::GetRows => matmul::rows_output(exactly(inputs, "2")?),
            Self::W4a8(layer) => layer.output(inputs),
            Self::Attention(op) => op.output(inputs),
            Self::Scale { .. } => elementwise::output(exactly::<1>(inputs, "1")?),
            Self::SwiGlu => elementwise::output(exactly::<2>(inputs, "2")?),
        }
    }
}

fn exactly<'a, const N: usize>(
    inputs: &'a [TensorDesc],
    expected: &'static str,
) -> Result<&'a [TensorDesc; N], Refusal> {
    inputs.try_into().map_err(|_| Refusal::InputCount { expected, found: inputs.len() })
}

/// An op with operands that obey its shape rules. It is all that a gate sees of a node.
///
/// The output is contiguous. So is every input of the ConvRot ops and of W4A8; the inputs of other ops have
/// contiguous rows.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    op: Op,
    inputs: Vec<TensorDesc>,
    output: TensorDesc,
}

impl Signature {
    /// Checks the operands against the op's rules.
    pub fn new(op: Op, inputs: Vec<TensorDesc>, output: TensorDesc) -> Result<Self, Refusal> {
        let expected = op.output(&inputs, Some(output.shape()))?;
        output.operand("the result").typed(&[expected.dtype()])?.shaped(expected.shape())?.contiguous()?;
        Ok(Self { op, inputs, output })
    }

    /// The op.
    pub fn op(&self) -> Op {
        self.op
    }

    /// The inputs, in the op's order.
    pub fn inputs(&self) -> &[TensorDesc] {
        &self.inputs
    }

    /// The result.
    pub fn output(&self) -> &TensorDesc {
        &self.output
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs: Vec<String> = self.inputs.iter().map(TensorDesc::to_string).collect();
        write!(f, "{}({}) -> {}", self.op.name(), inputs.join(", "), self.output)
    }
}
