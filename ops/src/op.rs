//! The ops, and which shape rule each has.

use crate::convrot::Scales;
use crate::{
    Attention, Convolution, DType, Function, Group, GroupNorm, Int8Epilogue, Linear, MoeTopK, Reduction,
    Refusal, Resize, Rope, RopeCache, TensorDesc, Timesteps, Unfold, W4a8, convrot, map, matmul, moe_top_k,
    moves, rows,
};

/// An operation with its parameters. Shapes are innermost first: K inputs, N outputs, R rows.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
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
    /// [`Op::MatMulInt8`] with other scales as inputs. Only the ggml plugin makes it.
    #[doc(hidden)]
    MatMulInt8With {
        /// The rotation to give F32 activations.
        group: Option<Group>,
        /// Which follow the activations. The bias is still last, and optional.
        scales: Scales,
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
    /// Products fused with the norm before them and with what joins them. Only the graph passes make it.
    #[doc(hidden)]
    Linear(Linear),
    /// The INT8 layer fused with the arithmetic after it. Only the graph passes make it.
    #[doc(hidden)]
    Int8Epilogue(Int8Epilogue),
    /// RoPE fused with the writes to a KV cache. Only the graph passes make it.
    #[doc(hidden)]
    RopeCache(RopeCache),
    /// The ops that choose experts, fused. Only the graph passes make it.
    #[doc(hidden)]
    #[serde(rename = "Routing")]
    MoeTopK(MoeTopK),
    /// A chain of light ops, which [`crate::Signature::formula`] holds. Only the graph passes make it.
    #[doc(hidden)]
    #[serde(rename = "Formula")]
    Pointwise,
    /// Picks rows of a float, block or I32 table `[K, H, a, b]` by I32 indices `[R, a, b]`, giving `[K, R, a, b]`
    /// in F32, or in I32 from I32. An index that names no row gives zeros.
    GetRows,
    /// A linear or expert layer with grouped 4-bit weights.
    W4a8(W4a8),
    /// Attention over a plain or a paged cache, giving F32 `[value width, heads, queries, sequences]`.
    Attention(Attention),
    /// A function of one or two F32, F16 or BF16 inputs with any strides. The result has the first one's type
    /// and shape, and the second repeats along each axis to fill that shape.
    Map(Function),
    /// [`Op::Map`] of the two halves of each row of one input. The last value of an odd row is unused.
    MapHalves {
        /// A function of two values.
        function: Function,
        /// Whether its first argument is the second half.
        swapped: bool,
    },
    /// Adds to each row of `[K, U, T, b]` the row of a table `[K, E]` that I32 numbers `[U, T]` name, as expert
    /// biases need. A number that names no row adds zeros.
    AddRows,
    /// A norm, the sum or the softmax of each F32 row.
    Reduce(Reduction),
    /// Rotary position embedding.
    Rope(Rope),
    /// The columns of each F32 row in the order of their values, as I32. Equal values keep their order.
    ArgSort {
        /// Whether the largest comes first.
        descending: bool,
        /// How many columns to give.
        count: usize,
    },
    /// A 2-D convolution.
    Convolution(Convolution),
    /// The patches of images as rows, also known as im2col.
    Unfold(Unfold),
    /// Padding, or stretching to the nearest value.
    Resize(Resize),
    /// Layer norm over groups of channels.
    GroupNorm(GroupNorm),
    /// The sinusoidal embedding of a diffusion model's timesteps.
    Timesteps(Timesteps),
    /// Copies values in order. A stated result may have any shape that holds as many.
    ///
    /// Any type is copied to itself bit for bit. I32 and the [cache types](crate::attention::CACHE_TYPES) convert
    /// to each other through F32; I32 is rounded toward zero, and blocks are those of ggml's CPU backend on x86.
    /// FP8 converts to any of them.
    Copy {
        /// The result's type.
        to: DType,
    },
    /// Writes rows `[K, R, a, b]` at I32 or I64 row numbers `[R, c, d]` of a table `[K, H, a, b]`, converting as
    /// [`Op::Copy`] does. The table is the third input, and is itself the result.
    ///
    /// The numbers repeat to fill `a` and `b`. One that names no row writes nothing, and a row that is named
    /// twice gets the last of its rows.
    SetRows,
    /// Row numbers, with -1 in place of each that is negative or comes again later in its list. Only the graph
    /// passes make it.
    #[doc(hidden)]
    LastRows,
    /// [`Op::SetRows`] by numbers that name no row twice. Only the graph passes make it.
    #[doc(hidden)]
    SetDistinctRows,
    /// Repeats a tensor along each axis.
    Repeat {
        /// The result's shape.
        shape: [usize; 4],
    },
    /// Joins two tensors of one type.
    Concat {
        /// The only axis on which their sizes may differ.
        axis: usize,
    },
}

impl Op {
    /// A name for logs and reports.
    pub fn name(&self) -> &'static str {
        match self {
            Self::QuantizeConvRot { .. } => "quantize_convrot",
            Self::MatMulInt8 { .. } | Self::MatMulInt8With { .. } => "matmul_int8",
            Self::MatMul => "matmul",
            Self::MatMulId => "matmul_id",
            Self::Linear(_) => "linear",
            Self::Int8Epilogue(_) => "matmul_int8_epilogue",
            Self::RopeCache(_) => "rope_cache",
            Self::MoeTopK(_) => "routing",
            Self::Pointwise => "formula",
            Self::GetRows => "get_rows",
            Self::W4a8(_) => "w4a8",
            Self::Attention(_) => "attention",
            Self::Map(function) | Self::MapHalves { function, .. } => function.name(),
            Self::AddRows => "add_rows",
            Self::Reduce(reduction) => reduction.name(),
            Self::Rope(_) => "rope",
            Self::ArgSort { .. } => "argsort",
            Self::Convolution(_) => "convolution",
            Self::Unfold(_) => "unfold",
            Self::Resize(op) => op.name(),
            Self::GroupNorm(_) => "group_norm",
            Self::Timesteps(_) => "timesteps",
            Self::Copy { .. } => "copy",
            Self::SetRows | Self::SetDistinctRows => "set_rows",
            Self::LastRows => "last_rows",
            Self::Repeat { .. } => "repeat",
            Self::Concat { .. } => "concat",
        }
    }

    /// Whether the output may be the very memory of input `index`, if that has the same type and layout.
    pub fn may_overwrite(&self, index: usize) -> bool {
        match self {
            Self::Linear(layer) => layer.residual_index() == Some(index),
            Self::Map(_) | Self::GroupNorm(_) => true,
            Self::Reduce(reduction) => reduction.optional_inputs()[1] != Some(index),
            Self::AddRows | Self::Rope(_) | Self::Copy { .. } | Self::Repeat { .. } => index == 0,
            _ => self.updated_input() == Some(index),
        }
    }

    /// The input that the output must be, because the op writes only a part of it.
    pub fn updated_input(&self) -> Option<usize> {
        matches!(self, Self::SetRows | Self::SetDistinctRows).then_some(2)
    }

    /// Whether the op is one of those that [`crate::elementwise`] describes.
    #[doc(hidden)]
    pub fn is_elementwise(&self) -> bool {
        self.is_move() || matches!(self, Self::Map(_) | Self::MapHalves { .. } | Self::AddRows)
    }

    /// Whether the op only moves or converts values.
    #[doc(hidden)]
    pub fn is_move(&self) -> bool {
        matches!(
            self,
            Self::Copy { .. }
                | Self::SetRows
                | Self::SetDistinctRows
                | Self::Repeat { .. }
                | Self::Concat { .. }
        )
    }

    /// Checks `inputs`, and describes the result.
    ///
    /// Packed activations hide their rows, so `unpacked` is the shape that they were made from. A copy takes
    /// it as the shape of its result, if that holds as many values.
    pub fn output(&self, inputs: &[TensorDesc], unpacked: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        match *self {
            Self::QuantizeConvRot { group } => convrot::quantize_output(group, exactly(inputs, "1")?),
            Self::MatMulInt8 { group } | Self::MatMulInt8With { group, .. } => {
                convrot::matmul_output(group, Scales::of(*self), inputs, unpacked)
            }
            Self::MatMul => matmul::output(exactly(inputs, "2")?),
            Self::MatMulId => matmul::experts_output(exactly(inputs, "3")?),
            Self::Linear(layer) => layer.output(inputs),
            Self::Int8Epilogue(epilogue) => epilogue.output(inputs, unpacked),
            Self::RopeCache(op) => op.output(inputs),
            Self::MoeTopK(_) => moe_top_k::output(exactly(inputs, "2")?),
            Self::Pointwise => Err(Refusal::Op { name: self.name().into() }),
            Self::GetRows => matmul::rows_output(exactly(inputs, "2")?),
            Self::W4a8(layer) => layer.output(inputs),
            Self::Attention(op) => op.output(inputs),
            Self::Map(function) => map::output(function, inputs),
            Self::MapHalves { function, .. } => map::halves_output(function, exactly(inputs, "1")?),
            Self::AddRows => map::add_rows_output(exactly(inputs, "3")?),
            Self::Reduce(reduction) => reduction.output(inputs),
            Self::Rope(rope) => rope.output(inputs),
            Self::ArgSort { count, .. } => rows::sort_output(count, exactly(inputs, "1")?),
            Self::Convolution(op) => op.output(inputs),
            Self::Unfold(op) => op.output(exactly(inputs, "1")?),
            Self::Resize(op) => op.output(exactly(inputs, "1")?),
            Self::GroupNorm(op) => op.output(exactly(inputs, "1")?),
            Self::Timesteps(op) => op.output(exactly(inputs, "1")?),
            Self::Copy { to } => moves::copy_output(to, exactly(inputs, "1")?, unpacked),
            Self::SetRows | Self::SetDistinctRows => moves::set_rows_output(exactly(inputs, "3")?),
            Self::LastRows => moves::last_rows_output(exactly(inputs, "1")?),
            Self::Repeat { shape } => moves::repeat_output(shape, exactly(inputs, "1")?),
            Self::Concat { axis } => moves::concat_output(axis, exactly(inputs, "2")?),
        }
    }
}

fn exactly<'a, const N: usize>(
    inputs: &'a [TensorDesc],
    expected: &'static str,
) -> Result<&'a [TensorDesc; N], Refusal> {
    inputs.try_into().map_err(|_| Refusal::InputCount { expected, found: inputs.len() })
}
